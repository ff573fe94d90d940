"""Brevity penalties: how a total log-probability and a length become a score."""

from typing import Literal, Protocol

import jax.numpy as jnp
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.pytree import PyTree, per_example, static


class BrevityPenaltyFn(Protocol):
    """Maps totals [B, M] and lengths that broadcast to them to scores [B, M]; higher is better."""

    def __call__(self, *, length: Array, raw_scores: Array) -> Array: ...


class PowerPenalty(PyTree):
    """Divides by a power of the length."""

    alpha: Array = per_example()
    bp_type: str = static()

    def __call__(self, *, length: Array, raw_scores: Array) -> Array:
        size = jnp.asarray(length, jnp.float32)
        alpha = self.alpha[:, None] if jnp.ndim(self.alpha) else self.alpha
        return raw_scores / ((5 + size) / 6 if self.bp_type == "t5" else size) ** alpha


def brevity_penalty_fn(
    *, alpha: float = 0.0, bp_type: Literal["t5", "hf"] = "t5"
) -> BrevityPenaltyFn:
    """Makes a brevity penalty. A larger alpha favours longer outputs, and does not compile again.

    Returns:
        A function that gives total / ((5 + n) / 6)^alpha for "t5", or total / n^alpha for "hf".
    """
    if bp_type not in ("t5", "hf"):
        raise NotImplementedError(f"bp_type must be 't5' or 'hf', got {bp_type!r}.")
    exponent = checks.floats("brevity_penalty", alpha)
    if exponent.ndim:
        raise ValueError(f"brevity_penalty must be one number, got shape {exponent.shape}.")
    return PowerPenalty(exponent, bp_type)
