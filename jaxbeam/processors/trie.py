"""`choices`: the output is one of a set of sequences."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks, pytree
from jaxbeam.core.arrays import NO_TOKEN, arange, gather, scatter, while_loop
from jaxbeam.processors.base import Context, Processor, Regroupable

_DEAD = 0  # The node of a hypothesis that has left the set. Roots come next.
_CHILDREN_AT_ONCE = 128


class _Trie(Regroupable):
    """Nodes are numbered level by level, so a node's children are a run, sorted by token.

    The state [B, K] is the hypothesis's node.
    """

    constrains = True

    first_child: Array  # [nodes + 1]
    token: Array  # [nodes]: the token that leads to the node
    distance: Array  # [nodes]: the fewest tokens from the node to the end of a choice
    root: Array = pytree.per_example()
    largest_id: Array
    longest: Array

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("choices", self.largest_id)
        bounds.check_fits("choices", self.longest)
        bounds.check_rows("choices", self.root)

    def init(self, context: Context) -> Array:
        return jnp.broadcast_to(self.root.reshape(-1, 1), context.history.shape[:2])

    def update(self, tokens: Array, context: Context) -> Array:
        def halve(span: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = span
            middle = (low + high) // 2
            right = (low < high) & (self.token[middle] < tokens)
            return jnp.where(right, middle + 1, low), jnp.where(right, high, middle)

        span = self._children(context)
        found, _ = while_loop(lambda s: (s[0] < s[1]).any(), halve, span, like=tokens)
        return jnp.where((found < span[1]) & (self.token[found] == tokens), found, _DEAD)

    def __call__(self, scores: Array, context: Context) -> Array:
        first, end = self._children(context)
        tokens_left = (context.limit - context.step)[:, None, None]

        def allow(kept: Array, ids: Array) -> Array:
            return scatter(kept, ids, gather(scores, ids))

        def allow_children(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            start, kept = carry
            child = start[..., None] + arange(_CHILDREN_AT_ONCE, 3)
            fits = self.distance[child].astype(jnp.int32) < tokens_left
            ids = jnp.where((child < end[..., None]) & fits, self.token[child], NO_TOKEN)
            return start + _CHILDREN_AT_ONCE, allow(kept, ids)

        is_whole = self.distance[context.state][..., None] == 0
        eos = jnp.where(is_whole, context.eos_ids[:, None], NO_TOKEN)
        carry = (first, allow(jnp.full_like(scores, -jnp.inf), eos))
        return while_loop(lambda c: (c[0] < end).any(), allow_children, carry, like=scores)[1]

    def _children(self, context: Context) -> tuple[Array, Array]:
        return self.first_child[context.state], self.first_child[context.state + 1]


def choices(seqs: Sequence[Any], *, per_example: bool = False) -> Processor:
    """Makes the output one of the token sequences `seqs`, followed by EOS.

    With `per_example`, `seqs` holds one set for each example. A choice that is longer than an
    example's limit is not open to it. Memory is 9 bytes per token, rounded up to a power of two so
    that sets of similar size share a compiled program.

    Returns:
        The processor.
    """
    sets = seqs if per_example else [seqs]
    if not len(sets) or not all(len(members) for members in sets):
        raise ValueError("choices got an empty set: give at least one sequence.")
    ids, lengths = checks.flatten_lists("choices", [seq for members in sets for seq in members])
    roots = np.arange(len(sets)) + _DEAD + 1
    nodes = roots[-1] + 1
    size = max(1024, 1 << int(nodes + len(ids)).bit_length())
    token, num_children = np.zeros((2, size), np.int32)
    small_int: Any = np.min_scalar_type(lengths.max() + 1)
    distance = np.full(size, np.iinfo(small_int).max, small_int)

    base = int(ids.max(initial=0)) + 1
    node, cursor = np.repeat(roots, [len(members) for members in sets]), lengths.cumsum() - lengths
    left = lengths
    while len(node):
        np.minimum.at(distance, node, left.astype(small_int))
        node, cursor, left = node[left > 0], cursor[left > 0], left[left > 0]
        edges, child = np.unique(node * base + ids[cursor], return_inverse=True)
        np.add.at(num_children, edges // base, np.int32(1))
        token[nodes : nodes + len(edges)] = edges % base
        node, cursor, left, nodes = nodes + child, cursor + 1, left - 1, nodes + len(edges)

    first_child = (roots[-1] + 1 + np.append(0, num_children.cumsum())).astype(np.int32)
    small: Any = [
        np.int32(x) for x in (roots if per_example else roots[0], base - 1, lengths.max())
    ]
    return _Trie(*jax.device_put([first_child, token, distance]), *small)
