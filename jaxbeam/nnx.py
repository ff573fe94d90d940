"""Beam-aware attention for NNX."""

from jaxbeam.flax.nnx import MultiHeadAttention

__all__ = ["MultiHeadAttention"]
