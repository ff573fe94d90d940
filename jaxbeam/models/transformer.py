"""The built-in models' side of the model protocol."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core.cache import SHARED
from jaxbeam.core.kv_cache import KVCache, SourceCache
from jaxbeam.core.model import Model, Output, Prompt, Traits, spread_logits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.models.architecture import Architecture
from jaxbeam.models.blocks import Decoder, Encoder
from jaxbeam.models.products import project_logits, select_outputs


class Cache(PyTree):
    """Nothing in it is tiled or moved for beams."""

    past: KVCache
    sources: tuple[SourceCache, ...] = ()
    source_mask: Array | None = None  # [B, S]


class Transformer(Model):
    """A decoder-only or encoder-decoder transformer.

    An encoder-decoder returns the extra "attention": its last layer's first head, which is also
    what CTranslate2 reports and penalises.
    """

    params: dict[str, Any]
    arch: Architecture = static()
    traits: Traits = static()
    shortlist: Array | None = None

    def prefill(
        self, prompt: Prompt, source: Prompt | None, max_length: int
    ) -> tuple[Output | None, Cache]:
        arch, (batch, length) = self.arch, prompt.tokens.shape
        sizes: Any = {"heads": arch.key_heads, "depth": arch.depth, "layers": arch.layers}
        sizes["dtype"] = self.params["embedding"].dtype
        cache = Cache(KVCache.create(batch=batch, length=length, window=arch.window, **sizes))
        if source is None:
            output, cache = self._decode(prompt.tokens, cache, only=prompt.lengths[:, None] - 1)
            return output, cache.replace(past=cache.past.truncate(prompt.lengths))
        encoded = Encoder(arch).apply(
            {"params": self.params["encoder"]}, self._embed(source.tokens), source.mask
        )
        sources: Any = Decoder(arch).apply(
            {"params": self.params["decoder"]}, encoded, method="read_source"
        )
        sources = jax.tree.map(lambda x: x.astype(sizes["dtype"]), sources)
        return None, cache.replace(sources=sources, source_mask=source.mask)

    def step(self, tokens: Array, cache: Cache) -> tuple[Output, Cache]:
        return self._decode(tokens, cache)

    def cache_axes(self, cache: Any, batch: int) -> Any:
        return SHARED

    def with_shortlist(self, ids: Array) -> Model:
        head = select_outputs(self.params["head"], ids)
        # These weights are new in every call, and baking them would compile every time.
        traits = dataclasses.replace(self.traits, bake_weights=False)
        return self.replace(params=self.params | {"head": head}, shortlist=ids, traits=traits)

    def __repr__(self) -> str:
        dtype = "int8" if "scale" in self.params["head"] else self.params["embedding"].dtype
        return f"Transformer(layers={self.arch.layers}, width={self.arch.width}, dtype={dtype})"

    def _embed(self, tokens: Array) -> Array:
        return self.params["embedding"].at[tokens].get(mode="clip").astype(jnp.float32)

    def _decode(
        self, tokens: Array, cache: Cache, only: Array | None = None
    ) -> tuple[Output, Cache]:
        inputs = (self._embed(tokens), cache.past, cache.sources, cache.source_mask, only)
        decoded: Any = Decoder(self.arch).apply({"params": self.params["decoder"]}, *inputs)
        hidden, past, extras = decoded
        logits = project_logits(hidden, self.params["head"])
        if self.shortlist is not None:
            logits = spread_logits(logits, self.shortlist, self.arch.vocab_size)
        return Output(logits, extras), cache.replace(past=past)
