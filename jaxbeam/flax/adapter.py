"""What the Linen and NNX adapters share."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxbeam.api.closures import from_function
from jaxbeam.core import cache as caches
from jaxbeam.core import checks
from jaxbeam.core.arrays import arange, repeat, take
from jaxbeam.core.kv_cache import KVCache
from jaxbeam.core.model import Model, Output, Prefill, Prompt, Traits, as_arrays, feed_in_lockstep
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.flax.calls import Calls, Method

Use = Callable[[Any], Any]
"""A function of the live module."""


class Framework(PyTree):
    """A module and its weights, behind the few operations that differ between Linen and NNX."""

    def example(self) -> Any:
        """Returns a module whose methods' signatures can be read."""
        raise NotImplementedError

    def run(self, use: Use) -> Any:
        """Uses the module without a cache."""
        raise NotImplementedError

    def allocate(self, use: Use, batch: int, length: int, source_length: int | None) -> Any:
        """Returns the cache before any token. `use(module, t)` calls the decoder on t tokens."""
        raise NotImplementedError

    def run_cached(self, use: Use, cache: Any) -> tuple[Any, Any]:
        """Uses the module with a cache, and returns the new cache too."""
        raise NotImplementedError


class _PerRow(caches.CacheNode):
    """The same for an example's beams: tiled once, never reordered."""

    value: dict[str, Any]

    def expand(self, num_beams: int, steps: int) -> Self:
        return jax.tree.map(lambda x: repeat(x, num_beams), self)


