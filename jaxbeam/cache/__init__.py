"""How a model's state follows its beams, and attention over keys that never move."""
