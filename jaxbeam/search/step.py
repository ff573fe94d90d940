"""One step of any search: from the model's output to the next state."""

import functools
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import NO_TOKEN, Tree, always_jit, arange, take, where
from jaxbeam.core.platforms import by_platform, computed_now
from jaxbeam.core.pytree import PyTree
from jaxbeam.core.result import SearchTree, Status
from jaxbeam.core.topk import Scores
from jaxbeam.processors.bans import Ban
from jaxbeam.processors.base import Context, Processor
from jaxbeam.processors.guide import Guide, Guided
from jaxbeam.processors.menu import Ending, Lister, Menu
from jaxbeam.search.listed import Listed, normalized_live
from jaxbeam.search.state import Search, State
from jaxbeam.search.strategy import Beams, Frontier


class _Move(PyTree):
    """Where a step changes the arrays that grow with the output.

    Attributes:
        step: [B]. The index of the tree's new row, or -1 for an example that takes no step.
        parents: [B, K]. The beam whose past each one takes over.
        positions: [B, K]. Where in the history its token goes, or -1 if it got none.
        row: [B, K]. The beams as the tree records them.
    """

    step: Array
    parents: Array
    positions: Array
    row: SearchTree

    @classmethod
    def of(cls, state: State, beams: Beams, stepping: Array) -> Self:
        grew = beams.length == state.step[:, None] + 1
        return cls(
            jnp.where(stepping, state.step, -1),
            # A slot without a live hypothesis follows the first beam, and so keeps no keys alive.
            jnp.where(beams.live & stepping[:, None], beams.parent, 0),
            jnp.where(grew, state.lengths[:, None], -1),
            SearchTree(jnp.where(grew, beams.token, NO_TOKEN), beams.parent, beams.log_prob),
        )


def advance(search: Search, state: State, logits: Array, extras: dict[str, Array]) -> State:
    """Chooses the next tokens from `logits` [B, K, V]. `extras` are [B, K, ...]."""
    strategy, context = search.strategy, state.context(search)
    stepping = ~state.done & (state.step >= 0)  # The others are done, or still read their prompt.

    attention, coverage = _coverage(search, state, extras)
    log_probs, menu, tracked = _log_probs(search, state, logits, context)
    frontier = Frontier(
        beams=state.beams,
        log_probs=log_probs,
        context=context.replace(state=state.tracked[-1]),
        key=_step_keys(search, state),
        coverage=coverage,
        num_endings=_num_endings(search),
        menu=menu,
        guided=_guided(search, tracked),
    )
    beams, strategy_state = strategy.step(frontier, state.strategy_state)
    beams = _undo_failed_step(beams, state.beams, strategy.independent)

    move = _Move.of(state, beams, stepping)
    beams, strategy_state = _if(
        stepping, (beams, strategy_state), (state.beams, state.strategy_state)
    )
    done, moved = state.done | strategy.done(beams, strategy_state), (~state.done).astype(jnp.int32)
    move, done, step = computed_now((move, done, state.step + moved))

    new = state.replace(
        beams=beams, strategy_state=strategy_state, tracked=tracked, attention=attention
    )
    new = _record(_follow_parents(search, new, context, move), move, extras)
    for name in ("tracked", "attention", "history"):
        new = new.replace(**{name: _if(move.step >= 0, getattr(new, name), getattr(state, name))})
    new = new.replace(done=done, step=step, lengths=state.lengths + moved)
    if search.monitor is None:
        return new
    return halt(
        search, new, search.monitor(new, stepping) & stepping[:, None], search.monitor.status
    )


def halt(search: Search, state: State, beams: Array, status: Status) -> State:
    """Ends those of the `beams` [B, K or 1] that would have gone on."""
    ended = state.beams.end(beams & ~state.done[:, None], status)
    done = state.done | search.strategy.done(ended, state.strategy_state)
    return state.replace(beams=ended, done=done)


def _if(stepping: Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: where(stepping, a, b) if jnp.ndim(a) else a, new, old)


def _follow_parents(search: Search, state: State, context: Context, move: _Move) -> State:
    """Gives each of the new `state.beams` all that its parent had, and then its own token."""
    if not search.strategy.independent:

        def follow(x: Array) -> Array:
            return take(x, move.parents) if x.ndim > 1 else x

        state = state.replace(
            history=follow(state.history),
            tracked=jax.tree.map(follow, state.tracked),
            attention=jax.tree.map(follow, state.attention),
            cache=state.cache.reorder(move.parents),
        )
        context = context.replace(history=state.history, endings=follow(context.endings))
    tracked = tuple(
        tracker.update(state.beams.token, context.replace(state=own))
        for tracker, own in zip(search.trackers, state.tracked, strict=True)
    )
    is_next = arange(state.history.shape[-1], 3) == move.positions[..., None]
    history = jnp.where(is_next, move.row.tokens[..., None], state.history)
    return state.replace(tracked=tracked, history=history)


