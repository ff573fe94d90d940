"""The built-in models' side of the model protocol."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.kv_cache import KVCache, SourceCache
from jaxbeam.cache.node import CacheNode
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.models.architecture import Architecture
from jaxbeam.models.blocks import Decoder, Encoder
from jaxbeam.models.products import project_logits, select_outputs


class _Source(CacheNode):
    """What the decoder needs of the encoder's output."""

    batch_axis = 0
    mixes_lengths = True

    layers: tuple[SourceCache, ...] = ()
    mask: Array | None = None  # [B, S]


class _Cache(PyTree):
    """Nothing in it is tiled or moved for beams."""

    past: KVCache
    source: _Source


class Transformer(Model):
    """A decoder-only or encoder-decoder transformer.

    An encoder-decoder returns the extra "attention": its last layer's first head, which is also
    what CTranslate2 reports and penalises.
    """

    params: dict[str, Any]
    arch: Architecture = static()
    traits: Traits = static()
    shortlist: Array | None = None

    def init_cache(self, batch: int, length: int, source: Any) -> _Cache:
        arch, dtype = self.arch, self.params["embedding"].dtype
        sizes: Any = {"heads": arch.num_kv_heads, "depth": arch.head_dim, "layers": arch.num_layers}
        # It starts empty: the search makes room for the prompt, and for more as beams need it.
        past = KVCache.create(batch=batch, length=0, dtype=dtype, window=arch.window, **sizes)
        if not arch.encoder_layers:
            return _Cache(past, _Source())
        if not isinstance(source, Tokens):
            raise TypeError("This model's source must be token ids: lists, or an array [B, S].")
        encoded = Encoder(arch).apply(
            {"params": self.params["encoder"]}, self._embed(source.ids), source.mask
        )
        layers = Decoder(arch).apply(
            {"params": self.params["decoder"]}, encoded, method="read_source"
        )
        return _Cache(past, _Source(jax.tree.map(lambda x: x.astype(dtype), layers), source.mask))

    def extend(self, tokens: Array, cache: _Cache) -> tuple[Output, _Cache]:
        return self._decode(tokens, cache)

    def prefill(self, prompt: Tokens, cache: _Cache) -> tuple[Output, _Cache]:
        output, cache = self._decode(prompt.ids, cache, only=prompt.lengths[:, None] - 1)
        return output, cache.replace(past=cache.past.truncate(prompt.lengths))

    def with_shortlist(self, ids: Array) -> Model:
        head = select_outputs(self.params["head"], ids)
        # These weights are new in every call, and baking them would compile every time.
        traits = dataclasses.replace(self.traits, bake_weights=False)
        return self.replace(params=self.params | {"head": head}, shortlist=ids, traits=traits)

    def __repr__(self) -> str:
        dtype = "int8" if "scale" in self.params["head"] else self.params["embedding"].dtype
        sizes = f"num_layers={self.arch.num_layers}, d_model={self.arch.d_model}"
        return f"Transformer({sizes}, dtype={dtype})"

    def _embed(self, tokens: Array) -> Array:
        return self.params["embedding"].at[tokens].get(mode="clip").astype(jnp.float32)

    def _decode(
        self, tokens: Array, cache: _Cache, only: Array | None = None
    ) -> tuple[Output, _Cache]:
        inputs = (self._embed(tokens), cache.past, cache.source.layers, cache.source.mask, only)
        decoded: Any = Decoder(self.arch).apply({"params": self.params["decoder"]}, *inputs)
        hidden, past, extras = decoded
        logits = project_logits(hidden, self.params["head"])
        if self.shortlist is not None:
            nothing = jnp.full((*logits.shape[:2], self.arch.vocab_size), -jnp.inf, logits.dtype)
            logits = nothing.at[..., self.shortlist].set(logits, mode="drop")
        return Output(logits, extras), cache.replace(past=past)
