"""Products with a model's weights, each in the form that XLA's CPU kernels run fastest."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache import attention

_FEW_ROWS = 32
_MOST_ROWS_IN_TERMS = 32  # With more, arithmetic sets the pace, and packed float32 is faster.


def embed(table: Array, tokens: Array) -> Array:
    """Returns the rows of an embedding, in float32."""
    return table.at[tokens].get(mode="clip").astype(jnp.float32)


def project(x: Array, weights: Mapping[str, Array], terms: int = 2) -> Array:
    """Returns x [..., inputs] times the weights, plus their bias.

    The matrix is under one of three names:

    - "kernel" [inputs, outputs]: floats. Other layouts, transposed or in blocks, gain 10% at some
      numbers of rows and lose up to 25% at others.
    - "exact" [outputs, inputs]: bfloat16 that lost nothing, multiplied in this many `terms`.
    - "by_output" [outputs, inputs]: int8, with a "scale" per output.
    """
    rows = x.reshape(-1, x.shape[-1])
    if "scale" in weights:
        y = _quantised_product(rows, weights)
    elif "exact" in weights:
        y = _exactly(rows, weights["exact"], terms)
    elif weights["kernel"].dtype == jnp.float32:
        y = attention.product("ri,io->ro", rows, weights["kernel"])
    else:
        y = attention.product("ri,io->ro", _at_least(2, rows), weights["kernel"])[: len(rows)]
    if "bias" in weights:
        y += weights["bias"][None]
    return y.reshape(*x.shape[:-1], -1)


def num_outputs(weights: Mapping[str, Array]) -> int:
    """Returns the size of what `project` gives with these weights."""
    if "kernel" in weights:
        return weights["kernel"].shape[1]
    return len(weights["exact" if "exact" in weights else "by_output"])


def project_logits(x: Array, head: Mapping[str, Any]) -> Array:
    """`project`, for an output projection that loading may have taken apart."""
    if "channels" not in head:
        return project(x, head)
    mean, spread, outliers = (head["channels"][name] for name in ("mean", "spread", "outliers"))
    logits = project(x * spread[None, None], head) + project(x, {"kernel": mean[:, None]})
    # Term by term, these join the pass that scales the logits. A product would add two passes.
    channels = x[..., outliers]
    for index, weights in enumerate(head["outlier_kernel"]):
        logits += channels[..., index, None] * weights[None, None]
    return logits


def select_outputs(head: Mapping[str, Any], ids: Array) -> dict[str, Any]:
    """Returns the output projection for the tokens `ids` alone."""

    def select(name: str, x: Array) -> Array:
        return jnp.take(x, ids, axis=0 if name in ("by_output", "exact") else -1, mode="clip")

    return {name: x if name == "channels" else select(name, x) for name, x in head.items()}


def baked(params: Any, constant: Callable[..., Array], rows: int) -> Any:
    """Returns the pytree `params` with `constant` applied to its matrices. int8 gets a mark."""

    def bake(weights: Any) -> Any:
        if not isinstance(weights, Mapping):
            return weights
        if "exact" in weights and rows > _MOST_ROWS_IN_TERMS:
            return {**weights, "exact": constant(weights["exact"], jnp.float32)}
        mark = {"baked": None} if "scale" in weights else {}
        matrices = weights.keys() & {"kernel", "exact", "by_output"}
        return {**weights, **mark} | {name: constant(weights[name]) for name in matrices}

    return jax.tree.map(bake, params, is_leaf=lambda node: isinstance(node, Mapping))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _exact_product(rows: Array, by_output: Array, terms: int) -> Array:
    """Splits each row into bfloat16 `terms`, which keep 8 bits of it each, and multiplies once."""
    if by_output.dtype != jnp.bfloat16:  # They were widened, for many rows or for training.
        return attention.product("ri,oi->ro", rows, by_output)
    parts = [rows]
    for _ in range(terms - 1):
        high = lax.reduce_precision(parts[-1], exponent_bits=8, mantissa_bits=7)
        parts[-1:] = high, parts[-1] - high
    products = attention.product("ri,oi->ro", jnp.concatenate(parts), by_output)
    size = len(rows)
    return functools.reduce(jnp.add, (products[i * size : (i + 1) * size] for i in range(terms)))


@_exact_product.defjvp
def _in_float32(_: int, inputs: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    """Through the terms, a gradient would keep only bfloat16's accuracy."""

    def product(rows: Array, by_output: Array) -> Array:
        return attention.product("ri,oi->ro", rows, by_output.astype(jnp.float32))

    return jax.jvp(product, inputs, tangents)


_exactly = jax.jit(_exact_product, static_argnums=2)


@jax.jit
def _quantised_product(rows: Array, weights: Mapping[str, Array]) -> Array:
    """Gives each row a scale of its own, and multiplies in int8."""

    def multiply(left: Array, right: Array) -> Array:
        axes = (((1,), (1,)), ((), ()))
        return lax.dot_general(left, right, axes, preferred_element_type=jnp.int32)

    rows = lax.optimization_barrier(rows)  # or both passes below would compute them anew
    step = jnp.maximum(jnp.abs(rows).max(1, keepdims=True), 1e-30) / 127
    x = _at_least(2, jnp.round(rows / step).astype(jnp.int8))
    if len(x) > _FEW_ROWS or "baked" in weights:
        y = multiply(x, weights["by_output"])
    else:
        # XLA repacks the right operand in every step, unless it is a constant, so that had better
        # be the small one. Its kernels come in powers of two, and but for the barrier it would
        # swap the operands back.
        x = _at_least(1 << (len(x) - 1).bit_length(), x)
        y = lax.optimization_barrier(multiply(weights["by_output"], x)).T
    return y[: len(rows)].astype(jnp.float32) * (step * weights["scale"][None])


def _at_least(size: int, rows: Array) -> Array:
    """Pads with rows of zeros. For a single row, XLA would widen all the weights first."""
    return jnp.pad(rows, [(0, max(0, size - len(rows))), (0, 0)])
