"""Key-value caches in which nothing moves when beams change places."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache import attention
from jaxbeam.cache.node import CacheNode
from jaxbeam.core.arrays import arange, count, highest, repeat, resize, scatter
from jaxbeam.core.pytree import PyTree, static

_CHEAP_SLOTS = 512  # Over a whole batch, this many add only a few percent to a step.


class SourceCache(CacheNode):
    """One layer's keys and values of an encoder's output, stored once per example.

    Attributes:
        keys: [B, G, S, D].
        values: [B, G, S, D].
    """

    keys: Array
    values: Array

    @classmethod
    def create(cls, keys: Array, values: Array) -> Self:
        """Returns a cache of `keys` and `values` [B, S, G, D]."""
        return cls(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    @property
    def batch_axis(self) -> int:
        return self.keys.ndim - 4  # Scanned layers add leading axes.

    def attend(self, queries: Array, visible: Array | None) -> tuple[Array, Array]:
        """Attends with scaled `queries` [rows, t, H, D]. `visible` broadcasts to [B, H, K, t, S].

        Returns:
            The output [rows, t, H, D], and the first head's weights [rows, t, S].
        """
        return attention.attend(queries, self.keys, self.values, visible)


class Claim(PyTree):
    """The slots that a step's t new tokens per beam go to. It serves every layer of the step.

    Attributes:
        slots: [B, K × t]; S where the cache was full.
        positions: [rows, t]. Each new token's position in its sequence.
        distances: [B, t, S]. How many positions each slot lies behind each new token.
        visible: [B, 1, K, t, S]. The slots that each new token attends to.
    """

    slots: Array
    positions: Array
    distances: Array
    visible: Array

    @classmethod
    def of(
        cls, slots: Array, positions: Array, distances: Array, owned: Array, window: int | None
    ) -> Self:
        """Returns a claim whose tokens see the slots that their beams have `owned` [B, K, S]."""
        in_reach = (distances >= 0) & (distances < (window or 2**31 - 1))
        return cls(slots, positions, distances, (owned[:, :, None] & in_reach[:, None])[:, None])

    def within(self, window: int | None) -> Self:
        """Returns the claim for a layer whose tokens see only this many positions each."""
        if window is None:
            return self
        return self.replace(visible=self.visible & (self.distances < window)[:, None, None])


class KVCache(CacheNode):
    """Each example's keys and values, in S slots that its beams share.

    A slot is written once. `owned` says which slots make up each beam's past, and only that table
    is reordered. A slot that no beam owns any more, because its branch died or it left the
    attention window, is used again. Beams soon agree on all but their last tokens, so the cache
    stays near the length of one sequence, and the search grows it only when it fills.

    Samples agree on nothing but the prompt. So many samples are split into `partitions`, each
    with slots of its own, and the cache and its claims then count a partition as an example.

    In a step, call `claim` once and then `attend` for each layer.
    """

    mixes_lengths = True

    keys: tuple[Array, ...]  # per layer, [B, G, S, D]
    values: tuple[Array, ...]
    owned: Array  # [B, K, S]
    positions: Array  # [B, S]
    lengths: Array  # [B]
    window: int | None = static(default=None)
    most_slots: int = static(default=0)
    partitions: int = static(default=1)  # per example
    spare_beams: int = static(default=0)  # per example, so that its partitions are equally large

    @classmethod
    def create(
        cls,
        *,
        batch: int,
        length: int,
        heads: int,
        depth: int,
        layers: int = 1,
        dtype: jax.typing.DTypeLike = jnp.float32,
        window: int | None = None,
    ) -> Self:
        """Returns an empty cache with room for a prompt of `length` tokens.

        `heads` counts the key heads, and `depth` is the size of one. With a `window`, a token
        attends to that many positions, its own included.
        """
        empty = (jnp.zeros((batch, heads, length, depth), dtype),) * layers
        owned = jnp.zeros((batch, 1, length), jnp.bool_)
        positions = jnp.zeros((batch, length), jnp.int32)
        return cls(empty, empty, owned, positions, jnp.zeros(batch, jnp.int32), window)

    def claim(self, steps: int) -> tuple[Claim, Self]:
        """Returns free slots for `steps` new tokens per beam, and the cache that owns them."""
        batch, beams, size = self.owned.shape
        owned = self._within_window()
        free, slots = highest((~owned.any(1)).astype(jnp.float32), beams * steps)
        slots = jnp.where(free > 0, slots, size)
        new_positions = self.lengths[:, None] + arange(steps, 2)
        by_slot = jnp.tile(new_positions, (1, beams))[:, None]
        positions = scatter(self.positions[:, None], slots[:, None], by_slot)[:, 0]
        owned = scatter(owned, slots.reshape(batch, beams, steps), True)
        distances = new_positions[:, :, None] - positions[:, None]
        by_row = self._without_spares(repeat(new_positions, beams))
        claim = Claim.of(slots, by_row, distances, owned, self.window)
        return claim, self.replace(owned=owned, positions=positions, lengths=self.lengths + steps)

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
        attention_fn: Callable[..., tuple[Array, Array | None]] = attention.attend,
    ) -> tuple[Array, Self]:
        """Stores `keys` and `values` [rows, t, G, D], and attends with scaled `queries`.

        Scores become soft_cap × tanh(score / soft_cap), and then get `bias`, which broadcasts to
        [B, H, K, t, S]. `attention_fn` replaces `cache.attention.attend`.

        Returns:
            The output [rows, t, H, D], and the new cache.
        """
        batch, _, size = self.owned.shape
        keys, values = attention.with_nan_in_keys(keys, values)
        queries, keys, values = map(self._with_spares, (queries, keys, values))

        def write(layers: tuple[Array, ...], new: Array) -> tuple[Array, ...]:
            new = new.reshape(batch, -1, *new.shape[2:]).swapaxes(1, 2).astype(layers[layer].dtype)
            if new.shape[2] < size:  # Otherwise it is a prompt that fills the cache.
                # With indices of its own for each head, older XLA does not transpose the cache.
                slots = jnp.broadcast_to(claim.slots[:, None], new.shape[:3])
                put = jax.vmap(jax.vmap(lambda old, i, x: old.at[i].set(x, mode="drop")))
                new = put(layers[layer], slots, new)
            return (*layers[:layer], new, *layers[layer + 1 :])

        cache = self.replace(keys=write(self.keys, keys), values=write(self.values, values))
        # An overflow must not pass for a result.
        overflow = (claim.slots == size).reshape(*queries.shape[:2], 1, 1)
        queries = jnp.where(overflow, jnp.nan, queries)
        stored = cache.keys[layer], cache.values[layer]
        cap = {} if soft_cap is None else {"soft_cap": soft_cap}
        output, _ = attention_fn(queries, *stored, claim.visible, bias, **cap)
        return self._without_spares(output), cache

    def by_slot(self, table: Array) -> Array:
        """Returns `table` [rows, H, t, positions] at each slot's position: [B, H, K, t, S]."""
        by_beam = self._with_spares(table).reshape(*self.owned.shape[:2], *table.shape[1:])
        read = jax.vmap(lambda x, index: jnp.take(x, index, axis=-1, mode="clip"))
        return read(by_beam, self.positions).swapaxes(1, 2)

    def indirection(self, length: int) -> Array:
        """Returns [B, K, length]: the slot that holds each position of each beam, or -1."""
        table = jnp.full((*self.owned.shape[:2], length), -1, jnp.int32)
        positions = jnp.where(self.owned, self.positions[:, None], -1)
        return scatter(table, positions, arange(self.owned.shape[2], 3))

    # Axes are counted from the end below, because scanned layers add leading ones.

    @property
    def batch_axis(self) -> int:
        return self.lengths.ndim - 1

    def truncate(self, lengths: Array) -> Self:
        """Returns the cache with only its first `lengths` [B] tokens, as after a padded prompt."""
        lengths = jnp.broadcast_to(lengths, self.lengths.shape)
        kept = self.positions < lengths[..., None]
        return self.replace(owned=self.owned & kept[..., None, :], lengths=lengths)

    def emptied(self, length: int) -> Self:
        """Returns a cache of the same kind that is empty, with room for `length` tokens."""
        return jax.tree.map(jnp.zeros_like, self._with_slots(length))

    def reserve(self, tokens: int) -> Self:
        return self._with_slots(max(tokens, self.owned.shape[-1]))

    def expand(self, num_beams: int, steps: int) -> Self:
        size = self.owned.shape[-1]
        owned = repeat(self.owned, num_beams, self.owned.ndim - 2)
        spare = max(64, 4 * num_beams) if self.window is None else num_beams * self.window
        return self.replace(owned=owned, most_slots=size + num_beams * steps)._resize(size + spare)

    def expand_apart(self, num_beams: int, steps: int) -> Self:
        # Each sample attends over its whole partition, but each partition stores the prompt.
        partitions = max(1, num_beams // max(8, self.owned.shape[-1] // 16))
        beams = -(-num_beams // partitions)
        partitions = -(-num_beams // beams)
        split = jax.tree.map(lambda x: repeat(x, partitions, self.batch_axis), self)
        split = split.replace(partitions=partitions, spare_beams=partitions * beams - num_beams)
        return split.expand(beams, steps)

    def reorder(self, parents: Array) -> Self:
        index = parents.reshape((1,) * (self.owned.ndim - 3) + (*parents.shape, 1))
        return self.replace(owned=jnp.take_along_axis(self.owned, index, axis=-2, mode="clip"))

    def has_room(self) -> Array:
        batch, beams, _ = self.owned.shape[-3:]
        enough = count(~self._within_window().any(-2)) >= beams
        return enough.reshape(-1, batch // self.partitions, self.partitions).all((0, 2))

    def can_grow(self) -> bool:
        return self.window is None and self.owned.shape[-1] < self.most_slots

    def grow(self, factor: float) -> Self:
        batch, _, size = self.owned.shape[-3:]
        return self._resize(max(int(factor * size), _CHEAP_SLOTS // batch))

    def _with_spares(self, x: Array) -> Array:
        return self._resize_rows(x, self.partitions * self.owned.shape[-2])

    def _without_spares(self, x: Array) -> Array:
        return self._resize_rows(x, self.partitions * self.owned.shape[-2] - self.spare_beams)

    def _resize_rows(self, x: Array, rows_each: int) -> Array:
        if not self.spare_beams:
            return x
        by_example = x.reshape(self.owned.shape[-3] // self.partitions, -1, *x.shape[1:])
        return resize(by_example, rows_each, axis=1).reshape(-1, *x.shape[1:])

    def _within_window(self) -> Array:
        """Returns `owned` without the slots that the next token can no longer see."""
        if self.window is None:
            return self.owned
        return self.owned & (self.lengths[..., None] - self.positions < self.window)[..., None, :]

    def _resize(self, size: int) -> Self:
        # Every size is compiled, so one that is nearly the last is not worth having.
        return self._with_slots(self.most_slots if size * 1.5 > self.most_slots else size)

    def _with_slots(self, size: int) -> Self:
        keys, values = jax.tree.map(lambda x: resize(x, size, -2), (self.keys, self.values))
        owned, positions = resize(self.owned, size), resize(self.positions, size)
        return self.replace(keys=keys, values=values, owned=owned, positions=positions)
