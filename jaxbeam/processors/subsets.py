"""Each example's part of a catalogue.

Items are known here by their rank in the trie's order, in which those with one prefix are a range.
An array of one axis is shared by all examples, and one of two has a row for each.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.core.arrays import always_jit, arange, count, gather, take, while_loop
from jaxbeam.core.mesh import with_automatic_axes
from jaxbeam.core.pytree import PyTree, per_example

NO_RANK = np.iinfo(np.int32).max
RANKS_AT_ONCE = 16
_WORD = 32


class AllBut(PyTree):
    """Every item but a few. Its size does not depend on the catalogue's."""

    ranks: Array = per_example(1)  # distinct, then NO_RANK up to a multiple of RANKS_AT_ONCE

    @property
    def rows(self) -> Array:
        return self.ranks

    @always_jit
    def without(self, ranks: Array) -> "AllBut":
        """Returns the subset less `ranks` [M] or [B, M], which are padded with `NO_RANK`."""
        return AllBut(_by_row(lambda *both: _distinct(jnp.concatenate(both)), self.ranks, ranks))

    def among(self, marked: "Marked") -> "Marked":
        """Returns the items that are in both."""
        return marked.without(self.ranks) if self.ranks.size else marked

    @always_jit
    def has_any(self, start: Array, stop: Array) -> Array:
        """Says whether any rank from `start` to before `stop`, both [B, M], is in the subset."""

        # On a CPU, comparing with every rank is several times as fast as a binary search.
        def subtract(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first, left = carry
            for rank in lax.dynamic_slice_in_dim(self.ranks, first, RANKS_AT_ONCE, axis=1).T:
                left -= ((start <= rank[:, None]) & (rank[:, None] < stop)).astype(jnp.int32)
            return first + RANKS_AT_ONCE, left

        most, carry = count(self.ranks != NO_RANK).max(), (jnp.int32(0), stop - start)
        return while_loop(lambda c: c[0] < most, subtract, carry, like=(self, start, stop))[1] > 0


class Marked(PyTree):
    """Any subset, as one bit for each item. The methods are those of `AllBut`."""

    words: Array = per_example(1)  # of 32 bits
    before: Array = per_example(1)  # how many bits are set in the words before each

    @property
    def rows(self) -> Array:
        return self.words

    @always_jit
    def without(self, ranks: Array) -> "Marked":
        def clear(words: Array, ranks: Array) -> Array:
            ranks = _distinct(ranks)
            return words & ~jnp.zeros_like(words).at[ranks // _WORD].add(_bit(ranks), mode="drop")

        return _counted(_by_row(clear, self.words, ranks))

    @always_jit
    def among(self, marked: "Marked") -> "Marked":
        return _counted(_by_row(jnp.bitwise_and, self.words, marked.words))

    @always_jit
    def has_any(self, start: Array, stop: Array) -> Array:
        def below(rank: Array) -> Array:
            words, before = take((self.words, self.before), rank // _WORD)
            return before + _bits_set(words & (_bit(rank) - np.uint32(1)))

        return below(start) < below(stop)


@always_jit
def marked(allowed: Array, ranks: Array) -> Marked:
    """Returns the items that are true in `allowed` [items] or [B, items]. `ranks` is [items]."""

    def pack(allowed: Array, ranks: Array) -> Array:
        size, rows = _num_words(len(ranks)) * _WORD, allowed.shape[:-1]
        order = jnp.zeros(size, jnp.int32).at[ranks].set(arange(len(ranks)))
        flags = gather(allowed, jnp.broadcast_to(order, (*rows, size))).reshape(*rows, -1, _WORD)
        bits = flags.astype(jnp.uint32) * _bit(arange(_WORD, flags.ndim))
        return bits.sum(-1, dtype=jnp.uint32)

    batch_like = allowed if allowed.ndim == 2 else ()
    return _counted(with_automatic_axes(pack, allowed, ranks, batch_like=batch_like))


@always_jit
def ranks_at(indices: Array, ranks: Array) -> Array:
    """Returns the `ranks` [items] at `indices` [M] or [B, M], and `NO_RANK` outside them."""

    def look_up(row: Array) -> Array:
        return ranks.at[row].get(mode="fill", fill_value=NO_RANK, wrap_negative_indices=False)

    return _by_row(look_up, indices)


def everything(num_items: int) -> Marked:
    """Returns the subset that leaves nothing out."""
    return _counted(~jnp.zeros(_num_words(num_items), jnp.uint32))


def _num_words(num_items: int) -> int:
    return num_items // _WORD + 1  # The rank after the last needs a word too.


def _counted(words: Array) -> Marked:
    counts = _bits_set(words)
    return Marked(words, counts.cumsum(-1, dtype=jnp.int32) - counts)


def _bit(ranks: Array) -> Array:
    return np.uint32(1) << (ranks % _WORD).astype(jnp.uint32)


def _bits_set(words: Array) -> Array:
    return lax.population_count(words).astype(jnp.int32)


def _distinct(ranks: Array) -> Array:
    return jnp.unique(ranks, size=len(ranks), fill_value=NO_RANK)


def _by_row(fn: Callable[..., Array], *arrays: Any) -> Array:
    """Calls `fn` on each example's rows, or just once if all `arrays` are shared."""
    rows = [x for x in arrays if x.ndim == 2]
    if len(batches := set(map(len, rows))) > 1:
        raise ValueError(
            "excluding and only need one row for each example, but were given "
            f"{' and '.join(map(str, sorted(batches)))} rows."
        )
    in_axes = [0 if x.ndim == 2 else None for x in arrays]
    return with_automatic_axes(jax.vmap(fn, in_axes) if rows else fn, *arrays, batch_like=rows)
