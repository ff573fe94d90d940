"""The entry points, and the reading of their arguments."""
