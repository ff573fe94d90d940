"""Loads what a pipeline is made of, whether it reads text or speech."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from jaxbeam import models
from jaxbeam.adapters.ensemble import ensemble
from jaxbeam.core.model import Model
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.models.checkpoint import Checkpoint
from jaxbeam.text import generation, keywords, layers, library, settings, steering
from jaxbeam.text.generation import Generation
from jaxbeam.text.layers import Values
from jaxbeam.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Parts:
    """A checkpoint, loaded. `layers` are the config file's settings and those given to `load`."""

    checkpoint: Checkpoint
    model: Model
    tokenizer: Tokenizer
    generation: Generation
    layers: list[Values]

    @functools.cached_property
    def vocabulary(self) -> steering.Vocabulary:
        inner, codes = self.tokenizer.inner, self.tokenizer.language_ids.values()
        eos_ids = self.model.traits.eos_id
        return steering.Vocabulary(inner, self.vocab_size, eos_ids, control_ids=codes)

    @functools.cached_property
    def prompt_cache(self) -> PromptCache:
        """The keys of the latest chats."""
        return PromptCache()

    @property
    def vocab_size(self) -> int:
        return self.model.traits.vocab_size or len(self.tokenizer.inner)

    def settings(self, *overrides: Mapping[str, Any]) -> Values:
        """Returns every setting, with these layers on top: a call's, and then one input's."""
        for layer in overrides:
            if fixed := sorted(layer.keys() & settings.LOADING.keys()):
                raise TypeError(f"Give {', '.join(fixed)} to Pipeline.load, not to a call.")
        values = layers.resolve(self.generation.settings, *self.layers, *map(_checked, overrides))
        keywords.check_size(values)
        return values


def load(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Parts:
    """Loads the checkpoint that a TOML file and the `overrides` name."""
    given = [{} if config is None else layers.read_config(config), _checked(overrides)]
    values = layers.resolve(*given)
    keywords.check_size(values)
    checkpoint = Checkpoint(values["model"], revision=values["revision"])
    read = functools.cache(lambda: generation.read(checkpoint, values["generation_config"]))
    if not any(checkpoint.folder.glob("*.safetensors")):
        read()  # What it refuses is refused before the weights download.

    def weights(source: Checkpoint) -> Model:
        return models.load(source, values["dtype"], bake_weights=values["bake_weights"])

    with concurrent.futures.ThreadPoolExecutor(1) as beside:
        beside.submit(library.transformers)
        model = weights(checkpoint)
    tokenizer = Tokenizer(checkpoint)
    if values["fuse"] is not None:
        other, share = Checkpoint(values["fuse"]), values["fuse_weight"]
        if not tokenizer.spells_like(Tokenizer(other), model.traits.vocab_size):
            raise ValueError(
                f"fuse needs a checkpoint with the same vocabulary, and {other.name!r} has another."
            )
        model = ensemble([model, weights(other)], [1 - share, share])
    return Parts(checkpoint, model, tokenizer, read(), given)


def _checked(overrides: Mapping[str, Any]) -> Values:
    objects = [
        name
        for name in ("rule", "brevity_penalty")
        if not isinstance(overrides.get(name), str | float | int | None)
    ]
    return layers.checked(overrides, also=[*keywords.NATIVE, *objects])
