"""Scores of which only a menu's tokens are finite, and which are ranked without the others."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core.arrays import (
    NO_TOKEN,
    always_jit,
    arange,
    gather,
    highest,
    scatter,
    take,
    where,
    while_loop,
)
from jaxbeam.core.topk import Scores, add_offsets, log_sum_exp
from jaxbeam.processors.menu import Menu

# A beam's entries are read in runs. Short ones waste least if beams have few, as deep in a trie.
_SHORT_RUN, _LONG_RUN = 2, 32
_RUNS_PER_BEAM, _FEWEST_RUNS = 2, 32  # in one pass
_LEAST_SUM = 1e-20


class _Ranking(NamedTuple):
    """The best candidates so far, [B, k], and how many entries of each beam [B, K] were `read`."""

    sums: Array
    beams: Array
    tokens: Array
    read: Array


class Listed(Scores):
    """The `unmasked` scores, with -inf for every token that the `menu` does not allow.

    `values` spells them all out, for whoever needs that. These methods do not read it, so the
    compiler usually drops it.
    """

    unmasked: Scores = dataclasses.field(kw_only=True)
    menu: Menu = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, scores: Scores, menu: Menu) -> Self:
        """Returns `scores`, narrowed to the `menu`."""
        return cls(menu.mask(scores), unmasked=scores, menu=menu)

    def banning(self, ban: Callable[[Array], Array]) -> Self:
        return self.of(self.unmasked.banning(ban), self.menu)

    @always_jit
    def normalized(self) -> Self:
        def add(total: Array, tokens: Array, values: Array) -> Array:
            return jnp.logaddexp(total, log_sum_exp(values, empty=-jnp.inf))

        logits = Scores(self.unmasked.values)
        total = self.menu.fold(add, jnp.full_like(self.menu.sizes, -jnp.inf, jnp.float32), logits)
        return self.of(logits.replace(shift=jnp.where(total == -jnp.inf, 0, total)), self.menu)

    def at(self, beams: Array, tokens: Array) -> Array:
        menu = self.menu.of(beams)
        is_allowed = menu.allowed(menu.find(tokens[..., None]))[..., 0] != NO_TOKEN
        return jnp.where(is_allowed, self.unmasked.at(beams, tokens), -jnp.inf)

    def by_row(self) -> Scores:
        return Scores(self.values).by_row()

    @functools.partial(always_jit, static_argnames="k")
    def top_k_per_row(self, k: int) -> tuple[Array, Array]:
        def add(best: tuple[Array, Array], tokens: Array, values: Array) -> tuple[Array, Array]:
            values = jnp.concatenate([best[0], jnp.where(jnp.isnan(values), jnp.inf, values)], -1)
            values, index = highest(values.reshape(-1, values.shape[-1]), k)
            tokens = gather(jnp.concatenate([best[1], tokens], -1), index.reshape(shape))
            return values.reshape(shape), tokens

        shape = (*self.menu.sizes.shape, k)
        nothing = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, NO_TOKEN, jnp.int32)
        return self.menu.fold(add, nothing, self.unmasked)

    @functools.partial(always_jit, static_argnames="k")
    def top_k(self, offsets: Array, k: int) -> tuple[Array, Array, Array]:
        sizes = jnp.where(offsets > -jnp.inf, self.menu.sizes, 0)
        at_once = max(_RUNS_PER_BEAM * sizes.shape[1], _FEWEST_RUNS)
        # No sum is above its beam's ceiling. Finding the lowest repays only over several passes.
        ceilings = lax.cond(
            _runs(sizes, _LONG_RUN).sum(1).max() > at_once,
            lambda scores: scores.shifted(scores.values.max(-1, keepdims=True)),
            lambda scores: jnp.full_like(scores.values[..., :1], jnp.inf),
            self.unmasked,
        )
        ceilings = add_offsets(ceilings, offsets)[..., 0]

        def runs_left(ranking: _Ranking, run: int) -> Array:
            has_hope = (ceilings > ranking.sums[:, -1:]) & (sizes > ranking.read)
            return jnp.where(has_hope, _runs(sizes - ranking.read, run), 0)

        def rank_by(run: int, most_left: int, start: _Ranking) -> _Ranking:
            return while_loop(
                lambda ranking: runs_left(ranking, _SHORT_RUN).sum(1).max() > most_left,
                lambda x: self._rank_more(x, offsets, runs_left(x, run), at_once, run),
                start,
                like=(offsets, self.unmasked, self.menu),
            )

        zero = jnp.zeros((len(offsets), k), jnp.int32)
        nothing = jnp.full_like(zero, -jnp.inf, jnp.float32)
        ranking = _Ranking(nothing, zero, zero + NO_TOKEN, jnp.zeros_like(sizes))
        ranking = rank_by(_SHORT_RUN, 0, rank_by(_LONG_RUN, 2 * at_once, ranking))
        return ranking.sums, ranking.beams, ranking.tokens

    def _rank_more(
        self, ranking: _Ranking, offsets: Array, runs: Array, at_once: int, run: int
    ) -> _Ranking:
        """Lays the beams' unread `runs` [B, K] end to end, and ranks the first `at_once` of them.

        So the work follows the number of entries, however unevenly the beams share them.
        """
        (batch, k), stops = ranking.sums.shape, runs.cumsum(1, dtype=jnp.int32)
        which, starts = jnp.broadcast_to(arange(at_once, 2), (batch, at_once)), stops - runs
        beams = scatter(jnp.zeros_like(which)[:, None], stops[:, None, :-1], 1, "add")
        beams = beams[:, 0].cumsum(1, dtype=jnp.int32)
        first = take(ranking.read - starts * run, beams) + which * run
        menu = self.menu.of(beams)
        first = jnp.where(which < stops[:, -1:], first, menu.sizes)
        # Fused into one kernel, these three stages run several times as slowly.
        first, by_beam, beams = lax.optimization_barrier((first, menu.by_beam, beams))
        menu = menu.replace(by_beam=by_beam)
        tokens = lax.optimization_barrier(
            menu.allowed(menu.read(first[..., None] + arange(run, 3)))
        )
        sums = add_offsets(self.unmasked.read(beams, tokens), take(offsets, beams))
        sums = jnp.where(tokens < 0, -jnp.inf, sums).reshape(batch, -1)

        # The best so far come first, so that ties go to the lower beam and token.
        sums, index = highest(jnp.concatenate([ranking.sums, sums], axis=1), k)
        new = take(beams, (index - k) // run), take(tokens.reshape(batch, -1), index - k)
        beams, tokens = where(index < k, take((ranking.beams, ranking.tokens), index), new)
        return _Ranking(sums, beams, tokens, ranking.read + (at_once - starts).clip(0, runs) * run)


@always_jit
def normalized_live(logits: Scores, live: Array) -> Scores:
    """`logits.normalized()`, but right only for the `live` beams [B, K], and in fewer passes.

    In a step that ranks just a menu's tokens, normalising is most of the work.
    """

    def of_first(values: Array) -> Array:
        return jnp.broadcast_to(log_sum_exp(values[:, :1], empty=0.0), live.shape)

    def of_all(values: Array) -> Array:
        # Subtracting the maximum takes a pass, and matters only near the ends of float32's range.
        total = jnp.exp(values).sum(-1)
        is_exact = ((total > _LEAST_SUM) & (total < jnp.inf)) | ~live
        shifted = functools.partial(log_sum_exp, empty=0.0)
        return lax.cond(is_exact.all(), lambda _: jnp.log(total), shifted, values)

    return logits.replace(shift=lax.cond(live[:, 1:].any(), of_all, of_first, logits.values))


def _runs(entries: Array, run: int) -> Array:
    return (entries + run - 1) // run
