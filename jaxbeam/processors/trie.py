"""Sets of token sequences as a trie, and the menu of a hypothesis that walks it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core.arrays import NO_TOKEN, always_jit, arange, count, while_loop
from jaxbeam.core.pytree import PyTree
from jaxbeam.processors.base import Context
from jaxbeam.processors.menu import Ending, Entries, Menu
from jaxbeam.processors.subsets import AllBut, Marked

_DEAD = 0  # The node of a hypothesis that has left the set. Roots come next.
_FEWEST_NODES = 1024


class Node(NamedTuple):
    """A node of the trie, and the rank after that of its last item."""

    number: Array
    stop: Array


class Trie(PyTree):
    """Nodes are numbered level by level, so a node's children are a run, sorted by token.

    Items are ranked as in a dictionary, so a node's are a range: first those that end at it, and
    then each child's.

    Attributes:
        first_child: [nodes + 1].
        token: [nodes]. The token that leads to the node.
        distance: [nodes]. The fewest tokens from the node to the end of an item.
        first_rank: [nodes]. That of its first item.
    """

    first_child: Array
    token: Array
    distance: Array
    first_rank: Array

    def children(self, node: Node) -> tuple[Array, Array]:
        """Returns the number of the first child, and that after the last."""
        return _at(self.first_child, node.number), _at(self.first_child, node.number + 1)

    def child(self, number: Array, end: Array, stop: Array) -> Node:
        """Returns a child of the node whose children `end`, and whose ranks `stop`, as given."""
        return Node(number, jnp.where(number + 1 < end, _at(self.first_rank, number + 1), stop))

    def ranks(self, node: Node) -> tuple[Array, Array]:
        """Returns the first rank of the node's items, and the first of those that go past it."""
        first, end = self.children(node)
        longer = jnp.where(first < end, _at(self.first_rank, first), node.stop)
        return _at(self.first_rank, node.number), longer

    def search(self, first: Array, end: Array, tokens: Array) -> tuple[Array, Array]:
        """Returns where `tokens` belong among children `first` to `end`, and which are there."""

        def halve(span: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = span
            middle = low + (high - low) // 2
            right = (low < high) & (_at(self.token, middle) < tokens)
            return jnp.where(right, middle + 1, low), jnp.where(right, high, middle)

        span = jnp.broadcast_to(first, tokens.shape), jnp.broadcast_to(end, tokens.shape)
        found, _ = while_loop(lambda s: (s[0] < s[1]).any(), halve, span, like=(tokens, first))
        return found, (found < end) & (_at(self.token, found) == tokens)

    @always_jit
    def follow(self, node: Node, tokens: Array) -> Node:
        """Returns the nodes that `tokens` lead to."""
        first, end = self.children(node)
        found, is_child = self.search(first, end, tokens)
        stop = self.child(found, end, node.stop).stop
        return Node(jnp.where(is_child, found, _DEAD), jnp.where(is_child, stop, 0))


def build(ids: np.ndarray, lengths: np.ndarray, sizes: np.ndarray) -> tuple[Trie, Node, Any, bool]:
    """Builds a trie of sets with these `sizes`, whose items' `ids` lie end to end.

    Returns:
        The trie; each set's root; each item's rank; and whether an item is the start of another.
    """
    roots = Node(np.arange(len(sizes)) + _DEAD + 1, sizes.cumsum())  # type: ignore[arg-type]
    nodes = first_node = len(sizes) + _DEAD + 1
    room = max(_FEWEST_NODES, 1 << (nodes + len(ids)).bit_length())
    token, num_children, first_rank, num_items = np.zeros((4, room), np.int32)
    small_int: Any = np.min_scalar_type(lengths.max() + 1)
    distance = np.full(room, np.iinfo(small_int).max, small_int)
    first_rank[roots.number], num_items[roots.number] = roots.stop - sizes, sizes

    base = int(ids.max(initial=0)) + 1
    node, cursor = np.repeat(roots.number, sizes), lengths.cumsum() - lengths
    going, left = np.arange(len(lengths)), lengths
    while len(going):
        np.minimum.at(distance, node[going], left.astype(small_int))
        going, cursor, left = going[left > 0], cursor[left > 0], left[left > 0]
        keys = node[going] * base + ids[cursor]
        edges, child, counts = np.unique(keys, return_inverse=True, return_counts=True)
        new, parent = slice(nodes, nodes + len(edges)), edges // base
        np.add.at(num_children, parent, np.int32(1))
        # A parent's last ranks go to a child and the siblings after it.
        passed = counts.cumsum()
        from_here = passed[np.searchsorted(parent, parent, "right") - 1] - passed + counts
        first_rank[new] = first_rank[parent] + num_items[parent] - from_here
        token[new], num_items[new] = edges % base, counts
        node[going], cursor, left, nodes = nodes + child, cursor + 1, left - 1, new.stop

    ranks = np.empty(len(lengths), np.int32)
    ranks[np.argsort(first_rank[node], kind="stable")] = np.arange(len(lengths))
    first_child = (first_node + np.append(0, num_children.cumsum())).astype(np.int32)
    trie = jax.device_put(Trie(first_child, token, distance, first_rank))  # type: ignore[arg-type]
    return trie, jax.tree.map(np.int32, roots), jax.device_put(ranks), num_children[node].any()


class _Beam(NamedTuple):
    """What the menu keeps of each beam, as [B, K, 1] or, of the EOS ids, [B, K, E]."""

    first_child: Array
    end_child: Array
    stop: Array
    eos: Array  # ascending, with -1 for one that is not allowed
    eos_places: Array


class TrieMenu(Menu):
    """A beam's entries are its node's children, with the EOS ids in their places among them."""

    trie: Trie
    subset: AllBut | Marked | None
    tokens_left: Array  # [B, 1, 1]
    may_end: Array  # [B, 1, 1]: no more tokens will be forced

    def read(self, places: Array) -> Entries:
        beam = self.by_beam
        eos_places, places = beam.eos_places[:, :, None], places[..., None]
        number = beam.first_child + places[..., 0] - count(eos_places < places)
        is_child = (number < beam.end_child) & (eos_places != places).all(-1)
        entries = self._children(number, is_child)
        # A child whose token is an EOS that is allowed anyway must not be listed twice.
        goes_on = entries.goes_on & ~self._is_eos(entries.tokens)
        eos = jnp.where(eos_places == places, beam.eos[:, :, None], NO_TOKEN)
        eos = eos.max(-1, initial=NO_TOKEN)
        return Entries(jnp.where(eos < 0, entries.tokens, eos), entries.ends, goes_on | (eos >= 0))

    def find(self, tokens: Array) -> Entries:
        beam = self.by_beam
        entries = self._children(*self.trie.search(beam.first_child, beam.end_child, tokens))
        return Entries(tokens, entries.ends, entries.goes_on | self._is_eos(tokens))

    def _is_eos(self, tokens: Array) -> Array:
        return (self.by_beam.eos[:, :, None] == tokens[..., None]).any(-1)

    def _children(self, number: Array, is_child: Array) -> Entries:
        trie, beam = self.trie, self.by_beam
        node = trie.child(number, beam.end_child, beam.stop)
        start, longer = trie.ranks(node)
        distance = _at(trie.distance, number).astype(jnp.int32)
        goes_on = is_child & (distance < self.tokens_left)
        if self.subset is not None:
            goes_on &= _has_any(self.subset, start, node.stop)
        if self.ending is Ending.EOS:
            ends = jnp.zeros_like(goes_on)
        elif self.ending is Ending.NESTED:
            ends = goes_on & _has_any(self.subset, start, longer)
            goes_on &= _has_any(self.subset, longer, node.stop)
        else:
            ends, goes_on = goes_on & (distance == 0), goes_on & (distance > 0)
        return Entries(_at(trie.token, number), ends & self.may_end, goes_on)


def menu(trie: Trie, subset: AllBut | Marked | None, ending: Ending, context: Context) -> TrieMenu:
    """Returns the menu of the beams whose `Node`s are the context's state."""
    node = jax.tree.map(lambda x: x[..., None], context.state)
    first, end = trie.children(node)
    num_eos = context.eos_ids.shape[1]
    eos = places = jnp.zeros_like(first[..., :0])
    if num_eos:
        ids = jnp.broadcast_to(jnp.sort(context.eos_ids)[:, None], (*first.shape[:2], num_eos))
        places = trie.search(first, end, ids)[0] - first + arange(num_eos, 3)
        is_repeated = (ids == jnp.roll(ids, 1, -1)) & (arange(num_eos, 3) > 0)
        eos = jnp.where(_has_any(subset, *trie.ranks(node)) & ~is_repeated, ids, NO_TOKEN)
    return TrieMenu(
        sizes=(end - first)[..., 0] + num_eos,
        by_beam=_Beam(first, end, node.stop, eos, places),
        ending=ending,
        trie=trie,
        subset=subset,
        tokens_left=(context.limit - context.step)[:, None, None],
        may_end=(context.step + 1 >= context.prefix_lengths)[:, None, None],
    )


def _has_any(subset: AllBut | Marked | None, start: Array, stop: Array) -> Array:
    if subset is None:
        return start < stop
    return subset.has_any(*(x.reshape(len(x), -1) for x in (start, stop))).reshape(start.shape)


def _at(table: Array, index: Array) -> Array:
    return table.at[index].get(mode="clip", wrap_negative_indices=False)
