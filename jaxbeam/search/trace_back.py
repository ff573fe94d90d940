"""From parent pointers to whole sequences, once the search has paused."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import arange, concatenate, take, where, while_loop
from jaxbeam.core.result import Result, Status
from jaxbeam.search.state import Search, State
from jaxbeam.search.strategy import Nodes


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


def along(rows: Array, slots: Array) -> Array:
    """Reads `rows` [B, T, K, ...] at `slots` [B, N, T], giving [B, N, T, ...]."""
    return jax.vmap(take, in_axes=(1, 2), out_axes=2)(rows, slots)


def finish(search: Search, state: State) -> Result:
    """Returns the result so far."""
    strategy, beams = search.strategy, state.beams
    nodes = strategy.finish(beams, state.memory)
    if not strategy.independent:
        slots = jnp.broadcast_to(arange(nodes.token.shape[1], 2), nodes.token.shape)
        nodes = where(beams.has(Status.NAN).any(1), take(beams, slots), nodes)
    live = strategy.unfinished(beams)
    return _spell_out(search, state, nodes).replace(
        live=live and _spell_out(search, state, live),
        tree=state.tree if search.return_tree else None,
    )


def settled(search: Search, state: State) -> tuple[Array, Array]:
    """Returns the tokens [B, T] that the best result is sure to start with, and how many [B]."""
    results = search.strategy.finish(state.beams, state.memory)
    # Once the example is done, the best result alone counts.
    results = results.only(~state.done[:, None] | (arange(results.token.shape[1], 2) == 0))
    beams = state.beams.only(~state.done[:, None])
    nodes = concatenate(results, beams)
    hypotheses = _spell_out(search, state, nodes)
    real = ~nodes.has(Status.EMPTY)[..., None]
    tokens = take(hypotheses.tokens, real[..., 0].argmax(1)[:, None])
    within = arange(tokens.shape[-1], 3) < hypotheses.lengths[..., None]
    agreed = (~real | ((hypotheses.tokens == tokens) & within)).all(1) & real.any(1)
    return tokens[:, 0], jnp.where(agreed, agreed.shape[1], arange(agreed.shape[1], 2)).min(1)


def _spell_out(search: Search, state: State, nodes: Nodes) -> Result:
    tree, lengths = state.tree, nodes.length
    slots = ancestors(tree.parents, nodes.parent, lengths - 1)
    step = arange(slots.shape[-1], 3)
    is_last = step == lengths[..., None] - 1
    tokens = jnp.where(is_last, nodes.token[..., None], along(tree.tokens, slots))
    log_probs = jnp.where(is_last, nodes.log_prob[..., None], along(tree.log_probs, slots))
    # The model was called on the beam that a token extends: its ancestor one step earlier.
    callers = jnp.where(is_last, nodes.parent[..., None], along(tree.parents, slots))
    steps = (tokens, log_probs, jax.tree.map(lambda x: along(x, callers), state.extras))

    if not search.return_eos:
        lengths -= nodes.has(Status.EOS).astype(jnp.int32)
    if not search.return_prefix:
        skipped = state.context(search).prefix_lengths
        shift = jax.vmap(lambda x, n: jnp.roll(x, -n, axis=1))
        steps = jax.tree.map(lambda x: shift(x, skipped), steps)
        lengths = jnp.maximum(lengths - skipped[:, None], 0)
    within = step < lengths[..., None]
    tokens = jnp.where(within, steps[0], search.pad_id)
    log_probs, extras = where(within, steps[1:], jax.tree.map(jnp.zeros_like, steps[1:]))
    return Result(tokens, lengths, nodes.score, log_probs, nodes.status, extras)
