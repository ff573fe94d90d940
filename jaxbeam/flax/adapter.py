"""What the Linen and NNX adapters share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.adapters.closures import Sequences, Uncached
from jaxbeam.adapters.retraced import Retraced
from jaxbeam.cache.node import PerRow, is_node
from jaxbeam.core import checks
from jaxbeam.core.arrays import arange, as_arrays, take
from jaxbeam.core.dataflow import Dataflow
from jaxbeam.core.model import Model, Output, Tokens, Traits, padded_source
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.flax import passes, state
from jaxbeam.flax.calls import Calls
from jaxbeam.flax.constants import Constant
from jaxbeam.flax.sharing import SeveralPositions
from jaxbeam.flax.state import ModuleCache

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

    def with_spare_key(self, key: Array) -> Self:
        """Returns the module with `key` for the random streams that the user has not given."""
        return self

    def run(self, fn: OnModule, decode: bool) -> Any:
        """Calls `fn` on the module without a cache, in decode mode or else as it was given."""
        raise NotImplementedError

    def allocate(self, fn: OnModule, batch: int, length: int, is_told_to_decode: bool) -> Any:
        """Returns the cache before any token. `fn(module, t)` calls the decoder on t tokens."""
        raise NotImplementedError

    def run_cached(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        """Calls `fn` on the module with a cache, and returns the new cache too."""
        raise NotImplementedError


class _Undecodable(Sequences):
    """The sequences of a module that cannot take one token at a time, and so is left as given."""


class ModuleModel(Model):
    """A Flax module in decode mode. Its cache is `Sequences` if the module keeps none."""

    framework: Framework
    calls: Constant
    traits: Traits = static()

    def init_cache(self, batch: int, length: int, source: Any) -> ModuleCache | Sequences:
        calls: Calls = self.calls.value
        inputs, cause = self._decoder_inputs(source), None
        soft = inputs.get("soft_prompt")
        filled = 0 if soft is None else soft.shape[1]
        if filled and filled + length > (self.traits.max_length or 2**31):
            raise ValueError(
                f"The soft prompt, prompt and max_new_tokens need {filled + length} positions, but "
                f"the model's context holds {self.traits.max_length}."
            )
        try:
            own = {name: x for name, x in inputs.items() if name != "soft_prompt"}
            cache = self._new_cache(batch, filled + length, own)
        except SeveralPositions as error:
            cache, cause = None, error
        counts = cache is not None and cache.is_foreseeable and cache.has_counter
        calls.check_defaults(self.framework.example(), cache is not None, counts)
        if cache is None:
            return self._sequences(batch, length, inputs, cause)
        if soft is None:
            return cache
        cache = cache.replace(module=cache.module.reserve(filled))
        cache = self._read(soft, jnp.full(batch, filled, jnp.int32), cache)
        return cache.replace(module=cache.module.replace(filled=filled))

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        if isinstance(cache, Sequences):
            return self._uncached(cache).extend(tokens, cache)
        logits, cache = passes.extend(self._step, tokens, cache)
        return Output(logits), cache

    def prefill(self, prompt: Tokens, cache: Any) -> tuple[None, Any] | None:
        if isinstance(cache, Sequences):
            return self._uncached(cache).prefill(prompt, cache)
        # The logits of every prompt position would cost more than one more step, so none are used.
        return (None, self._read(prompt.ids, prompt.lengths, cache)) if cache.is_ragged else None

    def _read(self, prompt: Array, lengths: Array, cache: ModuleCache) -> ModuleCache:
        return passes.prefill(self._step, prompt, lengths, cache, self.traits.tokens_per_call)

    def _step(self, x: Array, positions: Array, inputs: Any, own: Any) -> tuple[Array, Any]:
        return self.framework.run_cached(
            lambda module: self.calls.value.decode(module, x, positions, inputs), own
        )

    def _decoder_inputs(self, source: Any) -> dict[str, Any]:
        calls: Calls = self.calls.value
        if source is None:
            if calls.encoder is not None:
                raise ValueError("This model has an encoder: give the search a source.")
            return {}
        inputs = {"source": source}
        if isinstance(source, Tokens):
            inputs = {"source": padded_source(source, self.traits), "source_mask": source.mask}
        elif getattr(source, "ndim", 0) == 2 and jnp.issubdtype(source.dtype, jnp.integer):
            inputs["source_mask"] = jnp.ones(source.shape, jnp.bool_)
        if calls.encoder is not None:
            self._trace(lambda model: model._encode(inputs))
            inputs["encoded"] = self._encode(inputs)
        if calls.embedder is not None:
            inputs["soft_prompt"] = soft = inputs.pop("encoded", inputs["source"])
            if getattr(soft, "ndim", 0) != 3:
                raise ValueError(
                    "With embed, the source, or what encode makes of it, must be embeddings "
                    f"[batch, length, width]; got {jax.tree.map(jnp.shape, soft)}."
                )
        return calls.wanted(self.framework.example(), inputs)

    def _encode(self, inputs: dict[str, Any]) -> Any:
        return self.framework.run(lambda module: self.calls.value.encode(module, inputs), False)

    def _new_cache(self, batch: int, length: int, inputs: dict[str, Any]) -> ModuleCache | None:
        def step(model: Self, own: Any) -> tuple[Any, Array]:
            zeros = jnp.zeros((batch, 1), jnp.int32)
            return model._step(zeros, zeros, inputs, own)[::-1]

        def larger(model: Self) -> Any:
            one_more = jax.tree.map(lambda x: jnp.concatenate([x, x[:1]]), inputs)
            return model._allocate(batch + 1, length, one_more)

        own = self._allocate(batch, length, inputs)
        if not jax.tree.leaves(own):
            return None
        knows_axes = all(map(is_node, jax.tree.leaves(own, is_leaf=is_node)))
        shapes = own if knows_axes else self._trace(larger).shapes
        return state.arrange(own, shapes, batch, inputs, functools.partial(self._trace, step))

    def _allocate(self, batch: int, length: int, inputs: dict[str, Any]) -> Any:
        calls: Calls = self.calls.value

        def decode(module: Any, steps: int = length) -> Array:
            positions = jnp.broadcast_to(arange(steps, 2), (batch, steps))
            return calls.decode(module, jnp.zeros_like(positions), positions, inputs)

        is_told = calls.is_told_to_decode(self.framework.example())
        return as_arrays(self.framework.allocate(decode, batch, length, is_told))

    def _trace(self, fn: Callable[..., Any], *args: Any) -> Dataflow:
        """Traces `fn(self, *args)`, and refuses a result that depends on a key that nobody gave."""

        def with_key(args: Any, key: Array) -> Any:
            return fn(self.replace(framework=self.framework.with_spare_key(key)), *args)

        flow = Dataflow(with_key, args, jax.eval_shape(jax.random.key, 0))
        if flow.needs()[-1]:
            raise ValueError(
                "The module's result depends on random numbers. If that is dropout, turn it off "
                "with the module's own field or keyword. Otherwise pass rngs={name: key} to "
                "from_linen."
            )
        return flow

    def _sequences(self, batch: int, length: int, inputs: Any, cause: Exception | None) -> Any:
        empty = Tokens(jnp.zeros((batch, length), jnp.int32), jnp.zeros(batch, jnp.int32))
        cache = (Sequences if cause is None else _Undecodable)(empty, PerRow(inputs))
        try:
            self._trace(lambda model: model.extend(empty.ids[:, :1], cache)[0])
        except Exception as error:
            if cause is None:
                raise
            raise ValueError(
                f"{cause} If the module puts a soft prompt before its tokens, leave that to the "
                "adapter, with embed=. Or build it with decode=False, to decode without a cache."
            ) from error
        return cache

    def _uncached(self, cache: Sequences) -> Uncached:
        calls: Calls = self.calls.value
        decode = not isinstance(cache, _Undecodable)

        def last_logits(tokens: Array, lengths: Array, inputs: dict[str, Any]) -> Array:
            def forward(module: Any) -> Array:
                x, ends = tokens, lengths[:, None]
                if (soft := inputs.get("soft_prompt")) is not None:
                    x = jnp.concatenate([soft, calls.embed(module, tokens)], axis=1)
                    ends += soft.shape[1]
                positions = jnp.where(arange(x.shape[1], 2) < ends, arange(x.shape[1], 2), 0)
                logits = calls.decode(module, x, positions, inputs | {"decode": decode})
                return take(logits, ends - 1)[:, 0]

            return self.framework.run(forward, decode)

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
        if calls.has_open_inputs(module):
            jax.eval_shape(lambda model: model.init_cache(2, 2, None), model)
        else:
            jax.eval_shape(lambda model: model._allocate(2, 2, {}), model)
    return model if framework.is_plain() and model.calls.is_plain else Retraced.of(model)
