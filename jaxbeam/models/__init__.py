"""GPT-2, T5 and Llama, loaded from safetensors checkpoints."""

from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.models.errors import CheckpointError
from jaxbeam.models.loading import load
from jaxbeam.models.transformer import Transformer

__all__ = ["Checkpoint", "CheckpointError", "Transformer", "load"]
