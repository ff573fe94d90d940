"""Entry points: they check and normalise arguments, and drive the loop."""
