"""Beam search, greedy search and sampling for JAX, in one compiled loop."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names are imported on first use: `jaxbeam --help` then needs no JAX, and a search needs no Flax.
if TYPE_CHECKING:
    from jaxbeam import linen as linen
    from jaxbeam import models as models
    from jaxbeam import nnx as nnx
    from jaxbeam import plot as plot
    from jaxbeam import speech as speech
    from jaxbeam._exports import *  # noqa: F403
    from jaxbeam.text.pipeline import Pipeline as Pipeline


def __getattr__(name: str) -> Any:
    if name in ("linen", "models", "nnx", "plot", "speech"):
        return importlib.import_module(f"jaxbeam.{name}")
    if name == "Pipeline":
        return importlib.import_module("jaxbeam.text.pipeline").Pipeline
    if name == "__all__" or not name.startswith("_"):
        exports = importlib.import_module("jaxbeam._exports")
        globals().update({name: getattr(exports, name) for name in exports.__all__})
        # Without what needs an extra or NNX, so that `import *` works on any install.
        globals()["__all__"] = [*exports.__all__, "linen"]
    if name not in globals():
        raise AttributeError(f"module 'jaxbeam' has no attribute {name!r}")
    return globals()[name]


def __dir__() -> list[str]:
    has_extra = all(map(importlib.util.find_spec, ("safetensors", "transformers", "av")))
    return [*__getattr__("__all__"), *(["Pipeline", "models"] if has_extra else []), "__version__"]
