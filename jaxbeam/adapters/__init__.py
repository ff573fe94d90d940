"""Makes models of functions and of other models."""
