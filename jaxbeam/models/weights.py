"""Reads tensors one at a time into the layout and dtype in which they run."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.models.checkpoint import Checkpoint

DTYPES = ("float32", "bfloat16", "int8")
_ROWS_AT_ONCE = 128
_OUTLIER_CHANNELS = 8
_TINY = np.float32(1e-20)


class Weights:
    """Turns a checkpoint's tensors into parameters of the shared blocks."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, baked: bool) -> None:
        self._checkpoint, self._dtype, self._baked = checkpoint, dtype, baked

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def array(self, name: str, *shape: int) -> Array:
        """Reads a small tensor, in float32."""
        return jax.device_put(self._checkpoint.tensor(name, shape).astype(np.float32, copy=False))

    def norm(self, name: str, d_model: int, bias: bool = False) -> dict[str, Array]:
        names = {"scale": "weight"} | ({"bias": "bias"} if bias else {})
        return {ours: self.array(f"{name}.{theirs}", d_model) for ours, theirs in names.items()}

    def embedding(self, name: str, vocab_size: int, d_model: int) -> Array:
        dtype = jnp.float32 if self._dtype == "float32" else jnp.bfloat16
        table = _aligned((vocab_size, d_model), dtype)
        table[...] = self._checkpoint.tensor(f"{name}.weight", table.shape)
        return jax.device_put(table)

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

        pieces = (piece for part in parts for piece in _pieces(by_output(*part)))
        weights = self._kernel(pieces, (inputs, sum(size for _, size in parts)))
        if bias:
            biases = [self._checkpoint.tensor(f"{name}.bias", (size,)) for name, size in parts]
            weights["bias"] = np.concatenate(biases).astype(np.float32)
        return jax.device_put(weights)

    def head(self, name: str, vocab_size: int, final_norm: dict[str, Array]) -> dict[str, Any]:
        """Reads the output projection, which follows `final_norm`.

        Its input channels differ so much that plain int8 changes most of GPT-2's predictions. So
        each channel's weights are standardised first, and the outlier channels stay in float32.
        """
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
        baked = {"baked": None} if self._baked else {}
        return {"by_output": stored, "scale": np.concatenate(scales)} | baked


def _pieces(by_output: np.ndarray) -> list[np.ndarray]:
    """Splits a matrix into views that fit the processor's cache, and make no large temporary."""
    return np.array_split(by_output, -(-len(by_output) // _ROWS_AT_ONCE))


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an empty array that JAX's CPU client can adopt without a copy."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
