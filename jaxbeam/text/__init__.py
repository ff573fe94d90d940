"""Text in and out: `Pipeline`, its settings, the command and the plots."""
