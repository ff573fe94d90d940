"""Scores of which only a menu's tokens are finite, and which are ranked without the others."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core.arrays import (
    NO_TOKEN,
    always_jit,
    arange,
    gather,
    highest,
    take,
    while_loop,
)
from jaxbeam.core.topk import Scores, add_offsets, count_below, log_sum_exp
from jaxbeam.processors.menu import Menu

# A beam's entries are read in runs. Short ones waste least if beams have few, as deep in a trie.
_SHORT_RUN, _LONG_RUN = 4, 32
_RUNS_PER_BEAM, _FEWEST_RUNS = 2, 32  # in one pass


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
        short, long = (
            functools.partial(self._top_k, offsets, sizes, k, at_once, run)
            for run in (_SHORT_RUN, _LONG_RUN)
        )
        are_few = (-(-sizes // _SHORT_RUN)).sum(1).max() <= at_once
        return lax.cond(are_few, short, long)

    def _top_k(
        self, offsets: Array, sizes: Array, k: int, at_once: int, run: int
    ) -> tuple[Array, Array, Array]:
        """Lays all beams' entries end to end in runs, and ranks `at_once` runs in each pass.

        So the work follows the number of entries, however unevenly the beams share them.
        """
        runs = -(-sizes // run)
        stops = runs.cumsum(1, dtype=jnp.int32)

        def read(which: Array, within: Array) -> tuple[Array, Array]:
            """Returns the beams of the runs `which` [B, M], and their tokens at `within`."""
            beams = jnp.minimum(count_below(stops, which + 1), sizes.shape[1] - 1)
            places = (which - take(stops - runs, beams))[..., None] * run + within
            menu = self.menu.of(beams)
            return beams, menu.allowed(menu.read(places))

        def rank_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            first, best, where = carry
            which = jnp.broadcast_to(first + arange(at_once, 2), (len(sizes), at_once))
            beams, tokens = read(which, arange(run, 3))
            sums = add_offsets(self.unmasked.read(beams, tokens), take(offsets, beams))
            sums = jnp.where(tokens < 0, -jnp.inf, sums).reshape(len(sizes), -1)
            # The best so far come first, so that ties go to the lower beam and token.
            best, index = highest(jnp.concatenate([best, sums], axis=1), k)
            where = jnp.where(index < k, take(where, index), first * run + index - k)
            return first + at_once, best, where

        nothing = jnp.full((len(sizes), k), -jnp.inf, jnp.float32)
        carry, most = (jnp.int32(0), nothing, jnp.zeros_like(nothing, jnp.int32)), stops.max()
        like = (offsets, self.unmasked, self.menu)
        _, best, where = while_loop(lambda carry: carry[0] < most, rank_next, carry, like=like)
        beams, tokens = read(where // run, (where % run)[..., None])
        return best, beams, jnp.where(best > -jnp.inf, tokens[..., 0], NO_TOKEN)
