"""Processors about given runs of tokens: a bias for each, or those of the input."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, resize, scatter, with_rows
from jaxbeam.core.pytree import per_example
from jaxbeam.processors.bans import Ban, right_aligned
from jaxbeam.processors.base import Context, Processor, Regroupable
from jaxbeam.processors.penalties import Scalar, penalized

_LEAST_INPUT = 128


class _SequenceBias(Regroupable):
    sequences: Array = per_example(2)  # [C, L], padded on the left
    bias: Array = per_example(1)  # [C]

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("sequence_bias", self.sequences)

    def __call__(self, scores: Array, context: Context) -> Array:
        bias = with_rows(self.bias, 1)[:, None]
        return scatter(scores, context.completions(self.sequences), bias, "add")


class _InputTokens(Scalar):
    name = "encoder_repetition_penalty"

    ids: Array = per_example(1)  # [S]

    def __call__(self, scores: Array, context: Context) -> Array:
        ids = jnp.broadcast_to(self.ids[:, None], (*scores.shape[:2], self.ids.shape[-1]))
        return penalized(scores, ids, 1 / self.setting)


class _InputNgrams(Ban):
    ngrams: Array = per_example(2)  # [S, n]

    def banned(self, context: Context) -> Array:
        return context.completions(self.ngrams)


def sequence_bias(bias: Mapping[tuple[int, ...], float]) -> Processor:
    """Returns a processor that biases each sequence's last token just after the rest of it.

    `bias` maps tuples of ids to the number to add. The rest may lie in the prompt.
    """
    table = right_aligned("sequence_bias", list(bias))
    numbers = checks.floats(
        "sequence_bias", list(bias.values()), "finite or -inf", lambda x: x < np.inf
    )
    rounded = checks.rounded(table, (8, 8), left=True)
    return _SequenceBias(rounded, resize(numbers[::-1], len(rounded))[::-1])


def favour_input(inputs: Sequence[Sequence[int]], p: float) -> Processor:
    """Returns the opposite of a repetition penalty, for the tokens of each example's input."""
    return _InputTokens(checks.positive("encoder_repetition_penalty", p), _table(inputs))


def no_input_ngram(inputs: Sequence[Sequence[int]], n: int) -> Processor:
    """Returns a processor that bans any token that would copy `n` in a row from the input."""
    size = checks.size("encoder_no_repeat_ngram_size", n)
    padded = np.pad(_table(inputs), [(0, 0), (0, size - 1)], constant_values=NO_TOKEN)
    return _InputNgrams(np.lib.stride_tricks.sliding_window_view(padded, size, axis=1).copy())  # type: ignore[arg-type]


def _table(inputs: Sequence[Sequence[int]]) -> Array:
    return checks.rounded(checks.id_table("inputs", inputs), (_LEAST_INPUT,))
