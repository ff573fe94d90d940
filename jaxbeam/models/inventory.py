"""Matches the tensors that a blueprint describes with those of a checkpoint, before any is read."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.models.errors import CheckpointError
from jaxbeam.models.tensors import Dense, Table, Tensor

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Inventory:
    """Finds a tensor by its name in a blueprint, which may lack a prefix that the file has."""

    def __init__(self, checkpoint: Checkpoint, prefixes: Sequence[str]) -> None:
        self._checkpoint, self._prefixes = checkpoint, [*prefixes, ""]

    def find(self, *names: str) -> str | None:
        """Returns the checkpoint's name for the first of these that it has."""
        full_names = (prefix + name for name in names for prefix in self._prefixes)
        return next((x for x in full_names if x in self._checkpoint.tensors), None)

    def read(self, *names: str) -> np.ndarray:
        """Reads the first of these that the checkpoint has."""
        return self._checkpoint.tensor(self._required(names))

    def check(self, described: Any) -> None:
        """Refuses a checkpoint that does not fit the descriptions in this pytree.

        Names come first, since an index gives them without the weights. A tensor that is not
        used is fine, as in transformers, unless it is part of a layer that config.json leaves out.
        """
        checkpoint = self._checkpoint
        needed = (x for leaf in jax.tree.leaves(described) for x in self._needs(leaf))
        shapes = {self._required(names): shape for names, shape in needed}
        kinds = {_LAYER_NUMBER.sub("", name) for name in shapes}
        for name in sorted(checkpoint.tensors.keys() - shapes.keys()):
            if _LAYER_NUMBER.sub("", name) in kinds:
                raise CheckpointError(
                    f"Checkpoint {checkpoint.name!r} has more layers than its config.json says, "
                    f"such as that of the tensor {name!r}."
                )
        for name, shape in shapes.items():
            if (stored := checkpoint.shape(name)) != shape:
                raise CheckpointError(
                    f"Tensor {name!r} of {checkpoint.name!r} has shape {list(stored)}, but "
                    f"config.json calls for floats of shape {list(shape)}."
                )

    def _needs(self, leaf: Any) -> Iterator[tuple[Sequence[str], tuple[int, ...]]]:
        """Yields each tensor's possible names, and its shape."""
        if isinstance(leaf, Tensor) and (leaf.default is None or self.find(leaf.name)):
            yield [leaf.name], tuple(leaf.shape)
        elif isinstance(leaf, Table):
            yield [f"{name}.weight" for name in leaf.names], (leaf.vocab_size, leaf.d_model)
        elif isinstance(leaf, Dense):
            for name, size in leaf.parts.items():
                shape = (leaf.inputs, size) if leaf.inputs_first else (size, leaf.inputs)
                yield [f"{name}.weight"], shape
            yield from (([f"{name}.bias"], (leaf.parts[name],)) for name in leaf.biased)

    def _required(self, names: Sequence[str]) -> str:
        if (found := self.find(*names)) is None:
            raise CheckpointError(
                f"Checkpoint {self._checkpoint.name!r} lacks the tensor {names[0]!r}, which its "
                "config.json calls for."
            )
        return found
