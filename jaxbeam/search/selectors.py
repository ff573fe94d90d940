"""Selectors say which candidates a beam search considers, and in what order."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import NO_TOKEN, arange, concatenate, count, take
from jaxbeam.core.result import Status
from jaxbeam.processors import phrases
from jaxbeam.processors.base import Context, Tracker
from jaxbeam.search.strategy import Frontier, Nodes

NEG_INF = -1.0e7
"""axlearn's finite stand-in for an impossible score."""


class Selector(Tracker):
    """Takes the candidates with the highest totals."""

    def revise(self, frontier: Frontier) -> Frontier:
        """May change the beams' totals before anything is chosen."""
        return frontier

    def candidates(self, frontier: Frontier, ranking: topk.Scores, n: int) -> Nodes:
        """Returns n candidates, best first. `ranking` [B, K, V] stands in for the log-probs."""
        totals, parents, tokens = topk.top_k(ranking, frontier.beams.live_totals, n)
        return frontier.extend(parents, tokens, totals > -jnp.inf)


class Sampled(Selector):
    """Draws candidates without replacement, in proportion to exp(total)."""

    def candidates(self, frontier: Frontier, ranking: topk.Scores, n: int) -> Nodes:
        assert frontier.key is not None
        totals = frontier.beams.live_totals
        noisy, parents, tokens = topk.draw_k(frontier.key, ranking, totals, n)
        drawn = frontier.replace(log_probs=ranking).extend(parents, tokens, noisy > -jnp.inf)
        return frontier.extend(parents, tokens, noisy > -jnp.inf).best(n, drawn.total)


class Merging(Selector):
    """Adds up the probabilities of beams that an axlearn `PrefixMerger` calls equivalent."""

    merger: Any  # a `Constant` that holds the PrefixMerger
    inputs: Array  # [B, L]

    def init(self, context: Context) -> Any:
        shape = (*context.history.shape[:2], self.inputs.shape[1])
        state = self.merger.value.init_state(tokens=jnp.broadcast_to(self.inputs[:, None], shape))
        return self.update(context.suffix(1)[..., 0], context.replace(state=state))

    def update(self, tokens: Array, context: Context) -> Any:
        return self.merger.value.update(tokens=tokens, state=context.state)

    def revise(self, frontier: Frontier) -> Frontier:
        beams = frontier.beams
        receives = self.merger.value.compute(frontier.context.state) != 0  # [B, to, from]
        # As in axlearn, a beam that was merged away stays on, at NEG_INF.
        merged = jax.nn.logsumexp(jnp.where(receives, beams.total[:, None], NEG_INF), axis=-1)
        return frontier.replace(beams=beams.replace(total=merged).only(beams.live))


class RequiredPhrases(Selector):
    """Dynamic beam allocation (Post and Vilar, 2018).

    Candidates are put in banks by how many required tokens they have, and the beam takes the best
    of each bank in turn, fullest bank first. Only a hypothesis with every phrase may end.
    The state is the phrases' match [B, K, C, L], and which phrases have been met [B, K, C].
    """

    table: Array  # [B, C, L], padded with -1

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_rows("required_phrases", self.table, ndim=2)
        bounds.check_ids("required_phrases", self.table)
        bounds.check_fits("required_phrases", self.table.shape[-1])

    def init(self, context: Context) -> tuple[Array, Array]:
        table = self._table(context)
        match = jnp.zeros((*context.history.shape[:2], *table.shape[2:]), jnp.bool_)
        return match, jnp.broadcast_to(table[..., 0] == NO_TOKEN, match.shape[:3])

    def update(self, tokens: Array, context: Context) -> tuple[Array, Array]:
        table, (match, met) = self._table(context), context.state
        match = phrases.advance(table, match, tokens)
        return match, met | (match & phrases.is_last(table)).any(-1)

    def candidates(self, frontier: Frontier, ranking: topk.Scores, n: int) -> Nodes:
        context, table = frontier.context, self._table(frontier.context)
        match, met = context.state
        progress = phrases.matched_lengths(match).max(-1, keepdims=True)
        next_tokens = jnp.take_along_axis(table, progress, axis=-1, mode="clip")[..., 0]
        own_best = topk.top_k_per_row(ranking, 1)[1]
        offers = jnp.concatenate([jnp.where(met, NO_TOKEN, next_tokens), own_best], axis=-1)
        nodes = concatenate(super().candidates(frontier, ranking, n), frontier.extend_each(offers))

        match, met = self.update(
            nodes.token, context.replace(state=take(context.state, nodes.parent))
        )
        partial = jnp.where(met, 0, phrases.matched_lengths(match).max(-1)).max(-1)
        bank = count(met[..., None] & (table != NO_TOKEN), (2, 3)) + partial
        ends = nodes.ended | frontier.at_limit
        return _deal(nodes.only(met.all(-1) | ~ends | nodes.has(Status.NAN)), bank, n)

    def _table(self, context: Context) -> Array:
        return context.per_example(self.table, ndim=2)[:, None]


def _deal(nodes: Nodes, bank: Array, n: int) -> Nodes:
    """Drops repeated candidates, and takes n: each bank's best, then each one's second, ..."""
    order = jnp.lexsort((nodes.token, nodes.parent, -nodes.total, -bank), axis=1)
    nodes, bank = take((nodes, bank), order.astype(jnp.int32))

    def as_before(x: Array) -> Array:
        return (x == jnp.roll(x, 1, axis=1)) & (arange(x.shape[1], 2) > 0)

    nodes = nodes.only(~(as_before(nodes.parent) & as_before(nodes.token)))
    real = (~nodes.has(Status.EMPTY)).astype(jnp.int32)
    earlier = real.cumsum(1, dtype=jnp.int32) - real
    turn = earlier - jax.lax.cummax(jnp.where(as_before(bank), 0, earlier), axis=1)
    return nodes.best(n, jnp.where(nodes.has(Status.NAN), jnp.inf, -turn.astype(jnp.float32)))
