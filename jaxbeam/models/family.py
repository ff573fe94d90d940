"""What a family of checkpoints is: a function from config.json to a blueprint of the model."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxbeam.models.audio import AudioEmbedding
from jaxbeam.models.blocks import Stack
from jaxbeam.models.config import Config
from jaxbeam.models.tensors import Table, Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Blueprint:
    """A model's blocks, with descriptions of tensors where their weights will be.

    Attributes:
        embedding: Of the decoder's tokens.
        decoder: Its layers.
        head: The output projection.
        output_scale: Multiplies the head's input.
        logit_bias: Is added to the logits, [V].
        logit_cap: Logits then become logit_cap × tanh(logit / logit_cap).
        source_embedding: Turns an encoder-decoder's source into its encoder's input.
        encoder: Its layers.
        prefixes: What a tensor's name may start with in the checkpoint, besides nothing.
    """

    embedding: Table
    decoder: Stack
    head: Table
    output_scale: float = 1.0
    logit_bias: Tensor | None = None
    logit_cap: float | None = None
    source_embedding: Table | AudioEmbedding | None = None
    encoder: Stack | None = None
    prefixes: Sequence[str] = ("model.",)


@dataclasses.dataclass(frozen=True)
class Family:
    """How to load the checkpoints of one `model_type`.

    Attributes:
        describe: Returns the blueprint for a config, and refuses what it does not implement.
        architectures: The class names that config.json may give under this key.
        defaults: The values of fields that config.json leaves out.
    """

    describe: Callable[[Config], Blueprint]
    architectures: Sequence[str]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
