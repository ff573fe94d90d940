"""Processors that make tokens more or less likely."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import gather, resize, scatter, with_rows
from jaxbeam.core.pytree import per_example, static
from jaxbeam.processors.base import Context, Processor, Regroupable


class Scalar(Regroupable):
    """A processor with one number, shared or per example. Errors call it by its `name`."""

    name: ClassVar[str]
    may_ban = False

    value: Array = per_example()

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_rows(self.name, self.value)

    @property
    def setting(self) -> Array:
        """Returns the number as [B or 1, 1, 1]."""
        return jnp.reshape(self.value, (-1, 1, 1))


class _Temperature(Scalar):
    name = "temperature"

    def __call__(self, scores: Array, context: Context) -> Array:
        return scores / self.setting


class _Renormalize(Regroupable):
    may_ban = False

    def __call__(self, scores: Array, context: Context) -> Array:
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        return scores - jnp.where(total == -jnp.inf, 0, total)


class _HistoryPenalty(Scalar):
    include_prompt: bool = static()


class _Repetition(_HistoryPenalty):
    name = "repetition_penalty"

    def __call__(self, scores: Array, context: Context) -> Array:
        return penalized(scores, context.tokens(self.include_prompt), self.setting)


class _Presence(_HistoryPenalty):
    name = "presence_penalty"

    def __call__(self, scores: Array, context: Context) -> Array:
        seen = context.tokens(self.include_prompt)
        return scatter(scores, seen, gather(scores, seen) - self.setting)


class _Frequency(_HistoryPenalty):
    name = "frequency_penalty"

    def __call__(self, scores: Array, context: Context) -> Array:
        return scatter(scores, context.tokens(self.include_prompt), -self.setting, "add")


class _DenseBias(Regroupable):
    bias: Array = per_example(1)  # [V]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_rows("logit_bias", self.bias, ndim=1)

    def __call__(self, scores: Array, context: Context) -> Array:
        if self.bias.shape[-1] != scores.shape[-1]:
            raise ValueError(
                f"logit_bias has {self.bias.shape[-1]} columns, but the vocabulary has "
                f"{scores.shape[-1]} tokens. Give one per token, or a dict from id to bias."
            )
        return scores + with_rows(self.bias, 1)[:, None]


class _SparseBias(Regroupable):
    ids: Array = per_example(1)  # [M]
    bias: Array = per_example(1)  # [M]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("logit_bias", self.ids)

    def __call__(self, scores: Array, context: Context) -> Array:
        ids, bias = (with_rows(x, 1)[:, None] for x in (self.ids, self.bias))
        return scatter(scores, ids, bias, "add")


def penalized(scores: Array, ids: Array, factor: Array) -> Array:
    """Lowers the scores at `ids` [B, K, M] by a `factor` above 1, whatever their sign."""
    old = gather(scores, ids)
    return scatter(scores, ids, jnp.where(old < 0, old * factor, old / factor))


def renormalize() -> Processor:
    """Returns a processor that turns scores back into log-probabilities.

    It matters in beam search, where the processors before it change each beam's total.
    """
    return _Renormalize()


def temperature(t: ArrayLike) -> Processor:
    """Returns a processor that divides scores by `t`, a number above 0 or one per example."""
    return _Temperature(checks.positive("temperature", t))


def repetition_penalty(p: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Returns a processor that makes the tokens of the history less likely, for `p` above 1.

    The score x of each becomes x × p if x < 0, else x / p.
    """
    return _Repetition(checks.positive("repetition_penalty", p), include_prompt)


def presence_penalty(p: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Returns a processor that subtracts `p` once from each token in the history."""
    return _Presence(checks.floats("presence_penalty", p), include_prompt)


def frequency_penalty(p: ArrayLike, *, include_prompt: bool = True) -> Processor:
    """Returns a processor that subtracts `p` from a token for each time it is in the history."""
    return _Frequency(checks.floats("frequency_penalty", p), include_prompt)


def logit_bias(bias: ArrayLike | Mapping[int, float]) -> Processor:
    """Returns a processor that adds `bias`; -inf bans a token.

    The bias is an array [V] or [B, V], or a dict from id to number.
    """
    values = list(bias.values()) if isinstance(bias, Mapping) else bias
    checked = checks.floats("logit_bias", values, "finite or -inf", lambda x: x < np.inf)
    if isinstance(bias, Mapping):
        ids = checks.rounded(checks.integers("logit_bias", list(bias)), (8,))
        return _SparseBias(ids, resize(checked, len(ids)))
    return _DenseBias(checked)
