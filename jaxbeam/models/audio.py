"""What stands in for an embedding where the source is a spectrogram."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.pytree import static
from jaxbeam.models.blocks import ACTIVATIONS, Block
from jaxbeam.models.products import project


class Convolution(Block):
    """A convolution over time that pads both ends with zeros, then GELU.

    `kernel` is a `Tensor` [taps, inputs, outputs], and `bias` one of [outputs].
    """

    kernel: Any
    bias: Any
    stride: int = static(default=1)

    def __call__(self, x: Array, dtype: Any) -> Array:
        # One matrix product is several times as fast as XLA's convolution on a CPU.
        taps, frames = len(self.kernel), x.shape[1]
        padded = jnp.pad(x, [(0, 0), (taps // 2, taps // 2), (0, 0)])
        seen = jnp.concatenate([padded[:, i : i + frames : self.stride] for i in range(taps)], -1)
        kernel = self.kernel.reshape(seen.shape[-1], -1).astype(dtype)
        return ACTIVATIONS["gelu"](project(seen, {"kernel": kernel, "bias": self.bias}))


class AudioEmbedding(Block):
    """Maps features [B, bins, frames] to an encoder's input [B, S, d_model]."""

    convolutions: tuple[Convolution, ...]
    frames: int = static()

    def checked(self, source: Any) -> Array:
        """Returns `source` if it is such features, and otherwise says what it should be."""
        shape = (self.convolutions[0].kernel.shape[1], self.frames)
        is_array = hasattr(source, "shape")
        if is_array and source.shape[1:] == shape and jnp.issubdtype(source.dtype, jnp.floating):
            return jnp.asarray(source, jnp.float32)
        got = f"{source.dtype}{list(source.shape)}" if is_array else type(source).__name__
        raise ValueError(
            f"This model's source must be log-mel features, floats [B, {shape[0]}, {shape[1]}] as "
            f"its feature extractor gives them; got {got}."
        )

    def __call__(self, features: Array, dtype: Any) -> Array:
        x = features.swapaxes(1, 2)
        for convolution in self.convolutions:
            x = convolution(x, dtype)
        return x
