"""GPT-2, T5 and Llama, loaded from safetensors checkpoints."""

from jaxbeam.models.checkpoint import CheckpointError
from jaxbeam.models.loading import load
from jaxbeam.models.transformer import Transformer

__all__ = ["CheckpointError", "Transformer", "load"]
