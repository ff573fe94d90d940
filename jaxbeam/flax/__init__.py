"""Adapters for Flax modules, and beam-aware attention. `linen` and `nnx` import separately."""