class ModuleModel(Model):
    """A Flax module in decode mode."""

    framework: Framework
    calls: Calls = static()
    chunk: int = static()
    traits: Traits = static()

    def prefill(self, prompt: Prompt, source: Prompt | None, max_length: int) -> tuple[None, Any]:
        size = prompt.tokens.shape[1]
        cache = self._allocate(len(prompt.tokens), max_length, source)
        cache = _map_kv(lambda node: node.emptied(size), cache)
        if self.traits.prefill is Prefill.LOCKSTEP or size == 1:
            return None, feed_in_lockstep(self, prompt, cache, self.chunk)
        # The logits of every prompt position would cost more than one more step, so none are used.
        cache = _map_kv(
            lambda node: node.truncate(prompt.lengths), self.step(prompt.tokens, cache)[1]
        )
        return None, cache | {"position": prompt.lengths}

    def step(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        positions = cache["position"][:, None] + arange(tokens.shape[1], 2)
        logits, own = self.framework.run_cached(
            lambda module: self.calls.decode(module, tokens, positions, cache["source"].value),
            cache["module"],
        )
        return Output(logits, {}), cache | {"module": own, "position": positions[:, -1] + 1}

    def cache_axes(self, cache: Any, batch: int) -> Any:
        source = cache["source"].value.get("source")
        return caches.probe_axes(
            *(self.form(n, None if source is None else source.shape[1]) for n in (2, 3))
        )

    def form(self, batch: int, source_length: int | None) -> Any:
        """Returns the shapes of a cache for two positions."""
        source = None if source_length is None else _any_prompt(batch, source_length)
        return jax.eval_shape(lambda model: model._allocate(batch, 2, source), self)

    def _allocate(self, batch: int, length: int, source: Prompt | None) -> Any:
        inputs = {}
        if source is not None:
            tokens = jnp.where(source.mask, source.tokens, self.traits.pad_id)
            encoded = self.framework.run(
                lambda module: self.calls.encode(module, tokens, source.mask)
            )
            inputs = {"encoded": encoded, "source": tokens, "source_mask": source.mask}

        def use(module: Any, steps: int = length) -> Array:
            positions = jnp.broadcast_to(arange(steps, 2), (batch, steps))
            return self.calls.decode(module, jnp.zeros_like(positions), positions, inputs)

        own = self.framework.allocate(
            use, batch, length, None if source is None else source.tokens.shape[1]
        )
        return as_arrays(
            {"module": own, "position": jnp.zeros(batch, jnp.int32), "source": _PerRow(inputs)}
        )


def adapt(
    framework: Framework,
    *,
    call: Method | None = None,
    encode: Method | None = None,
    start_id: int | None = None,
    eos_id: Any = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
    prefill_chunk: int = 1,
    **keywords: Any,
) -> Model:
    """The keywords of `from_linen` and `from_nnx`.

    The module gets these inputs if its signature names them: `positions` [rows, t], `decode=True`,
    `deterministic=True`, `train=False`, and for an encoder-decoder `source` and `source_mask`
    [rows, S], which may also be called `mask`, `src_mask`, `memory_mask` or `encoder_mask`.

    Args:
        framework: Supplied by the adapter.
        call: The decoder: a method's name, or a function `(module, tokens, ...)`. The default is
            `__call__`, or with `encode` the method `decode`, whose second input is the encoding.
        encode: The encoder: a method's name, or a function `(module, source, ...)`.
        start_id: The decoder's first token. It goes with `encode`.
        eos_id: The default for searches.
        pad_id: Likewise. It also pads the source.
        vocab_size: The real size of a padded vocabulary.
        max_length: The model's context. A search that needs more is refused.
        prefill_chunk: How many prompt tokens the module can take per call. A module whose only
            state is beam-aware attention reads its prompt in one pass without this.
        **keywords: Constants for the module's methods.
    """
    if (encode is None) != (start_id is None):
        raise ValueError("An encoder-decoder module needs both encode and start_id.")
    calls = Calls(call or ("__call__" if encode is None else "decode"), encode, keywords)
    module = framework.example()
    calls.check(module)
    common: dict[str, Any] = {
        "eos_id": eos_id,
        "pad_id": pad_id,
        "vocab_size": vocab_size,
        "max_length": max_length,
    }
    traits = functools.partial(
        Traits.of,
        start_id=start_id,
        masks_source=encode is None or calls.masks_source(module),
        **common,
    )
    model = ModuleModel(framework, calls, checks.size("prefill_chunk", prefill_chunk), traits())

    has_cache, only_kv = _survey(model)
    if has_cache:
        return (
            model.replace(traits=traits(prefill=Prefill.RAGGED, parallel_steps=True))
            if only_kv
            else model
        )
    if encode is not None:
        raise ValueError("The decoder keeps no cache. Build its self-attention with decode=True.")
    return from_function(Partial(_without_cache, model), **common)


def _survey(model: ModuleModel) -> tuple[bool, bool]:
    """Says whether a step changes any state, and whether all that it changes are `KVCache`s."""
    changed: list[Any] = []

    def step(model: ModuleModel, cache: Any) -> None:
        own = model.step(jnp.zeros((2, 1), jnp.int32), jax.tree.map(lambda x: x, cache))[1][
            "module"
        ]
        parts = (jax.tree.leaves(x, is_leaf=caches.is_node) for x in (cache["module"], own))
        changed.extend(
            old
            for old, new in zip(*parts, strict=True)
            if isinstance(old, KVCache) or not (caches.is_node(old) or old is new)
        )

    jax.eval_shape(step, model, model.form(2, None if model.calls.encoder is None else 2))
    return bool(changed), all(map(caches.is_node, changed))


def _without_cache(model: ModuleModel, tokens: Array, lengths: Array) -> Array:
    positions = jnp.broadcast_to(arange(tokens.shape[1], 2), tokens.shape)
    logits = model.framework.run(lambda module: model.calls.decode(module, tokens, positions, {}))
    return take(logits, lengths[:, None] - 1)[:, 0]


def _any_prompt(batch: int, length: int) -> Prompt:
    return Prompt(jnp.zeros((batch, length), jnp.int32), jnp.full(batch, length, jnp.int32))


def _map_kv(fn: Callable[[KVCache], KVCache], cache: Any) -> Any:
    return caches.map_nodes(lambda node: fn(node) if isinstance(node, KVCache) else node, cache)
