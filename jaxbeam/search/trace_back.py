"""From parent pointers to whole sequences, once the search has paused."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import always_jit, arange, concatenate, take, where, while_loop
from jaxbeam.core.model import Tokens
from jaxbeam.core.result import Result, Status
from jaxbeam.search.state import Search, State
from jaxbeam.search.strategy import Beams


@always_jit
def ancestors(parents: Array, last: Array, steps: Array) -> Array:
    """Returns [B, N, T]: the slot that each hypothesis's ancestor had at each step.

    `parents` is [B, T, K]. Hypothesis n has slot `last[b, n]` at step `steps[b, n]` - 1.
    """

    def go_back(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        step, slot, slots = carry
        parent = jnp.where(step < steps, take(parents[:, step], slot), slot)
        return step - 1, parent, slots.at[:, :, step].set(slot)

    carry = (steps.max() - 1, last, jnp.zeros((*last.shape, parents.shape[1]), last.dtype))
    return while_loop(lambda carry: carry[0] >= 0, go_back, carry, like=(parents, last))[2]


@always_jit
def along(rows: Array, slots: Array) -> Array:
    """Reads `rows` [B, T, K, ...] at `slots` [B, N, T], giving [B, N, T, ...]."""
    return jax.vmap(take, in_axes=(1, 2), out_axes=2)(rows, slots)


def essentials(search: Search, state: State) -> tuple[Search, State]:
    """Returns the arguments of `finish` and `settled`, without what they do not read.

    Searches that differ only in their model, prompts or processors then share those programs.
    """
    unused: Any = dict.fromkeys(
        ("eos_ids", "stop_sequences", "coverage_penalty", "monitor", "key_impl")
    )
    search = search.join(state.settings).replace(on_logits=(), on_log_probs=(), **unused)
    unused = dict.fromkeys(
        ("key", "settings", "history", "tracked", "attention", "cache", "vocab_size")
    )
    return search.replace(return_extras=True), state.replace(**unused)


def finish(search: Search, state: State, streamed: Array | bool = False) -> Result:
    """Returns the result so far, with its tree.

    An example without any result reports the beam that met a dead end. Under a constraint it does
    so only if it has `streamed` [B] some of those tokens already.
    """
    beams = state.beams
    results = _results(search, state)
    failed = beams.replace(
        score=jnp.full_like(beams.score, -jnp.inf),
        status=jnp.full_like(beams.status, int(Status.DEAD_END)),
    )
    shown = (beams.has(Status.DEAD_END) & (not search.constrained)) | jnp.reshape(streamed, (-1, 1))
    best = beams.total.argmax(1).astype(jnp.int32)[:, None]
    failed = failed.only(shown & (beams.length > 0)).take(best)
    is_first = arange(results.token.shape[1], 2) == 0
    results = where(results.has(Status.EMPTY).all(1, keepdims=True) & is_first, failed, results)
    result = _spell_out(search, state, results).replace(tree=state.tree)
    if not search.strategy.keeps_live_apart:
        return result
    live = beams.replace(score=beams.total).only(beams.live)
    return result.replace(live=_spell_out(search, state, live))


def settled(search: Search, state: State) -> Tokens:
    """Returns the tokens [B, T] that the best result is sure to start with."""
    results = _results(search, state)
    candidates = concatenate(results, state.beams)
    hypotheses = _spell_out(search, state, candidates)
    real = ~candidates.has(Status.EMPTY)[..., None]
    tokens = take(hypotheses.tokens, real[..., 0].argmax(1)[:, None])
    steps = arange(tokens.shape[-1], 3)
    agreed = (
        ~real | ((hypotheses.tokens == tokens) & (steps < hypotheses.lengths[..., None]))
    ).all(1)
    is_safe = real.any(1) & (~search.may_fail | results.ended.any(1))[:, None]
    return Tokens(tokens[:, 0], jnp.where(agreed & is_safe, agreed.shape[1], steps[0]).min(1))


def _results(search: Search, state: State) -> Beams:
    beams = state.beams
    results = search.strategy.finish(beams, state.strategy_state)
    if not search.strategy.independent:
        slots = jnp.broadcast_to(arange(results.token.shape[1], 2), results.token.shape)
        results = where(beams.has(Status.NAN).any(1), beams.take(slots), results)
    return results.only(~results.has(Status.DEAD_END))


def _spell_out(search: Search, state: State, beams: Beams) -> Result:
    tree, lengths = state.tree, beams.length
    slots = ancestors(tree.parents, beams.parent, lengths - 1)
    step = arange(slots.shape[-1], 3)
    is_last = step == lengths[..., None] - 1
    tokens = jnp.where(is_last, beams.token[..., None], along(tree.tokens, slots))
    log_probs = jnp.where(is_last, beams.log_prob[..., None], along(tree.log_probs, slots))
    # The model was called on the beam that a token extends: its ancestor one step earlier.
    callers = jnp.where(is_last, beams.parent[..., None], along(tree.parents, slots))
    steps = (tokens, log_probs, jax.tree.map(lambda x: along(x, callers), state.extras))

    lengths -= (beams.has(Status.EOS) & ~search.return_eos[:, None]).astype(jnp.int32)
    skipped = jnp.where(search.return_prefix, 0, search.prefix_lengths).astype(jnp.int32)[:, None]
    lengths = jnp.maximum(lengths - skipped, 0)
    steps = jax.tree.map(lambda x: take(x.swapaxes(1, 2), skipped + step[0]).swapaxes(1, 2), steps)
    within = step < lengths[..., None]
    tokens = jnp.where(within, steps[0], search.pad_id[:, None, None])
    log_probs, extras = where(within, steps[1:], jax.tree.map(jnp.zeros_like, steps[1:]))
    return Result(tokens, lengths, beams.score, log_probs, beams.status, extras)
