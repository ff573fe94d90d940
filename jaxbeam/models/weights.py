"""Reads tensors one at a time into the layout and dtype in which they run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.models.checkpoint import Checkpoint

DTYPES = ("float32", "bfloat16", "int8")
_ROWS_AT_ONCE = 128


class Weights:
    """Turns a checkpoint's tensors into parameters of the shared blocks."""

    def __init__(self, checkpoint: Checkpoint, dtype: str) -> None:
        self._checkpoint, self._dtype = checkpoint, dtype

    def has(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def array(self, name: str, *shape: int) -> Array:
        """Reads a small tensor, in float32."""
        return jax.device_put(self._checkpoint.tensor(name, shape).astype(np.float32, copy=False))

    def norm(self, name: str, width: int, bias: bool = False) -> dict[str, Array]:
        names = {"scale": "weight"} | ({"bias": "bias"} if bias else {})
        return {ours: self.array(f"{name}.{theirs}", width) for ours, theirs in names.items()}

    def embedding(self, name: str, vocab_size: int, width: int) -> Array:
        dtype = jnp.float32 if self._dtype == "float32" else jnp.bfloat16
        table = _aligned((vocab_size, width), dtype)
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

        The kernel is [inputs, outputs], which is by far the fastest layout on a CPU. Checkpoints
        store the transpose, unless `inputs_first`.
        """
        kernel = _aligned((inputs, sum(size for _, size in parts)), jnp.dtype(self._dtype))
        scales, column = [], 0
        for name, size in parts:
            stored = self._checkpoint.tensor(
                f"{name}.weight", (inputs, size) if inputs_first else (size, inputs)
            )
            by_output = stored.T if inputs_first else stored
            # In pieces that stay in the processor's cache, and make no large temporary.
            for piece in np.array_split(by_output, -(-size // _ROWS_AT_ONCE)):
                if self._dtype == "int8":
                    piece = piece.astype(np.float32)
                    scales.append(np.maximum(np.abs(piece).max(1), np.float32(1e-30)) / 127)
                    piece = np.rint(piece / scales[-1][:, None])
                kernel[:, column : column + len(piece)] = piece.T
                column += len(piece)
        weights: dict[str, Any] = {"kernel": kernel} | (
            {"scale": np.concatenate(scales)} if scales else {}
        )
        if bias:
            biases = [self._checkpoint.tensor(f"{name}.bias", (size,)) for name, size in parts]
            weights["bias"] = np.concatenate(biases).astype(np.float32)
        return jax.device_put(weights)


def _aligned(shape: tuple[int, int], dtype: Any) -> np.ndarray:
    """Returns an empty array that JAX's CPU client can adopt without a copy."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)
