"""Beam-aware attention for Linen."""

from jaxbeam.flax.linen import MultiHeadAttention, MultiHeadDotProductAttention, SelfAttention

__all__ = ["MultiHeadAttention", "MultiHeadDotProductAttention", "SelfAttention"]
