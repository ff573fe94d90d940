"""Reads tensors one at a time into the layout and dtype in which they run."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import machine
from jaxbeam.models.checkpoint import Checkpoint

DTYPES = ("float32", "bfloat16", "int8")
_ROWS_AT_ONCE = 128
_OUTLIER_CHANNELS = 8
_TINY = np.float32(1e-20)


class Weights:
    """Turns a checkpoint's tensors into parameters of the shared blocks."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype
        self._narrows = dtype == "float32" and (
            machine.multiplies_bfloat16() or 4 * checkpoint.num_weights > machine.memory_bytes() / 2
        )
        self._tables: dict[str, Array] = {}

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def array(self, name: str, *shape: int) -> Array:
        """Reads a small tensor, in float32."""
        return jax.device_put(self._checkpoint.tensor(name, shape).astype(np.float32, copy=False))

    def norm(self, name: str, d_model: int, bias: bool = False) -> dict[str, Array]:
        names = {"scale": "weight"} | ({"bias": "bias"} if bias else {})
        return {ours: self.array(f"{name}.{theirs}", d_model) for ours, theirs in names.items()}

    def embedding(self, name: str, vocab_size: int, d_model: int) -> Array:
        stored = self._checkpoint.tensor(f"{name}.weight", (vocab_size, d_model))
        if self._keeps_narrow([stored]):
            self._tables[name] = jax.device_put(_joined([stored], jnp.bfloat16))
            return self._tables[name]
        return jax.device_put(
            _joined([stored], jnp.float32 if self._dtype == "float32" else jnp.bfloat16)
        )

    def dense(
        self,
        inputs: int,
        parts: Sequence[tuple[str, int]],
        *,
        bias: bool = False,
        inputs_first: bool = False,
    ) -> dict[str, Array]:
        """Joins the layers `parts`, each a name and its number of outputs, into one product.

        Checkpoints store a layer as [outputs, inputs], unless `inputs_first`.
        """

        def by_output(name: str, size: int) -> np.ndarray:
            if inputs_first:
                return self._checkpoint.tensor(f"{name}.weight", (inputs, size)).T
            return self._checkpoint.tensor(f"{name}.weight", (size, inputs))

        matrices = [by_output(*part) for part in parts]
        if self._keeps_narrow(matrices):
            weights = {"exact": _joined(matrices, jnp.bfloat16)}
        else:
            pieces = (piece for matrix in matrices for piece in _pieces(matrix))
            weights = self._kernel(pieces, (inputs, sum(map(len, matrices))))
        if bias:
            biases = [self._checkpoint.tensor(f"{name}.bias", (size,)) for name, size in parts]
            weights["bias"] = np.concatenate(biases).astype(np.float32)
        return jax.device_put(weights)

    def head(self, name: str, vocab_size: int, final_norm: dict[str, Array]) -> dict[str, Any]:
        """Reads the output projection, which follows `final_norm`.

        Its input channels differ so much that plain int8 changes most of GPT-2's predictions. So
        each channel's weights are standardised first, and the outlier channels stay in float32.
        """
        if name in self._tables:  # It is tied to the embedding, and needs no copy of its own.
            return {"exact": self._tables[name]}
        magnitude = np.abs(np.asarray(final_norm["scale"]))
        if self._dtype != "int8":
            return self.dense(len(magnitude), [(name, vocab_size)])
        stored = self._checkpoint.tensor(f"{name}.weight", (vocab_size, len(magnitude)))
        mean = stored.mean(0, dtype=np.float32)
        spread = (
            np.sqrt(sum(((x - mean) ** 2).sum(0) for x in _pieces(stored)) / vocab_size) + _TINY
        )
        outliers = np.argsort(-magnitude)[:_OUTLIER_CHANNELS].astype(np.int32)
        weights = self._kernel(((x - mean) / spread for x in _pieces(stored)), stored.T.shape)
        weights["outlier_kernel"] = np.ascontiguousarray(
            (stored[:, outliers] - mean[outliers]).T, np.float32
        )
        spread = np.where(np.isin(np.arange(len(mean)), outliers), np.float32(0), spread)
        return jax.device_put(
            weights | {"channels": {"mean": mean, "spread": spread, "outliers": outliers}}
        )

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
