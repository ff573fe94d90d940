"""One beam-search step and the trace back, for callers who own the loop."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import arange, take
from jaxbeam.core.pytree import PyTree
from jaxbeam.search.trace_back import along, ancestors


class BeamStep(PyTree):
    """The beams after a step, best first. A slot left over has score -inf and token EOS."""

    tokens: Array  # [B, K]
    scores: Array  # [B, K]
    parents: Array  # [B, K]
    done: Array  # [B]: every chosen candidate continues a finished beam


def beam_step(
    pre_ids: Array,
    pre_scores: Array,
    scores: Array,
    *,
    num_beams: int,
    eos_id: int,
    ids: Array | None = None,
    accumulated: bool = True,
) -> BeamStep:
    """Chooses each example's `num_beams` best candidates, like PaddlePaddle's `beam_search`.

    Args:
        pre_ids: [B, beams], each beam's last token. One that is EOS offers only EOS again.
        pre_scores: [B, beams], each beam's score; -inf where there is no beam.
        scores: [B, beams, candidates]. Totals if `accumulated`, else probabilities.
        num_beams: How many to choose.
        eos_id: The token that finishes a beam.
        ids: [B, beams, candidates], each candidate's token; by default, its column.
        accumulated: Whether `scores` already include `pre_scores`.

    Returns:
        `tokens`, `scores` and `parents`, each [B, num_beams] and best first, and `done` [B].
    """
    pre_ids, pre_scores, scores = map(jnp.asarray, (pre_ids, pre_scores, scores))
    ids = None if ids is None else jnp.asarray(ids)
    beams_match = pre_ids.shape == pre_scores.shape == scores.shape[:2]
    if scores.ndim != 3 or not beams_match or (ids is not None and ids.shape != scores.shape):
        raise ValueError(
            "beam_step needs pre_ids and pre_scores [B, beams], and scores and ids "
            f"[B, beams, candidates]; got {pre_ids.shape}, {pre_scores.shape}, {scores.shape} and "
            f"{None if ids is None else ids.shape}."
        )
    num_beams, eos = checks.size("num_beams", num_beams), checks.integers("eos_id", eos_id)
    return _beam_step(pre_ids, pre_scores, scores, ids, eos, num_beams, bool(accumulated))


@functools.partial(jax.jit, static_argnums=(5, 6))
def _beam_step(
    pre_ids: Array,
    pre_scores: Array,
    scores: Array,
    ids: Array | None,
    eos_id: Array,
    num_beams: int,
    accumulated: bool,
) -> BeamStep:
    pre_scores, scores = pre_scores.astype(jnp.float32), scores.astype(jnp.float32)
    finished = pre_ids.astype(jnp.int32) == eos_id
    only_first = jnp.where(arange(scores.shape[-1], 3) == 0, 0, jnp.float32(-jnp.inf))
    offers = jnp.where(finished[..., None], only_first, scores if accumulated else jnp.log(scores))
    adds = finished | (pre_scores == -jnp.inf) | (not accumulated)
    totals, parents, columns = topk.Scores(offers).top_k(jnp.where(adds, pre_scores, 0), num_beams)

    tokens = columns
    if ids is not None:
        tokens = take(ids.reshape(len(ids), -1), parents * ids.shape[-1] + columns).astype(
            jnp.int32
        )
    ended = take(finished, parents) | (totals == -jnp.inf)
    totals = jnp.where(totals == jnp.inf, jnp.nan, totals)
    return BeamStep(jnp.where(ended, eos_id, tokens), totals, parents, ended.all(1))


@jax.jit
def backtrack(step_tokens: Array, step_parents: Array) -> Array:
    """Returns the sequences [B, K, T] that T steps' tokens and parents, both [T, B, K], spell."""
    tokens, parents = jnp.asarray(step_tokens), jnp.asarray(step_parents, jnp.int32)
    if tokens.ndim != 3 or tokens.shape != parents.shape:
        raise ValueError(
            f"step_tokens and step_parents must both be [T, B, K], got {tokens.shape} and "
            f"{parents.shape}."
        )
    steps, batch, num_beams = tokens.shape
    last = jnp.broadcast_to(arange(num_beams, 2), (batch, num_beams))
    slots = ancestors(parents.swapaxes(0, 1), last, jnp.full_like(last, steps))
    return along(tokens.swapaxes(0, 1), slots)
