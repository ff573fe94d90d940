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

from jaxbeam.core.arrays import always_jit, arange, take
from jaxbeam.core.pytree import PyTree, per_example
from jaxbeam.core.topk import count_below

NO_RANK = np.iinfo(np.int32).max
_WORD = 32


class AllBut(PyTree):
    """Every item but a few. Its size does not depend on the catalogue's."""

    ranks: Array = per_example(1)  # [M], distinct and ascending, padded with NO_RANK

    @property
    def rows(self) -> Array:
        return self.ranks

    @always_jit
    def without(self, ranks: Array) -> "AllBut":
        """Returns the subset less `ranks` [M] or [B, M], which are padded with `NO_RANK`."""
        return AllBut(_by_row(lambda *both: _distinct(jnp.concatenate(both)), self.ranks, ranks))

    def among(self, marked: "Marked") -> "Marked":
        """Returns the items that are in both."""
        return marked.without(self.ranks)

    def has_any(self, start: Array, stop: Array) -> Array:
        """Says whether any rank from `start` to before `stop`, both [B, M], is in the subset."""
        # Ranks are distinct, so a range is all gone just if its last one is where it would then be.
        last = count_below(self.ranks, start) + (stop - start - 1)
        is_gone = (last < self.ranks.shape[1]) & (take(self.ranks, last) == stop - 1)
        return (start < stop) & ~is_gone


class Marked(PyTree):
    """Any subset, as one bit for each item. The methods are those of `AllBut`."""

    words: Array = per_example(1)  # [items // 32 + 1]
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

    def has_any(self, start: Array, stop: Array) -> Array:
        def below(rank: Array) -> Array:
            words, before = take((self.words, self.before), rank // _WORD)
            return before + _bits_set(words & (_bit(rank) - np.uint32(1)))

        return below(start) < below(stop)


@always_jit
def marked(allowed: Array, ranks: Array) -> Marked:
    """Returns the items that are true in `allowed` [items] or [B, items]. `ranks` is [items]."""
    size = len(ranks)
    order = jnp.full((size // _WORD + 1) * _WORD, size, jnp.int32).at[ranks].set(arange(size))

    def pack(row: Array) -> Array:
        flags = row.at[order.reshape(-1, _WORD)].get(mode="fill", fill_value=False)
        return jnp.where(flags, _bit(arange(_WORD, 2)), 0).sum(1, dtype=jnp.uint32)

    return _counted(_by_row(pack, allowed))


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
    if len(batches := {len(x) for x in arrays if x.ndim == 2}) > 1:
        raise ValueError(
            "excluding and only need one row for each example, but were given "
            f"{' and '.join(map(str, sorted(batches)))} rows."
        )
    in_axes = [0 if x.ndim == 2 else None for x in arrays]
    return (jax.vmap(fn, in_axes) if batches else fn)(*arrays)
