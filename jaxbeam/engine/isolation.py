"""Lets the engine regroup examples under a model or a processor that is not made for it."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.adapters.closures import for_example
from jaxbeam.cache.node import CacheNode
from jaxbeam.cache.tree import Cache
from jaxbeam.core.arrays import arange, as_arrays
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import map_settings, static
from jaxbeam.processors.base import Context, Processor
from jaxbeam.search import reading
from jaxbeam.search.step import checked_scores


class OneAtATime(Model):
    """Shows a model each example as a batch of its own, under `vmap`.

    Each then has its own copy of what the model shares between rows, such as the one index of
    Flax's attention cache, and so can start at any time. The weights are still read once per step.
    Its source is a pair: each example's index among the caller's `examples`, and the real source.
    """

    model: Model
    examples: int = static()

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return self.model.traits

    def init_cache(self, batch: int, length: int, source: Any) -> "_Stacked":
        def alone(example: Array, source: Any) -> Cache:
            model = for_example(self.model, example, self.examples)
            value = as_arrays(model.init_cache(1, length, _as_batch(source)))
            return Cache.of(value, model.cache_axes(value), 1)

        return _Stacked(jax.vmap(alone)(*source), jnp.zeros(batch, jnp.bool_))

    def extend(self, tokens: Array, cache: "_Stacked") -> tuple[Output, "_Stacked"]:
        by_example = tokens.reshape(len(cache.places), -1, tokens.shape[1])
        output, caches = jax.vmap(lambda *own: reading.extend(self.model, *own))(
            by_example, cache.caches
        )
        return _as_rows(output), cache.replace(caches=caches)

    def prefill(self, prompt: Tokens, cache: "_Stacked") -> tuple[Output | None, Any] | None:
        def alone(prompt: Tokens, cache: Cache) -> Any:
            filled = self.model.prefill(_as_batch(prompt), cache.value)
            return filled and (filled[0], cache.replace(value=as_arrays(filled[1])))

        filled = jax.vmap(alone)(prompt, cache.caches)
        return filled and (_as_rows(filled[0]), cache.replace(caches=filled[1]))


class _Stacked(CacheNode):
    """The caches of B batches of one example, stacked."""

    batch_axis = 0

    caches: Cache
    places: Array  # [B]. It gives `vmap` the batch size even if the caches hold no array.

    def reserve(self, tokens: int) -> Self:
        return self._map(lambda cache: cache.reserve(tokens))

    def expand(self, num_beams: int, steps: int) -> Self:
        return self._map(lambda cache: cache.expand(num_beams, steps))

    def expand_apart(self, num_beams: int, steps: int) -> Self:
        return self._map(lambda cache: cache.expand_apart(num_beams, steps))

    def reorder(self, parents: Array) -> Self:
        return self._map(Cache.reorder, parents[:, None])

    def can_grow(self) -> bool:
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.caches)
        return one.can_grow()

    def has_room(self) -> Array:
        return jax.vmap(lambda one: jnp.all(one.caches.has_room()))(self)

    def grow(self, factor: float) -> Self:
        return self._map(lambda cache: cache.grow(factor))

    def _map(self, fn: Callable[..., Cache], *args: Array) -> Self:
        return self.replace(caches=jax.vmap(fn, axis_size=len(self.places))(self.caches, *args))


class InCallersRows(Processor):
    """Shows a processor the caller's batch of `examples`, each in its own row.

    The rows of examples that are not running hold copies of another, and are then ignored.
    """

    processor: Processor
    examples: int = static()

    def init(self, context: Context) -> Any:
        return self._call(lambda own, context: own.init(context), context)

    def update(self, tokens: Array, context: Context) -> Any:
        return self._call(lambda own, context, tokens: own.update(tokens, context), context, tokens)

    def __call__(self, scores: Array, context: Context) -> Array:
        def process(own: Processor, context: Context, scores: Array) -> Array:
            return checked_scores(own(scores, context), scores.shape)

        return self._call(process, context, scores)

    def _call(self, method: Callable[..., Any], context: Context, *args: Array) -> Any:
        # The processor's `per_example` fields have a row for each place too.
        inputs = (self.processor, context, *args)
        if self.examples == 1:  # Then the places may hold examples of many callers.
            return jax.vmap(lambda place: _first(method(*_rows(inputs, place[None]))))(
                arange(len(context.example))
            )
        example = jnp.where(context.example < 0, self.examples, context.example)
        places = (
            jnp.zeros(self.examples, jnp.int32).at[example].set(arange(len(example)), mode="drop")
        )
        own, context, *args = _rows(inputs, places)  # type: ignore[assignment]
        outputs = method(own, context.replace(example=arange(self.examples)), *args)
        return _pick(outputs, example)


def _rows(inputs: tuple[Any, ...], places: Array) -> tuple[Any, ...]:
    processor, *arrays = inputs
    return map_settings(lambda name, x, ndim: _pick(x, places), processor), *_pick(arrays, places)


def _pick(tree: Any, rows: Array) -> Any:
    return jax.tree.map(
        lambda x: jnp.take(x, rows, 0, mode="clip") if x.ndim else x, as_arrays(tree)
    )


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0] if x.ndim else x, as_arrays(tree))


def _as_batch(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def _as_rows(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
