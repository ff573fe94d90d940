"""Sorts a module's cache by what a step does to each part, and stores each part accordingly."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.kv_cache import KVCache
from jaxbeam.cache.node import CacheNode, PerRow, is_node
from jaxbeam.cache.tree import Cache, probe_axes
from jaxbeam.core.dataflow import Dataflow
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.flax import sharing

Trace = Callable[[Any], Dataflow]
"""Traces one step from the module's cache. Its inputs and its outputs begin with that cache."""


class _Unread(CacheNode):
    """A part whose value nothing reads. Only its shapes are kept."""

    batch_axis = 0

    form: Any = static()
    types: tuple[tuple[tuple[int | None, ...], Any], ...] = static()  # None stands for the rows.

    @classmethod
    def of(cls, part: Any, axis: int | None) -> Self:
        leaves, form = jax.tree.flatten(part)
        shapes = (tuple(None if i == axis else n for i, n in enumerate(x.shape)) for x in leaves)
        return cls(form, tuple(zip(shapes, (x.dtype for x in leaves), strict=True)))

    def zeros(self, rows: int) -> Any:
        return self.form.unflatten(
            jnp.zeros([rows if n is None else n for n in shape], dtype)
            for shape, dtype in self.types
        )


class _Fixed(CacheNode):
    """An array without a batch axis that never changes, such as a table."""

    batch_axis = None

    value: Array

    def take(self, places: Array, batch: int) -> Self:
        return self

    def insert(self, places: Array, other: Self, batch: int) -> Self:
        return self

    def is_per_example(self) -> bool:
        return True


class _PerExample(CacheNode):
    """Each example's copy of an array that the module keeps for all rows, such as an index."""

    batch_axis = 0

    value: Array  # [B, ...]


class _Parts(Cache):
    """A cache that may hold a soft prompt of `filled` positions before it gets its prompt."""

    filled: int = static(default=0)

    def reserve(self, tokens: int) -> Self:
        return super().reserve(self.filled + tokens)


class ModuleCache(PyTree):
    """All that a module needs for its next step.

    Attributes:
        module: The module's own cache, with some parts in the nodes above.
        positions: [rows]. Those of the next tokens.
        inputs: What the decoder is given of the source.
        examples: An entry for each example if they can be at different positions, else None.
        increments: For each part, what a step adds to it, or to a `KVCache`'s length. None where
            the step does anything else.
    """

    module: _Parts
    positions: Array
    inputs: PerRow
    examples: _PerExample | None
    increments: tuple[int | None, ...] = static()

    @property
    def parts(self) -> list[Any]:
        return _parts(self.module.value)

    @property
    def is_foreseeable(self) -> bool:
        """Whether all but keys and values is known for any later token, without reading one."""
        return None not in self.increments

    @property
    def is_ragged(self) -> bool:
        """Whether its examples can be at different positions."""
        return all(
            axis is not None or isinstance(part, _Fixed)
            for part, axis in zip(self.parts, self.part_axes(), strict=True)
        )

    @property
    def has_counter(self) -> bool:
        pairs = zip(self.parts, self.increments, strict=True)
        return any(step and not isinstance(part, KVCache) for part, step in pairs)

    @property
    def has_stand_in(self) -> bool:
        parts = jax.tree.leaves_with_path(self.module.value, is_leaf=is_node)
        return any(_is_stand_in(path) and isinstance(x, KVCache) for path, x in parts)

    @property
    def groups(self) -> int:
        """Into how many batches the rows must be split, so that each is at one position."""
        return 1 if self.examples is None else len(self.examples.value)

    def with_parts(self, parts: list[Any]) -> Self:
        form = jax.tree.structure(self.module.value, is_leaf=is_node)
        return self.replace(module=self.module.replace(value=jax.tree.unflatten(form, parts)))

    def part_axes(self) -> list[int | None]:
        """Returns the batch axis of each part's leaves."""
        pairs = zip(self.parts, self.module.axes, strict=True)
        return [part.batch_axis if is_node(part) else axis for part, axis in pairs]

    def leaf_axes(self) -> list[int | None]:
        """Returns the batch axis of each leaf of this whole record."""
        pairs = zip(self.parts, self.part_axes(), strict=True)
        own = [axis for part, axis in pairs for _ in jax.tree.leaves(part)]
        return own + [0] * len(jax.tree.leaves((self.positions, self.inputs, self.examples)))

    def opened(self) -> Any:
        """Returns the cache as the module knows it. All rows must be at the same position."""

        def plain(part: Any) -> Any:
            if isinstance(part, _Unread):
                return part.zeros(len(self.positions))
            if isinstance(part, _PerExample):
                return part.value[0]
            return part.value if isinstance(part, _Fixed) else part

        return jax.tree.map(plain, self.module.value, is_leaf=is_node)

    def updated(self, own: Any, steps: int) -> Self:
        """Returns the record after the module has made `own` of its cache, in this many steps."""

        def stored(old: Any, new: Any) -> Any:
            if isinstance(old, _PerExample):
                return _PerExample(jnp.broadcast_to(new, (len(old.value), *jnp.shape(new))))
            return old if isinstance(old, _Unread | _Fixed) else new

        parts = list(map(stored, self.parts, _parts(own)))
        return self.with_parts(parts).replace(positions=self.positions + steps)


