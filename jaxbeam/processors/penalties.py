"""Processors that make tokens more or less likely."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import gather, scatter
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context, Processor


class Scalar(Processor):
    """A processor with one number, shared or per example."""

    name: str = static()
    value: Array  # [] or [B]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_rows(self.name, self.value)

    def setting(self, context: Context) -> Array:
        """Returns the number as [B, 1, 1]."""
        return context.per_example(self.value)[:, None, None]


class _Temperature(Scalar):
    def __call__(self, scores: Array, context: Context) -> Array:
        return scores / self.setting(context)


class _HistoryPenalty(Scalar):
    include_prompt: bool = static()

    def __call__(self, scores: Array, context: Context) -> Array:
        seen, penalty = context.tokens(self.include_prompt), self.setting(context)
        if self.name == "frequency_penalty":
            return scatter(scores, seen, -penalty, "add")
        old = gather(scores, seen)
        if self.name == "presence_penalty":
            return scatter(scores, seen, old - penalty)
        return scatter(scores, seen, jnp.where(old < 0, old * penalty, old / penalty))


class _DenseBias(Processor):
    bias: Array  # [V] or [B, V]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_rows("logit_bias", self.bias, ndim=1)

    def __call__(self, scores: Array, context: Context) -> Array:
        if self.bias.shape[-1] != scores.shape[-1]:
            raise ValueError(
                f"logit_bias has {self.bias.shape[-1]} columns, but the vocabulary has "
                f"{scores.shape[-1]} tokens. Give one per token, or a dict from id to bias."
            )
        return scores + context.per_example(self.bias, ndim=1)[:, None]


class _SparseBias(Processor):
    ids: Array  # [M]
    bias: Array  # [M]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("logit_bias", self.ids)

    def __call__(self, scores: Array, context: Context) -> Array:
        return scatter(scores, self.ids[None, None], self.bias, "add")


def temperature(t: ArrayLike) -> Processor:
    """Divides scores by `t`, a number above 0 or one per example."""
    return _Temperature("temperature", checks.positive("temperature", t))


def repetition_penalty(p: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Turns the score x of each token in the history into x × p if x < 0, else x / p."""
    name = "repetition_penalty"
    return _HistoryPenalty(name, checks.positive(name, p), include_prompt)


def presence_penalty(p: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Subtracts `p` once from each token in the history."""
    name = "presence_penalty"
    return _HistoryPenalty(name, checks.floats(name, p), include_prompt)


def frequency_penalty(p: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Subtracts `p` from a token for each time that it occurs in the history."""
    name = "frequency_penalty"
    return _HistoryPenalty(name, checks.floats(name, p), include_prompt)


def logit_bias(bias: ArrayLike | Mapping[int, float]) -> Processor:
    """Adds `bias`: an array [V] or [B, V], or a dict from id to number. -inf bans a token."""
    values = list(bias.values()) if isinstance(bias, Mapping) else bias
    checked = checks.floats("logit_bias", values, "finite or -inf", lambda x: x < np.inf)
    if isinstance(bias, Mapping):
        return _SparseBias(checks.integers("logit_bias", list(bias)), checked)
    return _DenseBias(checked)
