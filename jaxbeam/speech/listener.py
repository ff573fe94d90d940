"""Whisper as a model of samples that also tells their language, and whether anyone speaks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.cache.node import SHARED
from jaxbeam.cache.tree import Cache
from jaxbeam.core.arrays import repeat
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import static

_DYNAMIC_RANGE = 8.0  # in powers of ten


class Listener(Model):
    """Its source is samples [B, time]. Both judgements share the search's pass of the encoder.

    In a prompt, `no_speech_id` stands for the likeliest language. The extras are that "language",
    its "certainty", and the probability of "no_speech".
    """

    whisper: Model
    mel_filters: Array  # [frequencies, mels]
    language_ids: Array  # [languages]
    hop: int = static()
    no_speech_id: int = static()

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return dataclasses.replace(self.whisper.traits, resumes=False)

    def init_cache(self, batch: int, length: int, source: Array) -> tuple[Any, dict[str, Array]]:
        cache = self.whisper.init_cache(batch, length, log_mel(source, self.mel_filters, self.hop))
        scratch = Cache.of(cache, self.whisper.cache_axes(cache), batch).reserve(1).value
        start = jnp.full((batch, 1), self.traits.start_id or 0, jnp.int32)
        logits = self.whisper.extend(start, scratch)[0].logits[:, 0].astype(jnp.float32)
        languages = jax.nn.softmax(logits[:, self.language_ids])
        return cache, {
            "language": self.language_ids[languages.argmax(1)],
            "certainty": languages.max(1),
            "no_speech": jax.nn.softmax(logits)[:, self.no_speech_id],
        }

    def prefill(self, prompt: Tokens, cache: Any) -> tuple[None, Any]:
        inner, heard = cache
        ids = jnp.where(prompt.ids == self.no_speech_id, heard["language"][:, None], prompt.ids)
        filled = self.whisper.prefill(prompt.replace(ids=ids), inner)
        assert filled is not None
        return None, (filled[1], heard)

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        inner, heard = cache
        output, inner = self.whisper.extend(tokens, inner)
        extras = {
            name: jnp.broadcast_to(repeat(x, len(tokens) // len(x))[:, None], tokens.shape)
            for name, x in heard.items()
        }
        return Output(output.logits, extras), (inner, heard)

    def cache_axes(self, cache: Any) -> Any:
        return self.whisper.cache_axes(cache[0]), SHARED

    def with_pages(self, num_beams: int) -> Model:
        return self.replace(whisper=self.whisper.with_pages(num_beams))

    def with_constants(self, constant: Callable[..., Array], rows: int) -> Model:
        return self.replace(whisper=self.whisper.with_constants(constant, rows))


def log_mel(samples: Array, filters: Array, hop: int) -> Array:
    """Returns Whisper's features [B, mels, time / hop].

    transformers gives the same, but without torch it loops over the frames in Python.
    """
    size, count = 2 * (len(filters) - 1), samples.shape[1] // hop
    hops_per_frame = -(-size // hop)
    padded = jnp.pad(samples, [(0, 0), (size // 2, hops_per_frame * hop)], "reflect")
    hops = padded[:, : (count + hops_per_frame) * hop].reshape(len(samples), -1, hop)
    frames = jnp.concatenate([hops[:, i : i + count] for i in range(hops_per_frame)], -1)
    window = np.hanning(size + 1)[None, None, :-1].astype(np.float32)
    spectrum = jnp.fft.rfft(frames[..., :size] * window)
    power = spectrum.real**2 + spectrum.imag**2
    mels = jnp.einsum("btf,fm->bmt", power, filters, precision="highest")
    logs = jnp.log10(jnp.maximum(mels, 1e-10))
    return jnp.maximum(logs, logs.max((1, 2), keepdims=True) - _DYNAMIC_RANGE) / 4 + 1
