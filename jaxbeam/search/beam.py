"""Beam search with a pool of finished hypotheses, alone or in groups."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core.arrays import NO_TOKEN, arange, concatenate, count, scatter, where, while_loop
from jaxbeam.core.brevity import BrevityPenaltyFn, PowerPenalty
from jaxbeam.core.pytree import per_example, static
from jaxbeam.core.result import Status
from jaxbeam.core.topk import Scores
from jaxbeam.processors.menu import Ending
from jaxbeam.search.rule import Pool, Rule
from jaxbeam.search.selectors import Selector
from jaxbeam.search.strategy import Beams, Frontier, Strategy


class Beam(Strategy):
    """The K best candidates without EOS go on; the rule says which finish and when to stop."""

    takes_nested_choices = True

    rule: Rule
    selector: Selector
    brevity: BrevityPenaltyFn
    num_beams: int = static()
    num_decodes: int = static()

    @property
    def acts_on_logits(self) -> bool:  # type: ignore[override]
        return self.rule.acts_on_logits

    @property
    def keeps_live_apart(self) -> bool:  # type: ignore[override]
        return self.rule.keeps_live_apart

    @property
    def regroupable(self) -> bool:  # type: ignore[override]
        return self.rule.regroupable and isinstance(self.brevity, PowerPenalty)

    @property
    def tracker(self) -> Selector:
        return self.selector

    def init(self, batch: int) -> tuple[Beams, Pool]:
        size = self.rule.pool_size(self.num_beams, self.num_decodes)
        no = jnp.zeros(batch, jnp.bool_)
        empty = Beams.roots(jnp.zeros((batch, size), jnp.bool_))
        return super().init(batch)[0], Pool(empty, jnp.zeros(batch, jnp.int32), no, no)

    def step(
        self, frontier: Frontier, state: Pool, ranking: Scores | None = None
    ) -> tuple[Beams, Pool]:
        frontier = self.selector.revise(frontier)
        context, num_beams = frontier.context, self.num_beams
        # Enough that K go on even if every ending ranks first. The batch has room for the example
        # with the most endings, but each takes only as many as it would alone.
        # Any number of tokens may complete a stop string. Like transformers, it then takes 2K.
        fewest = max(self.selector.fewest, self.rule.reach, 1 if frontier.guided is None else 2)
        room = num_beams * max(fewest, 1 + context.endings.shape[-1])
        wanted = num_beams * jnp.maximum(fewest, 1 + frontier.num_endings)
        ranking = frontier.log_probs if ranking is None else ranking
        beams = candidates = self.selector.candidates(frontier, ranking, room, wanted)
        if frontier.guided is not None:
            beams = candidates = candidates.only(arange(room, 2) < wanted[:, None])
        if frontier.ending in (Ending.APART, Ending.NESTED):  # Any number may have ended.
            ranking = frontier.narrowed(ranking, "goes_on")
            beams = frontier.resumed(self.selector.candidates(frontier, ranking, room, wanted))

        length = self.rule.length(context.step + 1, context)
        beams = beams.only(~beams.ended)
        if room > num_beams:
            beams = beams.best(num_beams, jnp.zeros_like(beams.total))
        beams = frontier.ranked(beams, self.brevity, length)
        finishers = self.rule.finishers(
            frontier, jax.tree.map(lambda x: x[:, : num_beams * self.rule.reach], candidates)
        )
        finishers = frontier.ranked(finishers, self.brevity, length)
        finishers = self.rule.with_fallback(frontier, finishers, beams, state)

        pool = state.replace(
            hypotheses=_merged(state.hypotheses, finishers, is_rare=frontier.menu is not None),
            finished=state.finished + count(finishers.ended),
            best_finished=state.best_finished | candidates.ended[:, 0],
        )
        stop = self.rule.should_stop(frontier, beams, pool, self.brevity)
        return beams, pool.replace(stopped=stop | frontier.at_limit[:, 0])

    def done(self, beams: Beams, state: Pool) -> Array:
        return state.stopped | super().done(beams, state)

    def finish(self, beams: Beams, state: Pool) -> Beams:
        return concatenate(state.hypotheses, beams.only(beams.ended)).best(self.num_decodes)


class Groups(Strategy):
    """Several beam searches side by side, each with its own pool (Vijayakumar et al., 2018).

    In each step the groups choose in turn, and a token loses `penalty` for each beam of an
    earlier group that has just taken it. The penalty steers the choice, and is not in the scores.
    """

    takes_nested_choices = True

    beam: Beam
    penalty: Array = per_example()
    groups: int = static()
    num_decodes: int = static()
    sort: bool = static()  # Otherwise results come in the order of their groups.

    @property
    def num_beams(self) -> int:
        return self.groups * self.beam.num_beams

    @property
    def acts_on_logits(self) -> bool:  # type: ignore[override]
        return self.beam.acts_on_logits

    @property
    def regroupable(self) -> bool:  # type: ignore[override]
        return self.beam.regroupable

    def init(self, batch: int) -> tuple[Beams, Pool]:
        beams, pools = self.beam.init(batch * self.groups)
        return self._merge(beams), jax.tree.map(self._by_example, pools)

    def step(self, frontier: Frontier, state: Pool) -> tuple[Beams, Pool]:
        size, penalty = self.beam.num_beams, self.penalty[:, None, None]

        def choose(taken: Array, group: Array) -> tuple[Array, tuple[Beams, Pool]]:
            part = _part(frontier, group, size)
            pool = jax.tree.map(lambda x: x[:, group], state)
            ranking = Scores(scatter(part.log_probs.whole(), taken[:, None], -penalty, "add"))
            beams, new_pool = self.beam.step(part, pool, ranking)
            tokens = jnp.where(beams.live, beams.token, NO_TOKEN)
            taken = lax.dynamic_update_slice_in_dim(taken, tokens, group * size, axis=1)
            # A group that has stopped keeps its pool, and has no beams to steer the others.
            beams = beams.only(~new_pool.stopped[:, None] | beams.has(Status.NAN))
            beams = beams.replace(parent=beams.parent + group * size)
            return taken, (beams, where(pool.stopped, pool, new_pool))

        nothing = jnp.full_like(frontier.beams.token, NO_TOKEN)
        _, by_group = lax.scan(choose, nothing, arange(self.groups))
        beams, pools = jax.tree.map(lambda x: x.swapaxes(0, 1), by_group)
        return jax.tree.map(lambda x: x.reshape(len(x), -1), beams), pools

    def finish(self, beams: Beams, state: Pool) -> Beams:
        first_slots = arange(self.groups)[None, :, None] * self.beam.num_beams
        pools = state.replace(
            hypotheses=state.hypotheses.replace(parent=state.hypotheses.parent + first_slots)
        )
        results = self.beam.finish(
            jax.tree.map(lambda x: x.reshape(-1, self.beam.num_beams), beams),
            jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pools),
        )
        results = self._merge(results)
        if not self.sort:
            return results
        # Each group's best is in before any group's second.
        rank = jnp.broadcast_to(arange(results.score.shape[1], 2), results.score.shape)
        rank = jnp.where(results.has(Status.EMPTY), self.num_beams, rank % self.beam.num_decodes)
        order = jnp.lexsort((-results.score, rank), axis=1)[:, : self.num_decodes]
        return results.take(order).best(self.num_decodes)

    def _by_example(self, x: Array) -> Array:
        return x.reshape(-1, self.groups, *x.shape[1:])

    def _merge(self, beams: Beams) -> Beams:
        return jax.tree.map(lambda x: x.reshape(len(x) // self.groups, -1), beams)


def _merged(kept: Beams, finishers: Beams, is_rare: bool) -> Beams:
    """Returns the best of both. If a finisher `is_rare`, as in a catalogue, first looks for one."""

    def merge(carry: tuple[Array, Beams]) -> tuple[Array, Beams]:
        return jnp.zeros_like(carry[0]), concatenate(carry[1], finishers).best(kept.token.shape[1])

    carry = (~finishers.has(Status.EMPTY).all(), kept)
    # A loop that runs at most once: unlike `lax.cond`, it needs no care under `shard_map`.
    return (while_loop(lambda c: c[0], merge, carry, like=finishers) if is_rare else merge(carry))[
        1
    ]


def _part(frontier: Frontier, group: Array, size: int) -> Frontier:
    def cut(x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, group * size, size, axis=1)

    context, key, scores = frontier.context, frontier.key, frontier.log_probs
    slots = jnp.broadcast_to(group * size + arange(size, 2), (len(context.step), size))
    return frontier.replace(
        beams=jax.tree.map(cut, frontier.beams),
        log_probs=jax.tree.map(cut, Scores(scores.values, scores.shift)),
        menu=frontier.menu and frontier.menu.of(slots),
        guided=frontier.guided and frontier.guided.replace(states=cut(frontier.guided.states)),
        coverage=jax.tree.map(cut, frontier.coverage),
        key=None if key is None else jax.vmap(jax.random.fold_in, (0, None))(key, group),
        context=context.replace(history=cut(context.history), endings=cut(context.endings)),
    )
