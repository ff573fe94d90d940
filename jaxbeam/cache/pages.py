"""One pool of pages for a whole batch's keys, so that attention pays only for those in use.

Shapes here: N pages of S slots each.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache.attention import HIDDEN, capped, product
from jaxbeam.cache.node import CacheNode
from jaxbeam.core.arrays import arange, count, resize
from jaxbeam.core.platforms import by_platform

FREE = 2**30
"""The owner of a page that no example has. As an index it is out of range, and so is dropped."""

MOST_PAGES_AT_ONCE = 16  # With more, a block's keys leave the processor's cache before use.
_ENTRIES_AT_ONCE_ON_GPU = 2**25  # of scores or outputs. There each block waits for the host.


class Pages(CacheNode):
    """Keys and values in pages, each of which belongs to one example or is free.

    The lowest free page is always taken first, so attention can stop at the last one in use.

    Attributes:
        keys: For each layer, [N, G, D, S], which the product need not transpose.
        values: For each layer, [N, G, S, D].
        owner: [N]. Each page's example, or `FREE`.
        owned: [N, K, S]. The slots that each of that example's beams sees.
        positions: [N, S]. Each slot's position in its sequence.
        lengths: [B]. How many tokens each example has, or -1 once it is released.
    """

    mixes_lengths = True

    keys: tuple[Array, ...]
    values: tuple[Array, ...]
    owner: Array
    owned: Array
    positions: Array
    lengths: Array

    @property
    def page_size(self) -> int:
        return self.owned.shape[2]

    def pages_for(self, batch: int) -> int:
        """Returns how large the pool is when it has this many examples."""
        raise NotImplementedError

    def read(
        self,
        layer: int,
        queries: Array,
        visible: Array,
        bias: Array | None = None,
        soft_cap: float | None = None,
    ) -> Array:
        """Returns the attention of scaled `queries` [rows, t, H, D] over their examples' pages.

        Keys are never gathered. Each page gets its owner's queries, and the softmax is joined
        across pages as they come. `visible` and `bias` broadcast to [N, H, K, t, S].
        """
        stored = (self.keys[layer], self.values[layer], self.owner)
        sizes = len(self.lengths), self._block_size()
        return _attend(queries, *stored, visible, bias, soft_cap, *sizes)

    def is_per_example(self) -> bool:
        return True

    def release(self, examples: Array) -> Self:
        gone = examples.at[self.owner].get(mode="fill", fill_value=True)
        return self.replace(
            owner=jnp.where(gone, FREE, self.owner),
            owned=self.owned & ~gone[:, None, None],
            lengths=jnp.where(examples, -1, self.lengths),
        )

    def take(self, places: Array, batch: int) -> Self:
        """An example that is named twice has its pages in the first of those places."""
        is_taken = self.owner[:, None] == places[None]
        owner = jnp.where(is_taken.any(1), is_taken.argmax(1).astype(jnp.int32), FREE)
        named = self.replace(owner=owner, owned=self.owned & is_taken.any(1)[:, None, None])
        pages = self.pages_for(len(places))
        in_use_first = jnp.argsort(owner == FREE, stable=True)[:pages]
        moved = jax.tree.map(lambda x: x[in_use_first], named._by_page())
        return self.replace(lengths=self.lengths[places], **moved)._resized(pages)

    def insert(self, places: Array, other: Self, batch: int) -> Self:
        pool = self.release((arange(batch)[:, None] == places[None]).any(1))
        owner = places.at[other.owner].get(mode="fill", fill_value=FREE)
        is_kept = owner < batch
        free = jnp.argsort(pool.owner != FREE, stable=True)
        homes = jnp.where(is_kept, free[jnp.cumsum(is_kept) - 1], FREE)
        written = jax.tree.map(
            lambda old, new: old.at[homes].set(new, mode="drop"),
            pool._by_page(),
            other.replace(owner=owner)._by_page(),
        )
        return pool.replace(
            lengths=pool.lengths.at[places].set(other.lengths, mode="drop"), **written
        )

    def _free_pages(self) -> Array:
        return count(self.owner == FREE)

    def _block_size(self) -> int:
        """Returns how many pages to attend at once: about one per example, and a divisor of N."""
        pages = len(self.owner)
        return _divisor(pages, min(max(len(self.lengths), pages // 16), MOST_PAGES_AT_ONCE))

    def _resized(self, pages: int) -> Self:
        """Cuts the pool to this many pages, or adds free ones."""
        resized = self.replace(**jax.tree.map(lambda x: resize(x, pages, axis=0), self._by_page()))
        return resized.replace(
            owner=jnp.where(arange(pages) < len(self.owner), resized.owner, FREE)
        )

    def _by_page(self) -> dict[str, Array]:
        return {
            name: getattr(self, name) for name in ("keys", "values", "owner", "owned", "positions")
        }


@functools.partial(jax.jit, static_argnames=("soft_cap", "batch", "size"))
def _attend(
    queries: Array,
    keys: Array,
    values: Array,
    owners: Array,
    visible: Array,
    bias: Array | None,
    soft_cap: float | None,
    batch: int,
    size: int,
) -> Array:
    """`Pages.read`, in blocks of `size` pages, or on a GPU usually in one."""
    _, steps, heads, head_dim = queries.shape
    pages, groups, slots, _ = values.shape
    by_head = queries.reshape(batch, -1, heads, head_dim).swapaxes(1, 2)
    by_group = by_head.reshape(batch, groups, -1, head_dim)

    def add_block(size: int, index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        def cut(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, index * size, size, allow_negative_indices=False)

        def of_owners(x: Array) -> Array:
            return x.at[owner].get(mode="clip") if batch > 1 else jnp.repeat(x, size, 0)

        def by_owner(x: Array, otherwise: float) -> Array:
            """Spreads [n, G, Q] to [B, n, G, Q]. A product would spread NaN too."""
            return jnp.where(
                (owner[None] == arange(batch)[:, None])[..., None, None], x[None], otherwise
            )

        (peak, total, mixed), owner = sums, cut(owners)
        scores = product("ngqd,ngds->ngqs", of_owners(by_group), cut(keys))
        scores = capped(scores, soft_cap).reshape(size, heads, -1, steps, slots)
        if bias is not None:
            scores += cut(bias).astype(jnp.float32)
        scores = jnp.where(cut(visible), scores, HIDDEN).reshape(size, groups, -1, slots)
        new_peak = jnp.maximum(peak, by_owner(scores.max(-1), HIDDEN).max(1))
        weights, fade = jnp.exp(scores - of_owners(new_peak)[..., None]), jnp.exp(peak - new_peak)
        parts = product("ngqs,ngsd->ngqd", weights, cut(values))
        mixed *= fade[..., None]
        if batch > 1:
            mixed = mixed.at[owner].add(parts, mode="drop")
        else:
            mixed += jnp.where((owner == 0)[:, None, None, None], parts, 0).sum(0, keepdims=True)
        return new_peak, total * fade + by_owner(weights.sum(-1), 0).sum(1), mixed

    def in_blocks(size: int) -> tuple[Array, ...]:
        mixed = jnp.zeros(by_group.shape, jnp.float32)
        nothing = (jnp.full_like(mixed[..., 0], HIDDEN), mixed[..., 0], mixed)
        if size == pages:
            return add_block(size, jnp.int32(0), nothing)
        in_use = jnp.where(owners != FREE, arange(pages) + 1, 0).max()
        blocks = (in_use + size - 1) // size
        return lax.fori_loop(0, blocks, functools.partial(add_block, size), nothing)

    entries = groups * by_group.shape[2] * max(slots, head_dim)
    wide = _divisor(pages, max(size, _ENTRIES_AT_ONCE_ON_GPU // entries))
    _, total, mixed = by_platform(gpu=lambda: in_blocks(wide), other=lambda: in_blocks(size))
    mixed /= jnp.maximum(total, 1)[..., None]  # The total is 0 for an example without pages.
    output = mixed.reshape(by_head.shape).swapaxes(1, 2).reshape(queries.shape)
    return output.astype(queries.dtype)


def _divisor(number: int, most: int) -> int:
    return max(size for size in range(1, min(number, most) + 1) if number % size == 0)