def _record(state: State, move: _Move, extras: dict[str, Array]) -> State:
    """Appends the new `state.beams` to the tree, and the model's `extras` to theirs."""

    @jax.vmap
    def put(rows: Array, row: Array, step: Array) -> Array:
        return rows.at[step].set(row, mode="drop", wrap_negative_indices=False)

    def by_writing(tree: Tree, row: Tree, step: Array) -> Tree:
        return jax.tree.map(lambda rows, row: put(rows, row, step), tree, row)

    def by_selecting(tree: SearchTree, row: SearchTree, step: Array) -> SearchTree:
        is_new = arange(tree.tokens.shape[1], 2) == step[:, None]
        return where(is_new, jax.tree.map(lambda x: x[:, None], row), tree)

    return state.replace(
        tree=by_platform(state.tree, move.row, move.step, gpu=by_selecting, other=by_writing),
        extras=by_writing(state.extras, {name: extras[name] for name in state.extras}, move.step),
    )


def _log_probs(
    search: Search, state: State, logits: Array, context: Context
) -> tuple[Scores, Menu | None, tuple[Any, ...]]:
    """Returns the processed scores, any menu that ends hypotheses, and the trackers' states."""
    tracked, places, menus = list(state.tracked), itertools.count(), []

    def apply(processors: tuple[Processor, ...], scores: Scores) -> Scores:
        for processor in processors:
            own = context.replace(state=tracked[place := next(places)])
            if isinstance(processor, Guide) and processor.quest is not None:
                totals = state.beams.live_totals if search.strategy.ranks_beams else None
                tracked[place] = processor.heed(scores, own, totals)
                own = own.replace(state=tracked[place])
            # Menus and bans only write -inf, so they can act before the scores are spelled out.
            if isinstance(processor, Lister):
                menus.append(processor.menu(own))
                scores = Listed.of(scores, menus[-1])
            elif isinstance(processor, Ban | Guide):
                scores = scores.banning(functools.partial(processor, context=own))
            else:
                scores = Scores(checked_scores(processor(scores.whole(), own), logits.shape))
        return scores

    scores = apply(search.on_logits, Scores(logits))
    if search.normalize:
        will_be_listed = any(isinstance(x, Lister) for x in search.on_log_probs) and not menus
        scores = (
            normalized_live(scores, state.beams.live) if will_be_listed else scores.normalized()
        )
    scores = apply(search.on_log_probs, scores)
    return (
        scores,
        next((menu for menu in menus if menu.ending is not Ending.EOS), None),
        (*tracked,),
    )


def _guided(search: Search, tracked: tuple[Any, ...]) -> Guided | None:
    pairs = zip(search.trackers, tracked, strict=True)
    return next((Guided(x, own.state) for x, own in pairs if isinstance(x, Guide)), None)


def checked_scores(scores: Array, shape: tuple[int, ...]) -> Array:
    """Returns a processor's `scores` in float32, if they have the shape that it was given."""
    if jnp.shape(scores) != shape:
        raise ValueError(
            f"A processor returned shape {jnp.shape(scores)}. It must return scores "
            f"[batch, beams, vocabulary], here {shape}."
        )
    return jnp.asarray(scores).astype(jnp.float32)


def _step_keys(search: Search, state: State) -> Array | None:
    if state.key is None:
        return None
    keys = jax.random.wrap_key_data(state.key, impl=search.key_impl)
    return jax.vmap(jax.random.fold_in)(keys, state.step)


def _num_endings(search: Search) -> Array:
    last_tokens = jnp.concatenate([search.eos_ids, search.stop_sequences[..., -1]], axis=1)
    return (last_tokens != NO_TOKEN).astype(jnp.int32).sum(1, dtype=jnp.int32)


def _coverage(
    search: Search, state: State, extras: dict[str, Array]
) -> tuple[Array | None, Array | None]:
    if state.attention is None or search.coverage_penalty is None:
        return None, None
    attention = state.attention + extras["attention"].astype(jnp.float32)
    covered = jnp.log(jnp.where(attention > 0, jnp.minimum(attention, 1), 1)).sum(-1)
    return attention, search.coverage_penalty[:, None] * covered


@functools.partial(always_jit, static_argnames="independent")
def _undo_failed_step(beams: Beams, before: Beams, independent: bool) -> Beams:
    """Returns the beams from `before` the step, ended, where it met NaN or left no beam at all.

    Where beams compete, one NaN means that none of the example's can be trusted.
    """

    broken = beams.has(Status.NAN)
    if not independent:
        broken = jnp.broadcast_to(broken.any(1, keepdims=True), broken.shape)
    stuck = beams.has(Status.EMPTY).all(1, keepdims=True) & before.live
    status = jnp.where(broken, int(Status.NAN), int(Status.DEAD_END)).astype(jnp.int32)
    ended = before.replace(score=jnp.full_like(before.score, -jnp.inf), status=status)
    return where(broken | stuck, ended, beams)
