"""The built-in models' side of the model protocol."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.kv_cache import KVCache, SourceCache
from jaxbeam.cache.node import CacheNode
from jaxbeam.cache.paged_cache import PagedCache, PagedSource
from jaxbeam.core.arrays import where
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.models.architecture import Architecture
from jaxbeam.models.blocks import Decoder, Encoder, Past
from jaxbeam.models.pieces import Piece, Pieces
from jaxbeam.models.products import baked, project_logits, select_outputs


class _Source(CacheNode):
    """What the decoder needs of the encoder's output, where there are no pages."""

    batch_axis = 0
    mixes_lengths = True

    layers: tuple[SourceCache, ...]
    mask: Array  # [B, S]

    def attend(self, layer: int, queries: Array) -> tuple[Array, Array]:
        return self.layers[layer].attend(queries, self.mask[:, None, None, None])


class _Cache(PyTree):
    """Nothing in it is tiled or moved for beams."""

    past: Past
    source: _Source | PagedSource | None


class Transformer(Model):
    """A decoder-only or encoder-decoder transformer.

    An encoder-decoder returns the extra "attention": its last layer's first head, which is also
    what CTranslate2 reports and penalises.
    """

    params: dict[str, Any]
    arch: Architecture = static()
    traits: Traits = static()
    dtype: str = static()  # as given to `load`
    shortlist: Array | None = None
    paged_beams: int = static(default=0)

    def init_cache(self, batch: int, length: int, source: Any) -> _Cache:
        arch, dtype = self.arch, jnp.float32 if self.dtype == "float32" else jnp.bfloat16
        sizes: Any = {"heads": arch.num_kv_heads, "depth": arch.head_dim, "layers": arch.num_layers}
        sizes |= {"batch": batch, "dtype": dtype, "window": arch.window}
        # It starts empty: the search makes room for the prompt, and for more as beams need it.
        past = (
            PagedCache.create(num_beams=self.paged_beams, **sizes)
            if self.traits.paged
            else KVCache.create(length=0, **sizes)
        )
        return _Cache(past, self._encode(source, dtype) if arch.encoder_layers else None)

    def extend(self, tokens: Array, cache: _Cache) -> tuple[Output, _Cache]:
        hidden, cache, extras = self._decode(tokens, cache)
        return Output(self._logits(hidden), extras), cache

    def prefill(self, prompt: Tokens, cache: _Cache) -> tuple[Output | None, _Cache]:
        def read(piece: Piece, carry: tuple[Array, _Cache]) -> tuple[Array, _Cache]:
            last = prompt.lengths[:, None] - 1 - piece.start
            hidden, cache, _ = self._decode(piece.of(prompt.ids), carry[1], only=last)
            return where(last >= 0, hidden, carry[0]), cache

        hidden = jnp.zeros((len(prompt.ids), 1, self.arch.d_model), jnp.float32)
        hidden, cache = self._pieces(prompt).fold(read, (hidden, cache))
        output = Output(self._logits(hidden)) if self.traits.predicts else None
        return output, cache.replace(past=cache.past.truncate(prompt.lengths))

    def with_pages(self, num_beams: int) -> Model:
        return self.replace(
            paged_beams=num_beams, traits=dataclasses.replace(self.traits, paged=True)
        )

    def with_shortlist(self, ids: Array) -> Model:
        head = select_outputs(self.params["head"], ids)
        # These weights are new in every call, and baking them would compile every time.
        traits = dataclasses.replace(self.traits, bake_weights=False)
        return self.replace(params=self.params | {"head": head}, shortlist=ids, traits=traits)

    def with_constants(self, constant: Callable[..., Array], rows: int) -> Model:
        in_loop = {name: baked(self.params[name], constant, rows) for name in ("decoder", "head")}
        return self.replace(params=self.params | in_loop)

    def __repr__(self) -> str:
        sizes = f"num_layers={self.arch.num_layers}, d_model={self.arch.d_model}"
        return f"Transformer({sizes}, dtype={self.dtype})"

    def _embed(self, tokens: Array) -> Array:
        return self.params["embedding"].at[tokens].get(mode="clip").astype(jnp.float32)

    def _pieces(self, tokens: Tokens) -> Pieces:
        # A loop of unknown length has no gradient, so only a paged model has one.
        batch, width = tokens.ids.shape
        return Pieces(batch, width, tokens.lengths.max() if self.traits.paged else None)

    def _encode(self, source: Any, dtype: Any) -> _Source | PagedSource:
        if not isinstance(source, Tokens):
            raise TypeError("This model's source must be token ids: lists, or an array [B, S].")
        pieces = self._pieces(source)
        encoded = Encoder(self.arch).apply(
            {"params": self.params["encoder"]}, self._embed(source.ids), source.mask, pieces
        )
        layers = Decoder(self.arch).apply(
            {"params": self.params["decoder"]}, encoded, pieces, method="read_source"
        )
        keys, values = zip(*jax.tree.map(lambda x: x.astype(dtype), layers), strict=True)
        if self.traits.paged:
            return PagedSource.create(keys, values, source.lengths)
        return _Source(tuple(map(SourceCache.create, keys, values)), source.mask)

    def _decode(
        self, tokens: Array, cache: _Cache, only: Array | None = None
    ) -> tuple[Array, _Cache, dict[str, Array]]:
        inputs = (self._embed(tokens), cache.past, cache.source and cache.source.attend, only)
        decoded: Any = Decoder(self.arch).apply({"params": self.params["decoder"]}, *inputs)
        hidden, past, extras = decoded
        return hidden, cache.replace(past=past), extras

    def _logits(self, hidden: Array) -> Array:
        logits = project_logits(hidden, self.params["head"])
        if self.shortlist is None:
            return logits
        nothing = jnp.full((*logits.shape[:2], self.arch.vocab_size), -jnp.inf, logits.dtype)
        return nothing.at[..., self.shortlist].set(logits, mode="drop")
