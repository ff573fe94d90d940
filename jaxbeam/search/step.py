"""One step of any search: from the model's output to the next state."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core import cache
from jaxbeam.core.arrays import NO_TOKEN, arange, take, where
from jaxbeam.core.result import SearchTree, Status
from jaxbeam.core.topk import Scores
from jaxbeam.processors.bans import Ban
from jaxbeam.processors.base import Context, Processor
from jaxbeam.search.state import Search, State
from jaxbeam.search.strategy import Frontier, Nodes


def advance(search: Search, state: State, logits: Array, extras: dict[str, Array]) -> State:
    """Chooses the next tokens from `logits` [B, K, V]. `extras` are [B, K, ...]."""
    strategy, context = search.strategy, state.context(search)
    stepping = ~state.done & (state.step >= 0)

    attention, coverage = _coverage(search, state, extras)
    key = None if state.key is None else jax.vmap(jax.random.fold_in)(state.key, state.step)
    log_probs = _log_probs(search, state, logits, context)
    frontier = Frontier(
        state.beams, log_probs, coverage, key, context.replace(state=state.tracked[-1])
    )
    beams, memory = strategy.step(frontier, state.memory)
    beams = _stop_at_nan(beams, state.beams, strategy.independent)

    # Slots without a live hypothesis follow the first beam, and so hold on to nothing of their own.
    parents = jnp.where(beams.live & stepping[:, None], beams.parent, 0)
    grew = (beams.length == state.step[:, None] + 1) & stepping[:, None]
    followers = (state.history, context.endings, state.tracked, attention)
    if not strategy.independent:
        followers = jax.tree.map(lambda x: take(x, parents) if x.ndim > 1 else x, followers)
        state = state.replace(cache=cache.reorder(state.cache, state.cache_axes, parents))
    history, endings, tracked, attention = followers
    context = context.replace(history=history, endings=endings)
    tracked = tuple(
        tracker.update(beams.token, context.replace(state=own))
        for tracker, own in zip(search.trackers, tracked, strict=True)
    )
    is_new = (arange(history.shape[-1], 3) == state.lengths[:, None, None]) & grew[..., None]
    history = jnp.where(is_new, beams.token[..., None], history)

    # An example that is done, or still reading its prompt, stays as it is.
    old = (state.beams, state.memory, state.tracked, state.attention, state.history)
    new = (beams, memory, tracked, attention, history)
    beams, memory, tracked, attention, history = jax.tree.map(
        lambda a, b: where(stepping, a, b) if a.ndim else a, new, old
    )
    row = SearchTree(jnp.where(grew, beams.token, NO_TOKEN), beams.parent, beams.log_prob)
    at = jnp.where(stepping, state.step, search.max_new_tokens)
    put = jax.vmap(lambda rows, row, at: rows.at[at].set(row, mode="drop"))
    tree = jax.tree.map(lambda rows, row: put(rows, row, at), state.tree, row)
    extras = {name: put(rows, extras[name], at) for name, rows in state.extras.items()}
    moved = (~state.done).astype(jnp.int32)
    state = state.replace(
        done=state.done | strategy.done(beams, memory),
        step=state.step + moved,
        lengths=state.lengths + moved,
        history=history,
        beams=beams,
        memory=memory,
        tracked=tracked,
        attention=attention,
        tree=tree,
        extras=extras,
    )
    if search.monitor is None:
        return state
    halt = search.monitor(state, stepping) & (stepping & ~state.done)[:, None]
    beams = beams.end(halt, search.monitor.status)
    return state.replace(beams=beams, done=state.done | strategy.done(beams, memory))


def _log_probs(search: Search, state: State, logits: Array, context: Context) -> Scores:
    states = iter(state.tracked)

    def apply(processors: tuple[Processor, ...], scores: Scores) -> Scores:
        for processor in processors:
            if not isinstance(processor, Ban):  # A ban does the same whatever the shift.
                scores = Scores(scores.whole())
            changed = processor(scores.values, context.replace(state=next(states)))
            if jnp.shape(changed) != logits.shape:
                raise ValueError(
                    f"A processor returned shape {jnp.shape(changed)}. It must return scores "
                    f"[batch, beams, vocabulary], here {logits.shape}."
                )
            scores = scores.replace(values=changed.astype(jnp.float32))
        return scores

    scores = apply(search.on_logits, Scores(logits))
    return apply(search.on_log_probs, scores.normalized() if search.normalize else scores)


def _coverage(
    search: Search, state: State, extras: dict[str, Array]
) -> tuple[Array | None, Array | None]:
    if state.attention is None or search.coverage_penalty is None:
        return None, None
    attention = state.attention + extras["attention"].astype(jnp.float32)
    covered = jnp.log(jnp.where(attention > 0, jnp.minimum(attention, 1), 1)).sum(-1)
    return attention, search.coverage_penalty * covered


def _stop_at_nan(beams: Nodes, before: Nodes, independent: bool) -> Nodes:
    """Undoes a step that met NaN. Where beams compete, none of the example's can be trusted."""
    broken = beams.has(Status.NAN)
    if not independent:
        broken = jnp.broadcast_to(broken.any(1, keepdims=True), broken.shape)
    stopped = before.replace(
        score=jnp.full_like(before.score, -jnp.inf),
        status=jnp.full_like(before.status, int(Status.NAN)),
    )
    return where(broken, stopped, beams)
