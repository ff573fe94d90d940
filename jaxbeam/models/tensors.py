"""How a family describes a checkpoint's tensors. Nothing is read here; `weights.py` does that."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor that is kept in float32 whatever the model's dtype, such as a norm's scale.

    Attributes:
        name: Its name in the checkpoint.
        shape: Its shape there.
        convert: Turns it into what the block expects.
        default: Stands in if the checkpoint lacks it. By default that is refused.
    """

    name: str
    shape: tuple[int, ...]
    convert: Callable[[np.ndarray], np.ndarray] = np.asarray
    default: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """Linear layers with one input, joined into one matrix product in the model's dtype.

    Attributes:
        inputs: The size of the input.
        parts: Maps each layer's name, without ".weight", to its number of outputs.
        bias: Whether they have a ".bias", or the names of those that do.
        inputs_first: They are stored as [inputs, outputs], not as [outputs, inputs].
    """

    inputs: int
    parts: Mapping[str, int]
    bias: bool | Collection[str] = False
    inputs_first: bool = False

    @property
    def biased(self) -> Collection[str]:
        """The parts that have a bias."""
        return self.parts.keys() if self.bias is True else self.bias or ()


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A matrix with a row for each token: an embedding, or the output projection.

    Attributes:
        names: Its own name, without ".weight", then those of the tensors that it is tied to. The
            first that the checkpoint has is read.
        vocab_size: The number of rows.
        d_model: The number of columns.
    """

    names: Sequence[str]
    vocab_size: int
    d_model: int
