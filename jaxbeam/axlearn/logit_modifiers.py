"""Functions from logits [..., V] to logits, for `DecodingLayer.sample_decode`."""

from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxbeam.axlearn import interop
from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import arange, repeat
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.nucleus import outside_nucleus
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.search.selectors import NEG_INF

LogitsToLogitsFn = Callable[[Array], Array]


def chain(*args: LogitsToLogitsFn | Any) -> LogitsToLogitsFn:
    """Returns a modifier that applies these in order. Each may be an axlearn config of one."""
    modifiers = [interop.instantiated(modifier) for modifier in args]
    for modifier in modifiers:
        if not callable(modifier):
            raise TypeError(
                "A logits modifier must be a function or an axlearn config of one, got "
                f"{modifier!r}."
            )
    return Partial(_in_order, list(map(as_pytree, modifiers)))


def scale_by(temperature: float, *, min_temperature: float = 1e-4) -> LogitsToLogitsFn:
    """Returns a modifier that divides by `temperature`, which must reach `min_temperature`."""
    checks.floats(
        "temperature", temperature, f"at least {min_temperature}", lambda t: t >= min_temperature
    )
    return Partial(_divide, temperature)


def top_k_logits(
    k: int, *, break_ties: Literal["all", "smallest_index"] = "all"
) -> LogitsToLogitsFn:
    """Returns a modifier that sets all but the k highest logits to `NEG_INF`.

    Of those that tie with the k-th, "all" stay, or those of "smallest_index" until there are k.
    """
    if break_ties not in ("all", "smallest_index"):
        raise ValueError(f'break_ties must be "all" or "smallest_index", got {break_ties!r}.')
    return _TopK(checks.size("k", k), keeps_ties=break_ties == "all")


def top_p_logits(p: ArrayLike) -> LogitsToLogitsFn:
    """Returns a modifier that keeps the fewest logits whose probability reaches p, and ties.

    `p` is one number, or [B] for logits [B, ..., V]. On the [B × N, V] of N samples per example,
    each p serves its example's N rows.
    """
    shares = checks.floats("p", p, "in (0, 1]", lambda p: (p > 0) & (p <= 1))
    if shares.ndim > 1 or not shares.size:
        raise ValueError(f"p must be one number, or one per example; got shape {shares.shape}.")
    return Partial(_top_p, shares.reshape(-1))


def _in_order(modifiers: list[LogitsToLogitsFn], logits: Array) -> Array:
    for modifier in modifiers:
        logits = modifier(logits)
    return logits


def _divide(temperature: float, logits: Array) -> Array:
    return logits / temperature


class _TopK(PyTree):
    k: int = static()
    keeps_ties: bool = static()

    def __call__(self, logits: Array) -> Array:
        rows, vocab_size = _as_rows(logits), logits.shape[-1]
        best = topk.top_k_per_row(topk.Scores(rows), min(self.k, vocab_size))
        threshold, last_id = (x[..., -1:] for x in best)
        dropped = rows < threshold
        if not self.keeps_ties:
            dropped |= (rows == threshold) & (arange(vocab_size, 3) > last_id)
        return _without(dropped, logits)


def _top_p(p: Array, logits: Array) -> Array:
    rows = _as_rows(logits)
    if (len(logits) if logits.ndim > 1 else 1) % len(p):
        raise ValueError(
            f"p has {len(p)} values, but the logits have shape {logits.shape}. Give one number, or "
            "one per example."
        )
    p = repeat(p, len(rows) // len(p))[:, None, None]
    # axlearn keeps all the tokens that tie with the last one needed.
    threshold = jnp.where(outside_nucleus(rows, p), jnp.inf, rows).min(-1, keepdims=True)
    return _without((rows < threshold) & (p < 1), logits)


def _as_rows(logits: Array) -> Array:
    return jnp.asarray(logits, jnp.float32).reshape(-1, 1, logits.shape[-1])


def _without(dropped: Array, logits: Array) -> Array:
    """Sets the `dropped` logits to `NEG_INF`, in at least float32: float16 cannot hold it."""
    return jnp.where(dropped.reshape(logits.shape), np.float32(NEG_INF), logits)
