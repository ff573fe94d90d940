"""Transformers loaded from safetensors checkpoints, and the parts to describe another family."""

from jaxbeam.models.audio import AudioEmbedding, Convolution
from jaxbeam.models.blocks import (
    Attention,
    CrossAttention,
    FeedForward,
    Layer,
    Norm,
    Norms,
    RelativeBias,
    Stack,
)
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.models.config import Config
from jaxbeam.models.errors import CheckpointError
from jaxbeam.models.family import Blueprint, Family
from jaxbeam.models.loading import load, register
from jaxbeam.models.tensors import Dense, Table, Tensor
from jaxbeam.models.transformer import Transformer

__all__ = [
    "Attention",
    "AudioEmbedding",
    "Blueprint",
    "Checkpoint",
    "CheckpointError",
    "Config",
    "Convolution",
    "CrossAttention",
    "Dense",
    "Family",
    "FeedForward",
    "Layer",
    "Norm",
    "Norms",
    "RelativeBias",
    "Stack",
    "Table",
    "Tensor",
    "Transformer",
    "load",
    "register",
]
