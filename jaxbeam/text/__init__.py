"""From text to text: `Pipeline`, its settings and the command."""
