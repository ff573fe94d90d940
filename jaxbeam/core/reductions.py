"""Passes over a whole vocabulary. On a GPU, one kernel makes all those of a step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core.arrays import always_jit
from jaxbeam.core.platforms import by_platform

BLOCK = 128


@functools.partial(always_jit, static_argnames="empty")
def log_sum_exp(x: Array, empty: float) -> Array:
    """Reduces the last axis. A row that is all -inf gives `empty`."""
    peak, total = peak_and_total(x)
    total = peak + jnp.log(total)
    return jnp.where(total == -jnp.inf, empty, total)


@jax.custom_jvp
def peak_and_total(x: Array) -> tuple[Array, Array]:
    """Returns the last axis's maximum and its sum of exp(x - maximum); 0 and 0 if all is -inf."""
    return by_platform(x, gpu=_in_one_pass, other=_in_two_passes)


@peak_and_total.defjvp
def _with_tangents(primals: Any, tangents: Any) -> Any:
    return jax.jvp(_in_two_passes, primals, tangents)


def _in_two_passes(x: Array) -> tuple[Array, Array]:
    peak = x.max(-1)
    peak = jnp.where(peak == -jnp.inf, 0, peak)
    return peak, jnp.exp(x - peak[..., None]).sum(-1)


def _in_one_pass(x: Array) -> tuple[Array, Array]:
    def join(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        fade = jnp.where(a[0] == b[0], 1, jnp.exp(-jnp.abs(a[0] - b[0])))
        total = jnp.where(a[0] > b[0], a[1] + b[1] * fade, a[1] * fade + b[1])
        return jnp.maximum(a[0], b[0]), total

    nothing, x = (np.array(-np.inf, x.dtype), np.array(0, x.dtype)), in_blocks(x, BLOCK)
    pair = x, jnp.where(x == -jnp.inf, 0, x - x + 1)  # NaN for +inf, as in two passes
    for axis in x.ndim - 1, x.ndim - 2:  # By blocks, so that the same kernel can rank them.
        pair = lax.reduce(pair, nothing, join, (axis,))
    return jnp.where(pair[0] == -jnp.inf, 0, pair[0]), pair[1]


def in_blocks(x: Array, size: int) -> Array:
    """Splits the last axis into blocks of `size`, and fills the last of them with -inf."""
    size = min(size, x.shape[-1])
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)]
    return jnp.pad(x, padding, constant_values=-jnp.inf).reshape(*x.shape[:-1], -1, size)


def block_maxima(values: Array, size: int) -> Array:
    """Returns the highest of each `size` columns of `values` [B, K, V]."""

    def by_window(values: Array) -> Array:
        window, padding = (1, 1, size), [(0, 0), (0, 0), (0, -values.shape[-1] % size)]
        return lax.reduce_window(values, -jnp.inf, lax.max, window, window, padding)

    # A CPU would copy the values to pad them.
    return by_platform(values, gpu=lambda x: in_blocks(x, size).max(-1), other=by_window)
