"""Selectors say which candidates a beam search considers, and in what order."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core import checks, topk
from jaxbeam.core.arrays import NO_TOKEN, arange, concatenate, count, take
from jaxbeam.core.pytree import per_example
from jaxbeam.core.result import Status
from jaxbeam.processors import phrases
from jaxbeam.processors.base import Context, Tracker
from jaxbeam.search.strategy import Beams, Frontier

NEG_INF = -1.0e7
"""axlearn's finite stand-in for an impossible score."""


class Selector(Tracker):
    """Takes the candidates with the highest totals."""

    fewest: ClassVar[int] = 1
    """It takes this many candidates for each beam, even if none of them can end."""

    def revise(self, frontier: Frontier) -> Frontier:
        """May change the beams' totals before anything is chosen."""
        return frontier

    def candidates(self, frontier: Frontier, ranking: topk.Scores, n: int, wanted: Array) -> Beams:
        """Returns n candidates, best first. `ranking` [B, K, V] stands in for the log-probs.

        An example's outcome must be the same as if n were its own `wanted` [B].
        """
        totals, parents, tokens = ranking.top_k(frontier.beams.live_totals, n)
        return frontier.extend(parents, tokens, totals > -jnp.inf)


class Sampled(Selector):
    """Draws candidates without replacement, in proportion to exp(total)."""

    fewest = 2

    def candidates(self, frontier: Frontier, ranking: topk.Scores, n: int, wanted: Array) -> Beams:
        assert frontier.key is not None
        totals = frontier.beams.live_totals
        noisy, parents, tokens = topk.draw_k(frontier.key, ranking, totals, n, wanted=wanted)
        exists = (noisy > -jnp.inf) & _first(n, wanted)
        drawn = frontier.replace(log_probs=ranking).extend(parents, tokens, exists)
        return frontier.extend(parents, tokens, exists).best(n, drawn.total)


class Merging(Selector):
    """Adds up the probabilities of beams that an axlearn `PrefixMerger` calls equivalent."""

    init_state: Callable[..., Any]  # These three are the merger's methods.
    update_state: Callable[..., Any]
    compute: Callable[[Any], Array]
    inputs: Array  # [B, L]

    def init(self, context: Context) -> Any:
        shape = (*context.history.shape[:2], self.inputs.shape[1])
        state = self.init_state(tokens=jnp.broadcast_to(self.inputs[:, None], shape))
        return self.update(context.suffix(1)[..., 0], context.replace(state=state))

    def update(self, tokens: Array, context: Context) -> Any:
        return self.update_state(tokens=tokens, state=context.state)

    def revise(self, frontier: Frontier) -> Frontier:
        beams = frontier.beams
        receives = self.compute(frontier.context.state) != 0  # [B, to, from]
        # As in axlearn, a beam that was merged away stays on, at NEG_INF.
        merged = jax.nn.logsumexp(jnp.where(receives, beams.total[:, None], NEG_INF), axis=-1)
        return frontier.replace(beams=beams.replace(total=merged).only(beams.live))


class _Allocating(Selector):
    """Dynamic beam allocation (Post and Vilar, 2018).

    Candidates are put in banks by how many required tokens they have, and the beam takes the best
    of each bank in turn, fullest bank first.
    """

    fewest = 2

    def offers(self, frontier: Frontier) -> Array:
        """Returns tokens [B, K, M] that may take each beam to a fuller bank, or -1."""
        raise NotImplementedError

    def banked(self, frontier: Frontier, beams: Beams) -> tuple[Beams, Array]:
        """Returns those of the candidates `beams` that are allowed, and their banks."""
        raise NotImplementedError

    def candidates(self, frontier: Frontier, ranking: topk.Scores, n: int, wanted: Array) -> Beams:
        offers = jnp.concatenate([self.offers(frontier), ranking.top_k_per_row(1)[1]], axis=-1)
        best = super().candidates(frontier, ranking, n, wanted).only(_first(n, wanted))
        beams = concatenate(best, frontier.extend_each(offers))
        return _in_turns(*self.banked(frontier, beams), n).only(_first(n, wanted))


class RequiredText(_Allocating):
    """Looks for the phrases of a `Guide`'s quest. The guide lets nothing end without them."""

    def offers(self, frontier: Frontier) -> Array:
        assert frontier.guided is not None
        return frontier.guided.offers()

    def banked(self, frontier: Frontier, beams: Beams) -> tuple[Beams, Array]:
        assert frontier.guided is not None
        return beams, frontier.guided.progress(beams.parent, beams.token)


class RequiredPhrases(_Allocating):
    """Looks for phrases of tokens. Only a hypothesis with every phrase may end.

    The state is the phrases' match [B, K, C, L], and which phrases have been met [B, K, C].
    """

    constrains = True

    table: Array = per_example(2)  # [C, L], padded with -1

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_rows("required_phrases", self.table, ndim=2)
        bounds.check_phrases("required_phrases", self.table)

    def init(self, context: Context) -> tuple[Array, Array]:
        table = self.table[:, None]
        match = jnp.zeros((*context.history.shape[:2], *table.shape[2:]), jnp.bool_)
        return match, jnp.broadcast_to(table[..., 0] == NO_TOKEN, match.shape[:3])

    def update(self, tokens: Array, context: Context) -> tuple[Array, Array]:
        table, (match, met) = self.table[:, None], context.state
        match = phrases.advance(table, match, tokens)
        return match, met | (match & phrases.is_last(table)).any(-1)

    def offers(self, frontier: Frontier) -> Array:
        table, (match, met) = self.table[:, None], frontier.context.state
        progress = phrases.matched_lengths(match).max(-1, keepdims=True)
        next_tokens = jnp.take_along_axis(table, progress, axis=-1, mode="clip")[..., 0]
        return jnp.where(met, NO_TOKEN, next_tokens)

    def banked(self, frontier: Frontier, beams: Beams) -> tuple[Beams, Array]:
        context, table = frontier.context, self.table[:, None]
        match, met = self.update(
            beams.token, context.replace(state=take(context.state, beams.parent))
        )
        partial = jnp.where(met, 0, phrases.matched_lengths(match).max(-1)).max(-1)
        bank = count(met[..., None] & (table != NO_TOKEN), (2, 3)) + partial
        ends = beams.ended | frontier.at_limit
        return beams.only(met.all(-1) | ~ends | beams.has(Status.NAN)), bank


def _first(n: int, wanted: Array) -> Array:
    """Returns [B, n], true for each example's first `wanted` [B]."""
    return arange(n, 2) < wanted[:, None]


def _in_turns(beams: Beams, bank: Array, n: int) -> Beams:
    """Drops repeated candidates, and takes n: each bank's best, then each one's second, ..."""
    order = jnp.lexsort((beams.token, beams.parent, -beams.total, -bank), axis=1)
    beams, bank = take((beams, bank), order.astype(jnp.int32))

    def as_before(x: Array) -> Array:
        return (x == jnp.roll(x, 1, axis=1)) & (arange(x.shape[1], 2) > 0)

    beams = beams.only(~(as_before(beams.parent) & as_before(beams.token)))
    real = (~beams.has(Status.EMPTY)).astype(jnp.int32)
    earlier = real.cumsum(1, dtype=jnp.int32) - real
    turn = earlier - jax.lax.cummax(jnp.where(as_before(bank), 0, earlier), axis=1)
    return beams.best(n, jnp.where(beams.has(Status.NAN), jnp.inf, -turn.astype(jnp.float32)))
