"""Functions from logits [..., V] to logits, for `DecodingLayer.sample_decode`."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxbeam.core import checks, topk
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.nucleus import outside_nucleus
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.search.selectors import NEG_INF

LogitsToLogitsFn = Callable[[Array], Array]


def chain(*args: LogitsToLogitsFn) -> LogitsToLogitsFn:
    """Returns a modifier that applies these in order."""
    return Partial(_in_order, [as_pytree(modifier) for modifier in args])


def scale_by(temperature: float, *, min_temperature: float = 1e-4) -> LogitsToLogitsFn:
    """Returns a modifier that divides by `temperature`, which must reach `min_temperature`."""
    checks.floats(
        "temperature", temperature, f"at least {min_temperature}", lambda t: t >= min_temperature
    )
    return Partial(_divide, temperature)


def top_k_logits(k: int) -> LogitsToLogitsFn:
    """Returns a modifier that sets all but the k highest logits, and their ties, to `NEG_INF`."""
    return _TopK(checks.size("k", k))


def top_p_logits(p: float) -> LogitsToLogitsFn:
    """Returns a modifier that keeps the fewest logits whose probability reaches p, and ties."""
    return Partial(_top_p, checks.floats("p", p, "in (0, 1]", lambda p: (p > 0) & (p <= 1)))


def _in_order(modifiers: list[LogitsToLogitsFn], logits: Array) -> Array:
    for modifier in modifiers:
        logits = modifier(logits)
    return logits


def _divide(temperature: float, logits: Array) -> Array:
    return logits / temperature


class _TopK(PyTree):
    k: int = static()

    def __call__(self, logits: Array) -> Array:
        rows = jnp.asarray(logits, jnp.float32).reshape(-1, 1, logits.shape[-1])
        threshold = topk.top_k_per_row(topk.Scores(rows), self.k)[0][..., -1:]
        return jnp.where((rows < threshold).reshape(logits.shape), NEG_INF, logits)


def _top_p(p: Array, logits: Array) -> Array:
    rows = jnp.asarray(logits, jnp.float32).reshape(-1, 1, logits.shape[-1])
    outside = outside_nucleus(rows, jnp.broadcast_to(p, (*logits.shape[:-1], 1)).reshape(-1, 1, 1))
    # axlearn keeps all the tokens that tie with the last one needed.
    threshold = jnp.where(outside, jnp.inf, rows).min(-1, keepdims=True)
    return jnp.where((rows < threshold).reshape(logits.shape) & (p < 1), NEG_INF, logits)
