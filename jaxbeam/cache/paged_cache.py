"""The key-value caches over a pool of pages: a decoder's own keys, and those of its source."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache import attention
from jaxbeam.cache.kv_cache import Claim
from jaxbeam.cache.pages import FREE, MOST_PAGES_AT_ONCE, Pages
from jaxbeam.core.arrays import arange, count, repeat, resize
from jaxbeam.core.pytree import static

_PAGE_SIZE = 64  # Smaller pages waste fewer slots, but make products too small to be efficient.
_LEAST_PAGES = 16


class PagedSource(Pages):
    """The keys and values of an encoder's output, for every layer. Beams share them.

    The pool has room for each example to be `width` tokens long.
    """

    width: int = static()

    @classmethod
    def create(cls, keys: Sequence[Array], values: Sequence[Array], lengths: Array) -> Self:
        """Returns a cache of each layer's `keys` and `values` [B, width, G, D]."""
        batch, width = keys[0].shape[:2]
        pages_each = -(-width // _PAGE_SIZE)

        def paged(x: Array) -> Array:
            """Every example's first page comes before any second one, which may be free."""
            x = resize(x, pages_each * _PAGE_SIZE, axis=1)
            x = x.reshape(batch, pages_each, _PAGE_SIZE, *x.shape[2:])
            return x.transpose(1, 0, 3, 2, 4).reshape(-1, x.shape[3], _PAGE_SIZE, x.shape[4])

        owner = jnp.tile(arange(batch), pages_each)
        positions = repeat(arange(pages_each * _PAGE_SIZE).reshape(pages_each, -1), batch)
        owned = positions < lengths[owner][:, None]
        stored = (tuple(paged(x).swapaxes(2, 3) for x in keys), tuple(map(paged, values)))
        owner = jnp.where(owned[:, 0], owner, FREE)
        return cls(*stored, owner, owned[:, None], positions, lengths, width)

    def attend(self, layer: int, queries: Array) -> tuple[Array, Array]:
        """Attends with scaled `queries` [rows, t, H, D].

        Returns:
            The output [rows, t, H, D], and the first head's weights [rows, t, width].
        """
        batch, page_size = len(self.lengths), self.page_size
        output = self.read(layer, queries, self.owned[:, None, :, None])
        # The compiler drops the rest unless the weights are wanted.
        table = jnp.zeros((batch, -(-self.width // page_size)), jnp.int32)
        table = table.at[self.owner, self.positions[:, 0] // page_size].set(
            arange(len(self.owner)), mode="drop"
        )
        keys = self.keys[layer][table, 0].swapaxes(2, 3)
        keys = keys.reshape(batch, 1, -1, queries.shape[-1])[:, :, : self.width]
        visible = arange(self.width, 5) < self.lengths.reshape(-1, 1, 1, 1, 1)
        return output, attention.attend(queries[:, :, :1], keys, keys, visible)[1]

    def pages_for(self, batch: int) -> int:
        return batch * -(-self.width // self.page_size)


class PagedCache(Pages):
    """A `KVCache` whose examples take pages as they need them, and give them back.

    In its claims, `distances` and `visible` lead with the page axis, and `slots` count through
    the whole pool.
    """

    window: int | None = static()
    spare_pages: int = static()  # per example, besides those of its prompt
    has_beams: bool = static(default=False)  # Until then, `lengths` may count a prompt's padding.

    @classmethod
    def create(
        cls,
        *,
        batch: int,
        num_beams: int,
        heads: int,
        depth: int,
        layers: int = 1,
        dtype: jax.typing.DTypeLike = jnp.float32,
        window: int | None = None,
    ) -> Self:
        """Returns a cache without pages. The arguments are as in `KVCache.create`."""
        # A page's queries and outputs should stay small beside its keys.
        size = max(_PAGE_SIZE, 1 << (2 * num_beams - 1).bit_length())
        values = (jnp.zeros((0, heads, size, depth), dtype),) * layers
        keys = tuple(x.swapaxes(2, 3) for x in values)
        tables = (jnp.zeros((0, 1, size), jnp.bool_), jnp.zeros((0, size), jnp.int32))
        spare_pages = 1 if num_beams == 1 else max(2, 16 * num_beams // size)
        lengths = jnp.zeros(batch, jnp.int32)
        return cls(keys, values, jnp.zeros(0, jnp.int32), *tables, lengths, window, spare_pages)

    def claim(self, steps: int) -> tuple[Claim, Self]:
        """Returns free slots for `steps` new tokens per beam, and the cache that owns them."""
        cache = self._with_pages_for(steps)
        (pages, beams, size), batch = self.owned.shape, len(self.lengths)
        is_own = cache.owner[None] == arange(batch)[:, None]
        is_free = ~cache.owned.any(1) & (cache.owner != FREE)[:, None]
        # An example's free slots are numbered through its pages, and the first ones are taken.
        by_page = jnp.where(is_own, count(is_free)[None], 0)
        earlier = jnp.where(is_own, _running_sum(by_page) - by_page, 0).max(0)
        number = earlier[:, None] + _running_sum(is_free) - 1
        number = jnp.where(is_free & (number < beams * steps), number, FREE)
        slots = jnp.full((batch, beams * steps), FREE, jnp.int32)
        slots = slots.at[cache.owner[:, None], number].set(
            arange(pages * size).reshape(pages, size), mode="drop"
        )

        lengths = self.lengths.at[cache.owner].get(mode="clip")[:, None]
        positions = jnp.where(number == FREE, self.positions, lengths + number % steps)
        owned = cache.owned | (number[:, None] // steps == arange(beams)[None, :, None])
        distances = (lengths + arange(steps, 2))[:, :, None] - positions[:, None]
        new_positions = repeat(self.lengths[:, None] + arange(steps, 2), beams)
        claim = Claim.of(slots, new_positions, distances, owned, self.window)
        lengths = jnp.where(self.lengths < 0, -1, self.lengths + steps)
        return claim, cache.replace(owned=owned, positions=positions, lengths=lengths)

    def attend(
        self,
        claim: Claim,
        queries: Array,
        keys: Array,
        values: Array,
        *,
        layer: int = 0,
        bias: Array | None = None,
        soft_cap: float | None = None,
    ) -> tuple[Array, Self]:
        """Returns what `KVCache.attend` does. A `bias` leads with the page axis."""
        page, slot = jnp.divmod(claim.slots.reshape(-1, 1), self.page_size)

        def write(layers: tuple[Array, ...], new: Array, *within: Any) -> tuple[Array, ...]:
            new = new.reshape(-1, *new.shape[2:]).astype(layers[layer].dtype)
            stored = layers[layer].at[page, arange(new.shape[1], 2), *within].set(new, mode="drop")
            return (*layers[:layer], stored, *layers[layer + 1 :])

        keys, values = attention.with_nan_in_keys(keys, values)
        cache = self.replace(
            keys=write(self.keys, keys, slice(None), slot), values=write(self.values, values, slot)
        )
        # An overflow must not pass for a result.
        overflow = (claim.slots == FREE) & (self.lengths >= 0)[:, None]
        output = cache.read(layer, queries, claim.visible, bias, soft_cap)
        return jnp.where(overflow.reshape(*queries.shape[:2], 1, 1), jnp.nan, output), cache

    def truncate(self, lengths: Array) -> Self:
        """Returns the cache with only its first `lengths` [B] tokens, as after a padded prompt."""
        kept = self.positions < lengths.at[self.owner].get(mode="clip")[:, None]
        return self.replace(owned=self.owned & kept[:, None], lengths=lengths)._tidied()

    def reserve(self, tokens: int) -> Self:
        return self._resized(self._pool_size(len(self.lengths), tokens))

    def pages_for(self, batch: int) -> int:
        return max(len(self.owner), self._pool_size(batch, 1))

    def expand(self, num_beams: int, steps: int) -> Self:
        return self.replace(owned=repeat(self.owned, num_beams, axis=1), has_beams=True)

    def reorder(self, parents: Array) -> Self:
        index = parents.at[self.owner].get(mode="clip")[..., None]
        return self.replace(owned=jnp.take_along_axis(self.owned, index, axis=1, mode="clip"))

    def can_grow(self) -> bool:
        return True

    def has_room(self) -> Array:
        cache = self._tidied()
        return cache._pages_wanted(1).sum(dtype=jnp.int32) <= cache._free_pages()

    def has_room_for(self, other: Self) -> Array:
        return count(other.owner != FREE) + len(other.lengths) <= self._free_pages()

    def grow(self, factor: float) -> Self:
        return self._resized(int(factor) * len(self.owner))

    def _pool_size(self, batch: int, tokens: int) -> int:
        pages = batch * (-(-tokens // self.page_size) + self.spare_pages)
        unit = min(batch, MOST_PAGES_AT_ONCE)
        return -(-max(pages, _LEAST_PAGES) // unit) * unit

    def _tidied(self) -> Self:
        """Frees the slots that the next token can no longer see, and the pages that are empty."""
        owned = self.owned
        if self.window is not None and self.has_beams:
            lengths = self.lengths.at[self.owner].get(mode="clip")[:, None]
            owned &= (lengths - self.positions < self.window)[:, None]
        return self.replace(owned=owned, owner=jnp.where(owned.any((1, 2)), self.owner, FREE))

    def _pages_wanted(self, steps: int) -> Array:
        """Returns [B]: how many more pages each example needs for `steps` tokens per beam."""
        is_own = self.owner[None] == arange(len(self.lengths))[:, None]
        free = jnp.where(is_own, count(~self.owned.any(1))[None], 0).sum(1, dtype=jnp.int32)
        missing = jnp.maximum(self.owned.shape[1] * steps - free, 0)
        return jnp.where(self.lengths < 0, 0, (missing + self.page_size - 1) // self.page_size)

    def _with_pages_for(self, steps: int) -> Self:
        """Hands the lowest free pages to the examples that need them."""
        cache = self._tidied()
        is_free = cache.owner == FREE
        served = _running_sum(is_free)[:, None] > _running_sum(cache._pages_wanted(steps))[None]
        return cache.replace(owner=jnp.where(is_free & ~served[:, -1], count(served), cache.owner))


def _running_sum(x: Array) -> Array:
    return jnp.cumsum(x.astype(jnp.int32), -1, jnp.int32)
