"""Whisper's conventions: how a window becomes a search, and how its tokens become segments."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbeam import processors
from jaxbeam.engine import sizing
from jaxbeam.speech.listener import Listener
from jaxbeam.speech.pauses import Window
from jaxbeam.speech.transcripts import Segment
from jaxbeam.text import library, plans
from jaxbeam.text.layers import Values
from jaxbeam.text.parts import Parts

SECONDS_PER_TIMESTAMP = 0.02
_ENOUGH_WINDOWS = 10  # With these, reading their keys takes longer than reading the weights.
_MULTILINGUAL_VOCABULARY = 51865  # The English-only checkpoints have one token less.


class Whisper:
    """A loaded checkpoint.

    Attributes:
        parts: As loaded, but with a model that reads samples.
        rate: The samples per second that it takes.
        seconds: The length of a window.
        windows_at_once: The default `batch_size`.
        languages: The token of each language's code. An English-only checkpoint has none.
    """

    def __init__(self, loaded: Parts) -> None:
        transformers, self._fields = library.transformers(), loaded.generation.fields
        names = transformers.models.whisper.tokenization_whisper
        loaded.checkpoint.path("preprocessor_config.json")  # which must be there
        features = transformers.WhisperFeatureExtractor.from_pretrained(loaded.checkpoint.folder)
        self.rate, self.seconds = features.sampling_rate, features.chunk_length
        self._ids = loaded.tokenizer.inner.get_added_vocab()
        self._codes = names.TO_LANGUAGE_CODE
        self.languages = {
            x: self._ids[f"<|{x}|>"] for x in names.LANGUAGES if f"<|{x}|>" in self._ids
        }
        if not self._fields.get("is_multilingual", loaded.vocab_size >= _MULTILINGUAL_VOCABULARY):
            self.languages = {}
        # The tokens for "no speech", "no timestamps" and the first time follow one another.
        self._no_timestamps = self._ids["<|notimestamps|>"]
        self._no_speech, self.first_time = self._no_timestamps - 1, self._no_timestamps + 1
        listener = Listener(
            loaded.model,
            jnp.asarray(features.mel_filters, jnp.float32),
            jnp.asarray([*self.languages.values()] or [self._no_speech], jnp.int32),
            features.hop_length,
            self._no_speech,
        )
        self.parts = dataclasses.replace(loaded, model=listener)
        config = transformers.WhisperConfig.from_dict(loaded.checkpoint.json("config.json"))
        # A window's keys and values in float32, twice over, since a batch is copied as it grows.
        size = 16 * config.decoder_layers * config.max_source_positions * config.d_model
        self.windows_at_once = min(max(1, sizing.most_cache_bytes() // size), _ENOUGH_WINDOWS)

    def resolved(self, values: Values) -> Values:
        """Returns the settings with a task, and with a language's code unless it is to be found."""
        forced = dict(self._fields.get("forced_decoder_ids") or ())
        by_token = {token: name.strip("<|>") for name, token in self._ids.items()}
        own = {} if not self.languages else {"language": forced.get(1), "task": forced.get(2)}
        asked = {
            name: values[name] or self._fields.get(name) or by_token.get(own.get(name))
            for name in ("language", "task")
        }
        name, task = asked["language"], asked["task"] or "transcribe"
        code = name and self._codes.get(name.lower(), name.lower().strip("<|>"))
        if not self.languages and (code not in (None, "en") or task != "transcribe"):
            raise ValueError("This checkpoint only transcribes English. Use one without '.en'.")
        if self.languages and code is not None and code not in self.languages:
            raise ValueError(
                f"language {name!r} is unknown to this model. Give one of: "
                f"{', '.join(sorted(self.languages))}."
            )
        return values | {"language": code if self.languages else "en", "task": task}

    def prompt(self, values: Values, is_timed: bool) -> list[int]:
        """Returns the decoder's prompt for `resolved` settings."""
        ids = [self._ids["<|startoftranscript|>"]]
        if self.languages:
            ids += [self.languages.get(values["language"], self._no_speech)]
            ids += [self._ids[f"<|{values['task']}|>"]]
        if text := (values["initial_prompt"] or "").strip():
            earlier = self.parts.tokenizer.read(" " + text, False, "initial_prompt")
            if len(earlier) > (most := (self.parts.model.traits.max_length or 0) // 2 - 1):
                raise ValueError(f"initial_prompt has {len(earlier)} tokens; the limit is {most}.")
            ids = [self._ids["<|startofprev|>"], *earlier, *ids]
        return ids if is_timed else [*ids, self._no_timestamps]

    def padded(self, window: Window) -> np.ndarray:
        """Returns the window as the model's source."""
        return np.pad(window.samples, (0, self.rate * self.seconds - len(window.samples)))

    def plan(
        self, windows: Sequence[Window], numbers: Sequence[int], values: Values, is_timed: bool
    ) -> plans.Plan:
        """Returns the search for `windows`. Their `numbers` seed their samples."""
        latest = self._fields.get("max_initial_timestamp_index") or 2**30
        rules = [processors.timestamps(self.first_time, latest_start=latest)] * is_timed
        keywords: Any = {"source": np.stack(list(map(self.padded, windows))), "processors": rules}
        prompts = [self.prompt(values, is_timed)] * len(windows)
        return plans.plan(
            self.parts, values | {"return_extras": True}, prompts, numbers, **keywords
        )

    def language_of(self, token: int) -> str:
        """Returns the code of a language that the model has detected."""
        return next((code for code, own in self.languages.items() if own == token), "en")

    def segments(self, tokens: Sequence[int], window: Window, is_timed: bool) -> list[Segment]:
        """Returns the text between each two times. Where one is missing, the window's serves."""
        found: list[Segment] = []
        start, text = window.start, ""
        for is_time, run in itertools.groupby(tokens, lambda x: is_timed and x >= self.first_time):
            if not is_time:
                text = self.parts.tokenizer.decode(list(run)).strip()
                continue
            end, *later = (min(window.start + self.time_of(x), window.end) for x in run)
            found += [Segment(round(start, 2), round(end, 2), text)] if text else []
            start, text = max([end, *later]), ""
        return found + [Segment(round(start, 2), round(window.end, 2), text)] * bool(text)

    def closed(self, tokens: list[int]) -> list[int]:
        """Returns the tokens up to the last time that ends a segment."""
        is_time = [token >= self.first_time for token in tokens]
        ends = (i + 1 for i in range(1, len(tokens)) if is_time[i] and not is_time[i - 1])
        return tokens[: max(ends, default=0)]

    def time_of(self, token: int) -> float:
        """Returns the second of its window that a timestamp stands for."""
        return (token - self.first_time) * SECONDS_PER_TIMESTAMP
