"""The built-in models' side of the model protocol."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.attention import capped
from jaxbeam.cache.kv_cache import KVCache
from jaxbeam.cache.paged_cache import PagedCache
from jaxbeam.core.arrays import where
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.models.decoder import Past, decode, widest_window
from jaxbeam.models.pieces import Piece, Pieces
from jaxbeam.models.products import baked, embed, project_logits, select_outputs
from jaxbeam.models.sources import Source, read_source


class _Cache(PyTree):
    """Nothing in it is tiled or moved for beams."""

    past: Past
    source: Source | None


class Transformer(Model):
    """A decoder-only or encoder-decoder transformer, as `load` returns it.

    With a source of tokens it returns the extra "attention": its last layer's first head, which is
    also what CTranslate2 reports and penalises.
    """

    params: dict[str, Any]  # the parts of its `Blueprint`, by name
    traits: Traits = static()
    dtype: str = static()  # as given to `load`
    output_scale: float = static(default=1.0)
    logit_cap: float | None = static(default=None)
    attention_window: int | None = static(default=None)
    shortlist: Array | None = None
    paged_beams: int = static(default=0)

    def init_cache(self, batch: int, length: int, source: Any) -> _Cache:
        decoder = self.params["decoder"]
        block = decoder.layers[0].attention
        dtype = jnp.float32 if self.dtype == "float32" else jnp.bfloat16
        window = min(filter(None, (self.attention_window, widest_window(decoder))), default=None)
        sizes: Any = {"heads": block.num_kv_heads, "depth": block.head_dim, "window": window}
        sizes |= {"batch": batch, "dtype": dtype, "layers": len(decoder.layers)}
        # It starts empty: the search makes room for the prompt, and for more as beams need it.
        past = (
            PagedCache.create(num_beams=self.paged_beams, **sizes)
            if self.traits.paged
            else KVCache.create(length=0, **sizes)
        )
        if "encoder" not in self.params:
            return _Cache(past, None)
        return _Cache(past, read_source(self.params, source, dtype, self.traits.paged))

    def extend(self, tokens: Array, cache: _Cache) -> tuple[Output, _Cache]:
        hidden, cache, extras = self._decode(tokens, cache)
        return Output(self._logits(hidden), extras), cache

    def prefill(self, prompt: Tokens, cache: _Cache) -> tuple[Output | None, _Cache]:
        """A paged cache may already hold each prompt's first tokens, read at the same shapes.

        Whole pieces of them are then kept, and the result is that of reading everything, to the
        bit. The last token is always read.
        """
        batch, width = prompt.ids.shape
        pieces, first = Pieces(width, width), jnp.int32(0)
        if self.traits.paged:  # Only then, since a loop of unknown length has no gradient.
            pieces = Pieces.skipping_padding(batch, width, prompt.lengths.max())
            first = jnp.minimum(cache.past.lengths, prompt.lengths - 1).min().clip(0) // pieces.size
            cache = cache.replace(past=cache.past.truncate(jnp.full(batch, first * pieces.size)))

        def read(piece: Piece, carry: tuple[Array, Past]) -> tuple[Array, Past]:
            last, so_far = prompt.lengths[:, None] - 1 - piece.start, cache.replace(past=carry[1])
            hidden, after, _ = self._decode(piece.of(prompt.ids), so_far, only=last)
            return where(last >= 0, hidden, carry[0]), after.past

        hidden = jnp.zeros((batch, 1, self.params["embedding"].shape[1]), jnp.float32)
        hidden, past = pieces.fold(read, (hidden, cache.past), first)
        output = Output(self._logits(hidden)) if self.traits.predicts else None
        return output, cache.replace(past=past.truncate(prompt.lengths))

    def resume(self, prompt: Tokens, cache: _Cache, shared: Array) -> tuple[Output | None, _Cache]:
        return self.prefill(prompt, cache.replace(past=cache.past.truncate(shared)))

    def with_pages(self, num_beams: int) -> Model:
        traits = dataclasses.replace(self.traits, paged=True, resumes="encoder" not in self.params)
        return self.replace(paged_beams=num_beams, traits=traits)

    def with_shortlist(self, ids: Array) -> Model:
        head = select_outputs(self.params["head"], ids)
        # These weights are new in every call, and baking them would compile every time.
        traits = dataclasses.replace(self.traits, bake_weights=False)
        return self.replace(params=self.params | {"head": head}, shortlist=ids, traits=traits)

    def with_constants(self, constant: Callable[..., Array], rows: int) -> Model:
        in_loop = {name: baked(self.params[name], constant, rows) for name in ("decoder", "head")}
        return self.replace(params=self.params | in_loop)

    def __repr__(self) -> str:
        layers, d_model = len(self.params["decoder"].layers), self.params["embedding"].shape[1]
        return f"Transformer(num_layers={layers}, d_model={d_model}, dtype={self.dtype})"

    def _decode(
        self, tokens: Array, cache: _Cache, only: Array | None = None
    ) -> tuple[Array, _Cache, dict[str, Array]]:
        embedded = embed(self.params["embedding"], tokens)
        source = cache.source.attend if cache.source else None
        hidden, past, extras = decode(
            self.params["decoder"], tokens, embedded, cache.past, source, only
        )
        return hidden, cache.replace(past=past), extras

    def _logits(self, hidden: Array) -> Array:
        logits = project_logits(hidden * self.output_scale, self.params["head"])
        logits = capped(logits, self.logit_cap)
        if self.shortlist is None:
            return logits
        nothing = jnp.full((*logits.shape[:2], self.traits.vocab_size), -jnp.inf, logits.dtype)
        return nothing.at[..., self.shortlist].set(logits, mode="drop")
