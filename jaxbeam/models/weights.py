"""Reads the tensors that a blueprint describes, one at a time, into the form in which they run."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import machine
from jaxbeam.models.blocks import Norm
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.models.family import Blueprint
from jaxbeam.models.inventory import Inventory
from jaxbeam.models.tensors import Dense, Table, Tensor

DTYPES = ("float32", "bfloat16", "int8")
_ROWS_AT_ONCE = 128
_OUTLIER_CHANNELS = 8
_TINY = np.float32(1e-20)


def read_weights(blueprint: Blueprint, checkpoint: Checkpoint, dtype: str) -> dict[str, Any]:
    """Returns the parts of `blueprint`, by name, with arrays in place of their descriptions."""
    names = ("embedding", "decoder", "source_embedding", "encoder")
    parts = {name: x for name in names if (x := getattr(blueprint, name)) is not None}
    inventory = Inventory(checkpoint, blueprint.prefixes)
    inventory.check((parts, blueprint.head, blueprint.logit_bias))
    reader = _Reader(inventory, dtype, checkpoint.num_weights)
    params = jax.tree.map(reader.read, parts)
    if params.get("source_embedding") is params["embedding"]:
        del params["source_embedding"]
    params["head"] = reader.head(blueprint.head, params["decoder"].last_norm)
    if blueprint.logit_bias and np.any(np.asarray(bias := reader.read(blueprint.logit_bias))):
        params["head"]["bias"] = bias
    return params


class _Reader:
    def __init__(self, inventory: Inventory, dtype: str, num_weights: int) -> None:
        self._inventory, self._dtype = inventory, dtype
        self._narrows = dtype == "float32" and (
            machine.multiplies_bfloat16() or 4 * num_weights > machine.memory_bytes() / 2
        )
        self._embeddings: dict[str, Array] = {}

    def read(self, described: Tensor | Dense | Table | np.ndarray) -> Any:
        """Returns the weights that a leaf of a blueprint stands for."""
        if isinstance(described, Dense):
            return self._dense(described)
        if isinstance(described, Table):
            return self._embedding(described)
        if isinstance(described, Tensor):
            is_stored = self._inventory.find(described.name)
            stored: Any = self._inventory.read(described.name) if is_stored else described.default
            described = described.convert(stored.astype(np.float32, copy=False))
        return jax.device_put(np.ascontiguousarray(described, np.float32))

    def head(self, table: Table, norm: Norm | None) -> dict[str, Any]:
        """Reads the output projection, which follows `norm`.

        Its input channels differ so much that plain int8 changes most of GPT-2's predictions. So
        each channel's weights are standardised first, and the outlier channels stay in float32.
        """
        name = self._original(table)
        tied = self._embeddings.get(name)
        if self._dtype == "float32" and tied is not None and tied.dtype == jnp.bfloat16:
            return {"exact": tied}  # It needs no copy of its own.
        stored = self._inventory.read(name)
        if self._dtype != "int8":
            return jax.device_put(self._matrix([stored]))
        mean = stored.mean(0, dtype=np.float32)
        spread = (
            np.sqrt(sum(((x - mean) ** 2).sum(0) for x in _pieces(stored)) / len(stored)) + _TINY
        )
        magnitude = spread if norm is None else np.abs(np.asarray(norm.scale))
        outliers = np.argsort(-magnitude)[:_OUTLIER_CHANNELS].astype(np.int32)
        weights = self._kernel(((x - mean) / spread for x in _pieces(stored)), stored.T.shape)
        weights["outlier_kernel"] = np.ascontiguousarray(
            (stored[:, outliers] - mean[outliers]).T, np.float32
        )
        spread = np.where(np.isin(np.arange(len(mean)), outliers), np.float32(0), spread)
        return jax.device_put(
            weights | {"channels": {"mean": mean, "spread": spread, "outliers": outliers}}
        )

    def _embedding(self, table: Table) -> Array:
        if (name := self._original(table)) not in self._embeddings:
            stored = [self._inventory.read(name)]
            is_narrow = self._dtype != "float32" or self._keeps_narrow(stored)
            dtype = jnp.bfloat16 if is_narrow else jnp.float32
            self._embeddings[name] = jax.device_put(_joined(stored, dtype))
        return self._embeddings[name]

    def _original(self, table: Table) -> str:
        """Returns the table's name or, as many files repeat tied tensors, that of its equal."""
        name: Any = self._inventory.find(*(f"{name}.weight" for name in table.names))
        if name in self._embeddings:
            return name
        read = self._inventory.read
        return next((x for x in self._embeddings if np.array_equal(read(x), read(name))), name)

    def _dense(self, dense: Dense) -> dict[str, Array]:
        read = self._inventory.read
        matrices = [read(f"{name}.weight") for name in dense.parts]
        weights = self._matrix([x.T for x in matrices] if dense.inputs_first else matrices)
        if dense.biased:
            biases = [
                read(f"{name}.bias").astype(np.float32) if name in dense.biased else np.zeros(size)
                for name, size in dense.parts.items()
            ]
            weights["bias"] = np.concatenate(biases, dtype=np.float32)
        return jax.device_put(weights)

    def _matrix(self, matrices: Sequence[np.ndarray]) -> dict[str, Any]:
        """Joins `matrices`, each [outputs, inputs], into the weights that `project` takes."""
        if self._keeps_narrow(matrices):
            return {"exact": _joined(matrices, jnp.bfloat16)}
        pieces = (piece for matrix in matrices for piece in _pieces(matrix))
        return self._kernel(pieces, (matrices[0].shape[1], sum(map(len, matrices))))

    def _keeps_narrow(self, matrices: Sequence[np.ndarray]) -> bool:
        """Says whether to hold these in bfloat16, which must then lose nothing of them."""
        pieces = (x for matrix in matrices if matrix.dtype != jnp.bfloat16 for x in _pieces(matrix))
        return self._narrows and not any(
            (x.astype(np.float32).view(np.uint32) << 16).any() for x in pieces
        )

    def _kernel(self, pieces: Iterable[np.ndarray], shape: tuple[int, ...]) -> dict[str, Any]:
        """Builds a matrix of `shape` [inputs, outputs] from its outputs, for `project`."""
        quantised = self._dtype == "int8"
        stored = _aligned(shape[::-1] if quantised else shape, jnp.dtype(self._dtype))
        by_output, scales, first = stored if quantised else stored.T, [], 0
        for piece in pieces:
            if quantised:
                piece = piece.astype(np.float32)
                scales.append((np.abs(piece).max(1) + _TINY) / 127)
                piece = np.rint(piece / scales[-1][:, None])
            by_output[first : first + len(piece)] = piece
            first += len(piece)
        if not quantised:
            return {"kernel": stored}
        return {"by_output": stored, "scale": np.concatenate(scales)}


def _pieces(by_output: np.ndarray) -> list[np.ndarray]:
    """Splits a matrix into views that fit the processor's cache, and make no large temporary."""
    return np.array_split(by_output, -(-len(by_output) // _ROWS_AT_ONCE))


def _joined(matrices: Sequence[np.ndarray], dtype: Any) -> np.ndarray:
    joined = _aligned((sum(map(len, matrices)), matrices[0].shape[1]), dtype)
    return np.concatenate(matrices, out=joined, casting="unsafe")


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an empty array that JAX's CPU client can adopt without a copy."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
