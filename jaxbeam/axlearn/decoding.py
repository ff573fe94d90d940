"""axlearn's `beam_search_decode` and `sample_decode`, and their helpers."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.api.keys import as_key
from jaxbeam.axlearn import translation
from jaxbeam.axlearn.stopping import (
    CompositeDecodingCondition,
    StopDecodingCondition,
    StopOnMaxLength,
    StopOnSubsequence,
)
from jaxbeam.axlearn.translation import Arguments, BeamSearchOutputs, SampleOutputs, TokensToScores
from jaxbeam.core import checks
from jaxbeam.core.arrays import arange, repeat
from jaxbeam.core.brevity import BrevityPenaltyFn, brevity_penalty_fn
from jaxbeam.core.functions import as_pytree
from jaxbeam.search.selectors import NEG_INF

__all__ = [
    "NEG_INF",
    "BeamSearchOutputs",
    "BrevityPenaltyFn",
    "CompositeDecodingCondition",
    "DecodingState",
    "PrefixMerger",
    "SampleOutputs",
    "StopDecodingCondition",
    "StopOnMaxLength",
    "StopOnSubsequence",
    "add_decoding_dim",
    "beam_search_decode",
    "brevity_penalty_fn",
    "compute_merge_matrix_by_prefix_ids",
    "flatten_decoding_dim",
    "infer_initial_time_step",
    "sample_decode",
    "unflatten_decoding_dim",
]


class DecodingState(NamedTuple):
    """axlearn's record of a sampling loop, for code that has a loop of its own."""

    cur_index: Array  # [B], the index of the newest token
    sequences: Array  # [B, N, length]
    token_scores: Array  # [B, N, length]
    stop_decoding: Array  # [B, N]
    cache: Any
    prng_key: Array


class PrefixMerger:
    """Says which live beams are equivalent, so that the search adds up their probabilities.

    State leaves are scalars or lead with [B, K].
    """

    def init_state(self, *, tokens: Array) -> Any:
        """Returns the first state, given the padded prompts [B, K, max_decode_len + 1]."""
        raise NotImplementedError(type(self))

    def compute(self, state: Any) -> Array:
        """Returns a 0/1 matrix [B, to, from]. Each beam goes to itself or to a better one."""
        raise NotImplementedError(type(self))

    def update(self, *, tokens: Array, state: Any) -> Any:
        """Returns the state after `tokens` [B, K]."""
        raise NotImplementedError(type(self))


def compute_merge_matrix_by_prefix_ids(prefix_ids: Array) -> Array:
    """Returns the matrix that merges each beam into the first with the same ids [B, K, ...]."""
    ids = jnp.reshape(prefix_ids, (*prefix_ids.shape[:2], -1))
    first_equal = (ids[:, :, None] == ids[:, None]).all(-1).argmax(1)
    return jax.nn.one_hot(first_equal, ids.shape[1], dtype=jnp.int32, axis=1)


def add_decoding_dim(x: Array, num_decodes: int) -> Array:
    """Returns x [B, ...] as [B, num_decodes, ...]. Scalars stay as they are."""
    return repeat(x[:, None], num_decodes, axis=1) if x.ndim else x


def flatten_decoding_dim(x: Array) -> Array:
    """Returns x [B, N, ...] as [B × N, ...]. Scalars stay as they are."""
    return x.reshape(-1, *x.shape[2:]) if x.ndim else x


def unflatten_decoding_dim(x: Array, batch_size: int, num_decodes: int) -> Array:
    """Returns x [B × N, ...] as [B, N, ...]. Scalars stay as they are."""
    return x.reshape(batch_size, num_decodes, *x.shape[1:]) if x.ndim else x


def infer_initial_time_step(prefix: Array, *, pad_id: int) -> Array:
    """Returns the index of the last token that is not padding, or 0."""
    return jnp.where(prefix != pad_id, arange(prefix.shape[-1], prefix.ndim), 0).max(-1)


def beam_search_decode(
    *,
    inputs: Array,
    time_step: Array,
    cache: Any,
    tokens_to_scores: TokensToScores,
    eos_id: int,
    num_decodes: int,
    max_decode_len: int | None = None,
    loop: Literal["lax", "python"] = "lax",
    brevity_penalty: BrevityPenaltyFn | None = None,
    pad_id: int = 0,
    prefix_merger: PrefixMerger | None = None,
    cache_axes: Any = 0,
) -> BeamSearchOutputs:
    """Beam search under `rules.axlearn()`.

    Args:
        inputs: [B, length], prompts padded with `pad_id`. Tokens after `time_step` are forced.
        time_step: [B], the index of the first token that the cache has not read.
        cache: The model's state for B examples. Leaves are scalars or lead with B, after one
            axis for each of axlearn's `VDict`s around them.
        tokens_to_scores: Maps `(ids [rows, 1], cache)` to `(log_probs [rows, V], cache)`. The
            scores are used as they are.
        eos_id: The token that finishes a hypothesis.
        num_decodes: The number of beams, and of results.
        max_decode_len: The length of the sequences returned; by default that of `inputs`.
        loop: "python" runs without `jit`, for debugging.
        brevity_penalty: By default, none.
        pad_id: The padding of `inputs` and of the results.
        prefix_merger: Merges equivalent beams.
        cache_axes: As in `from_closure`, for a cache that is laid out otherwise.

    Returns:
        The finished and the live beams, with their scores.
    """
    call = Arguments.of(
        inputs, time_step, cache, tokens_to_scores, num_decodes, max_decode_len, pad_id, cache_axes
    )
    call.check_time_step(last=call.inputs.shape[1] - 1)
    eos = checks.integers("eos_id", eos_id).reshape(-1)
    brevity = brevity_penalty_fn() if brevity_penalty is None else as_pytree(brevity_penalty)
    merger = None
    if prefix_merger is not None:
        methods: Any = (prefix_merger.init_state, prefix_merger.update, prefix_merger.compute)
        merger = tuple(map(as_pytree, methods))
    outputs, finished = translation.run(translation.beam_search, loop, call, eos, brevity, merger)
    checks.ids_below("eos_id", eos, finished.vocab_size)
    return outputs


def sample_decode(
    *,
    inputs: Array,
    time_step: Array,
    cache: Any,
    tokens_to_scores: TokensToScores,
    stop_decoding_condition: StopDecodingCondition,
    num_decodes: int,
    prng_key: Array,
    max_decode_len: int | None = None,
    loop: Literal["lax", "python"] = "lax",
    pad_id: int = 0,
    input_token_scores: Array | None = None,
    cache_axes: Any = 0,
) -> SampleOutputs:
    """Draws `num_decodes` samples per example from the softmax of the closure's scores.

    Nothing after `time_step` is forced. `input_token_scores` [B, at most max_decode_len] fills
    `token_scores` for the prompt. The other arguments are as in `beam_search_decode`.

    Returns:
        The samples, and the closure's score for each token.
    """
    call = Arguments.of(
        inputs, time_step, cache, tokens_to_scores, num_decodes, max_decode_len, pad_id, cache_axes
    )
    # axlearn's own layer passes max_decode_len for a prompt that leaves no room.
    call.check_time_step(last=call.length)
    if input_token_scores is not None and input_token_scores.shape[1] > call.length:
        raise ValueError(
            f"input_token_scores has {input_token_scores.shape[1]} columns, more than "
            f"max_decode_len ({call.length})."
        )
    key = as_key(prng_key, len(inputs))
    return translation.run(
        translation.sample, loop, call, as_pytree(stop_decoding_condition), key, input_token_scores
    )
