"""Processors that bring an output to its end."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, gather, scatter, with_rows
from jaxbeam.core.pytree import per_example
from jaxbeam.processors.base import Context, Processor, Regroupable
from jaxbeam.processors.penalties import Scalar


class _LastToken(Regroupable):
    ids: Array = per_example(1)  # [M]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("force_last_token", self.ids)

    def __call__(self, scores: Array, context: Context) -> Array:
        is_last = (context.step == context.limit - 1)[:, None, None]
        forced = jnp.where(is_last, with_rows(self.ids, 1)[:, None], NO_TOKEN)
        return scatter(jnp.where(is_last, -jnp.inf, scores), forced, 0.0)


class _GrowingEos(Scalar):
    name = "favour_ending"

    start: Array = per_example()

    def __call__(self, scores: Array, context: Context) -> Array:
        steps = jnp.maximum(context.step - self.start, 0)[:, None, None].astype(jnp.float32)
        eos = context.eos_ids[:, None]
        old = gather(scores, eos)
        new = jnp.where(jnp.isfinite(old), old + jnp.abs(old) * (self.setting**steps - 1), old)
        return scatter(scores, eos, new)


def force_last_token(ids: int | Sequence[int]) -> Processor:
    """Returns a processor that ends an output at its limit with one of `ids`, which scores 0.

    It lifts the bans before it, such as that of `min_new_tokens`.
    """
    return _LastToken(checks.integers("force_last_token", ids).reshape(-1))


def favour_ending(start: ArrayLike, factor: ArrayLike) -> Processor:
    """Returns a processor that makes EOS likelier with each token after the first `start`.

    After n more, its score x gains |x| × (`factor`^n - 1).
    """
    return _GrowingEos(
        checks.positive("favour_ending", factor), checks.integers("favour_ending's start", start)
    )