class _Use(NamedTuple):
    increment: int | None
    is_read: bool


def arrange(own: Any, larger: Any, batch: int, inputs: Any, trace: Trace) -> ModuleCache | None:
    """Returns the record for a module's new cache, or None if no step would change that.

    `larger` has the cache's shapes at a batch of one more.
    """
    uses = _uses(own, trace)
    if not _may_share(own, larger, batch, uses):
        own = jax.tree.map_with_path(
            lambda path, x: PerRow(None) if _is_stand_in(path) else x, own, is_leaf=is_node
        )
        uses = _uses(own, trace)
    if all(use.increment == 0 for use in uses):
        return None
    # A node of unknown layout cannot be split into examples, and so neither is the rest.
    may_split = all(x.batch_axis is not None for x in _parts(own) if is_node(x))

    def stored(part: Any, axis: int | None, use: _Use) -> tuple[Any, int | None]:
        if not use.is_read:
            return _Unread.of(part, part.batch_axis if is_node(part) else axis), 0
        if isinstance(part, KVCache):  # The search makes room in it, as beams need it.
            part = part.emptied(0)
        elif not is_node(part) and axis is None and use.increment == 0:
            part = _Fixed(part)
        elif not is_node(part) and axis is None and may_split:
            part = _PerExample(jnp.broadcast_to(part, (batch, *part.shape)))
        return part, use.increment

    # The larger cache's structure may differ, if the module keeps its batch size as a number.
    form = jax.tree.structure(own, is_leaf=is_node)
    axes = Cache.of(own, probe_axes(own, jax.tree.unflatten(form, _parts(larger))), batch).axes
    pairs = list(map(stored, _parts(own), axes, uses))
    module = _Parts(jax.tree.unflatten(form, [part for part, _ in pairs]), axes)
    increments = tuple(increment for _, increment in pairs)
    positions = jnp.zeros(batch, jnp.int32)
    cache = ModuleCache(module, positions, PerRow(inputs), None, increments)
    return cache.replace(examples=_PerExample(positions)) if cache.is_ragged else cache


def _uses(own: Any, trace: Trace) -> list[_Use]:
    """Finds what a step does to each part of the cache, and whether its value matters."""
    flow = trace(own)
    if len(_parts(flow.shapes[0])) != len(_parts(own)):
        raise ValueError(
            "A step adds variables to the module's cache, or removes some. Create them all with "
            "the cache; in NNX, in init_cache."
        )
    size, form = len(jax.tree.leaves(own)), jax.tree.structure(own)
    increments = flow.increments()
    needs = flow.needs([step is None or i >= size for i, step in enumerate(increments)])
    numbered = _parts(jax.tree.unflatten(form, range(size)))

    def use(part: Any) -> _Use:
        steps = {increments[i] for i in jax.tree.leaves(part)}
        is_read = None in steps or any(needs[i] for i in jax.tree.leaves(part))
        if not is_node(part):
            return _Use(increments[part], is_read)
        if type(part) is KVCache and (added := increments[part.lengths]):
            if added > 1:
                raise sharing.SeveralPositions(f"A layer stores {added} keys for each token.")
            return _Use(1, is_read)
        return _Use(0 if steps <= {0} else None, is_read)

    return list(map(use, numbered))


def _may_share(own: Any, larger: Any, batch: int, uses: list[_Use]) -> bool:
    """Says whether each stand-in that a step uses does all that Flax's cache would have done."""
    paths = [path for path, _ in jax.tree.leaves_with_path(own, is_leaf=is_node)]
    named = dict(zip(map(jax.tree_util.keystr, paths), uses, strict=True))
    for path, part, large, use in zip(paths, _parts(own), _parts(larger), uses, strict=True):
        if not _is_stand_in(path) or use.increment == 0:
            continue
        if (part.lengths.shape[-1], large.lengths.shape[-1]) != (batch, batch + 1):
            return False
        for name, increment in sharing.INCREMENTS.items():
            found = named.get(jax.tree_util.keystr(path).replace(sharing.STAND_IN, name))
            if not found or found.increment != increment or (found.is_read and not increment):
                return False
    return True


def _is_stand_in(path: Any) -> bool:
    return jax.tree_util.DictKey(sharing.STAND_IN) in path


def _parts(cache: Any) -> list[Any]:
    return jax.tree.leaves(cache, is_leaf=is_node)
