"""What the Linen and NNX adapters share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.adapters.closures import Sequences, Uncached
from jaxbeam.adapters.retraced import Retraced
from jaxbeam.cache.kv_cache import KVCache
from jaxbeam.cache.node import PerRow, is_node
from jaxbeam.cache.tree import Cache, probe_axes
from jaxbeam.core import checks
from jaxbeam.core.arrays import arange, as_arrays, take
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.flax.calls import Calls
from jaxbeam.flax.constants import Constant

OnModule = Callable[..., Any]
"""A function of the live module."""


class Framework(PyTree):
    """A module and its weights, behind the few operations that differ between Linen and NNX."""

    def example(self) -> Any:
        """Returns a module whose methods' signatures can be read."""
        raise NotImplementedError

    def is_plain(self) -> bool:
        """Says whether the module holds nothing but its variables and plain settings."""
        raise NotImplementedError

    def run(self, fn: OnModule) -> Any:
        """Calls `fn` on the module, without a cache."""
        raise NotImplementedError

    def allocate(self, fn: OnModule, batch: int, length: int) -> Any:
        """Returns the cache before any token. `fn(module, t)` calls the decoder on t tokens."""
        raise NotImplementedError

    def run_cached(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        """Calls `fn` on the module with a cache, and returns the new cache too."""
        raise NotImplementedError


class _ModuleCache(PyTree):
    module: Cache  # the module's own
    positions: Array  # [rows]: of the next token
    inputs: PerRow  # what the decoder is given of the source
    is_beam_aware: bool = static()  # All that changes in `module` are `KVCache`s.


class ModuleModel(Model):
    """A Flax module in decode mode. Its cache is `Sequences` if the module keeps none."""

    framework: Framework
    calls: Constant
    traits: Traits = static()

    def init_cache(self, batch: int, length: int, source: Any) -> _ModuleCache | Sequences:
        inputs = self._decoder_inputs(source)
        own = self._allocate(batch, length, inputs)
        parts, axes = jax.tree.leaves(own, is_leaf=is_node), None
        changing = [part for part in parts if isinstance(part, KVCache)]
        if not all(map(is_node, parts)):  # Of plain arrays, only tracing the module can tell.
            changing += self._changing_arrays(own, batch, inputs)
            one_more = jax.tree.map(lambda x: jnp.concatenate([x, x[:1]]), inputs)
            larger = jax.eval_shape(lambda: self._allocate(batch + 1, length, one_more))
            axes = probe_axes(own, larger)
        if not changing:
            return self._uncached().init_cache(batch, length, inputs)
        # The search makes room in these for the prompt, and for more as beams need it.
        module = Cache.of(_map_kv(lambda node: node.emptied(0), own), axes, batch)
        positions = jnp.zeros(batch, jnp.int32)
        return _ModuleCache(module, positions, PerRow(inputs), all(map(is_node, changing)))

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        if isinstance(cache, Sequences):
            return self._uncached().extend(tokens, cache)
        positions = cache.positions[:, None] + arange(tokens.shape[1], 2)
        logits, own = self._decode(tokens, positions, cache.inputs.value, cache.module.value)
        module = cache.module.replace(value=own)
        return Output(logits), cache.replace(module=module, positions=positions[:, -1] + 1)

    def prefill(self, prompt: Tokens, cache: Any) -> tuple[None, Any] | None:
        if isinstance(cache, Sequences):
            return self._uncached().prefill(prompt, cache)
        if not cache.is_beam_aware:
            return None
        # The logits of every prompt position would cost more than one more step, so none are used.
        positions = jnp.where(prompt.mask, arange(prompt.ids.shape[1], 2), 0)
        _, own = self._decode(prompt.ids, positions, cache.inputs.value, cache.module.value)
        own = _map_kv(lambda node: node.truncate(prompt.lengths), own)
        return None, cache.replace(module=cache.module.replace(value=own), positions=prompt.lengths)

    def _decoder_inputs(self, source: Any) -> dict[str, Any]:
        calls: Calls = self.calls.value
        if source is None:
            if calls.encoder is not None:
                raise ValueError("This model has an encoder: give the search a source.")
            return {}
        inputs = {"source": source}
        if isinstance(source, Tokens):
            traits = self.traits
            # A module that is given the mask need not be shown padding that is no token.
            is_token = 0 <= traits.pad_id < (traits.vocab_size or 2**31)
            padding = traits.pad_id if is_token or not traits.pads_source else 0
            inputs = {
                "source": jnp.where(source.mask, source.ids, padding),
                "source_mask": source.mask,
            }
        if calls.encoder is not None:
            inputs["encoded"] = self.framework.run(lambda module: calls.encode(module, inputs))
        return calls.wanted(self.framework.example(), inputs)

    def _decode(self, tokens: Array, positions: Array, inputs: Any, own: Any) -> tuple[Array, Any]:
        return self.framework.run_cached(
            lambda module: self.calls.value.decode(module, tokens, positions, inputs), own
        )

    def _allocate(self, batch: int, length: int, inputs: dict[str, Any]) -> Any:
        def decode(module: Any, steps: int = length) -> Array:
            positions = jnp.broadcast_to(arange(steps, 2), (batch, steps))
            return self.calls.value.decode(module, jnp.zeros_like(positions), positions, inputs)

        return as_arrays(self.framework.allocate(decode, batch, length))

    def _changing_arrays(self, own: Any, batch: int, inputs: dict[str, Any]) -> list[Any]:
        """Lists the arrays of the module's cache that a step writes to."""
        changing: list[Any] = []

        def step(own: Any) -> None:
            zeros = jnp.zeros((batch, 1), jnp.int32)
            _, new = self._decode(zeros, zeros, inputs, jax.tree.map(lambda x: x, own))
            parts = (jax.tree.leaves(x, is_leaf=is_node) for x in (own, new))
            pairs = zip(*parts, strict=True)
            changing.extend(old for old, new in pairs if not (is_node(old) or old is new))

        jax.eval_shape(step, own)
        return changing

    def _uncached(self) -> Uncached:
        def last_logits(tokens: Array, lengths: Array, inputs: dict[str, Any]) -> Array:
            positions = jnp.broadcast_to(arange(tokens.shape[1], 2), tokens.shape)
            positions = jnp.where(positions < lengths[:, None], positions, 0)
            logits = self.framework.run(
                lambda module: self.calls.value.decode(module, tokens, positions, inputs)
            )
            return take(logits, lengths[:, None] - 1)[:, 0]

        return Uncached(last_logits, self.traits)


def adapt(framework: Framework, calls: Calls, traits: Traits, prefill_chunk: int) -> Model:
    """Returns the model. `traits` holds what the user has said, and the rest is found here."""
    if traits.start_id is not None and calls.encoder is None:
        raise ValueError("start_id goes with encode: an encoder-decoder module needs both.")
    module = framework.example()
    calls.check(module)
    traits = dataclasses.replace(
        traits,
        tokens_per_call=checks.size("prefill_chunk", prefill_chunk),
        takes_source=calls.takes_source(module),
        masks_source=calls.masks_source(module),
        pads_source=calls.is_given_masks(module),
    )
    model = ModuleModel(framework, Constant(calls), traits)
    if not traits.takes_source:  # So that a module that cannot be called is refused at once.
        jax.eval_shape(lambda model: model._allocate(2, 2, {}), model)
    return model if framework.is_plain() and model.calls.is_plain else Retraced.of(model)


def _map_kv(fn: Callable[[KVCache], KVCache], cache: Any) -> Any:
    return jax.tree.map(lambda x: fn(x) if isinstance(x, KVCache) else x, cache, is_leaf=is_node)
