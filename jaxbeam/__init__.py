"""Beam search, greedy search and sampling for JAX, in one compiled loop."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use: `jaxbeam --help` then needs no JAX, and a search needs no Flax.
_HOMES = {
    "api.callback": ["TokenEvent"],
    "api.checker": ["CacheMismatch", "check_model"],
    "api.closures": ["from_closure", "from_function"],
    "api.ensemble": ["ensemble"],
    "api.options": ["Options"],
    "api.streaming": ["Update"],
    "api.searches": ["alternatives", "beam_search", "greedy", "sample", "score"],
    "api.stepping": ["backtrack", "beam_step"],
    "axlearn.decoder": ["DecodingLayer"],
    "axlearn.decoding": ["BeamSearchOutputs", "beam_search_decode", "sample_decode"],
    "core.brevity": ["BrevityPenaltyFn", "brevity_penalty_fn"],
    "core.cache": ["SHARED", "CacheNode"],
    "core.kv_cache": ["KVCache"],
    "core.model": ["Model"],
    "core.result": ["Result", "Status"],
    "flax.linen_adapter": ["from_linen"],
    "flax": ["from_nnx"],
    "text.pipeline": ["Pipeline"],
}
_MODULES = {
    "axlearn": "axlearn",
    "linen": "flax.linen",
    "models": "models",
    "nnx": "flax.nnx",
    "plot": "plot",
    "processors": "processors",
    "rules": "rules",
}
# Without what needs an extra or NNX, so that `import *` and `help` work on any install.
__all__ = sorted({"axlearn", "linen", "processors", "rules"}.union(*_HOMES.values()) - {"Pipeline"})

if TYPE_CHECKING:
    from jaxbeam import axlearn as axlearn
    from jaxbeam import models as models
    from jaxbeam import plot as plot
    from jaxbeam import processors as processors
    from jaxbeam import rules as rules
    from jaxbeam.api.callback import TokenEvent as TokenEvent
    from jaxbeam.api.checker import CacheMismatch as CacheMismatch
    from jaxbeam.api.checker import check_model as check_model
    from jaxbeam.api.closures import from_closure as from_closure
    from jaxbeam.api.closures import from_function as from_function
    from jaxbeam.api.ensemble import ensemble as ensemble
    from jaxbeam.api.options import Options as Options
    from jaxbeam.api.searches import alternatives as alternatives
    from jaxbeam.api.searches import beam_search as beam_search
    from jaxbeam.api.searches import greedy as greedy
    from jaxbeam.api.searches import sample as sample
    from jaxbeam.api.searches import score as score
    from jaxbeam.api.stepping import backtrack as backtrack
    from jaxbeam.api.stepping import beam_step as beam_step
    from jaxbeam.api.streaming import Update as Update
    from jaxbeam.axlearn.decoder import DecodingLayer as DecodingLayer
    from jaxbeam.axlearn.decoding import BeamSearchOutputs as BeamSearchOutputs
    from jaxbeam.axlearn.decoding import beam_search_decode as beam_search_decode
    from jaxbeam.axlearn.decoding import sample_decode as sample_decode
    from jaxbeam.core.brevity import BrevityPenaltyFn as BrevityPenaltyFn
    from jaxbeam.core.brevity import brevity_penalty_fn as brevity_penalty_fn
    from jaxbeam.core.cache import SHARED as SHARED
    from jaxbeam.core.cache import CacheNode as CacheNode
    from jaxbeam.core.kv_cache import KVCache as KVCache
    from jaxbeam.core.model import Model as Model
    from jaxbeam.core.result import Result as Result
    from jaxbeam.core.result import Status as Status
    from jaxbeam.flax import from_nnx as from_nnx
    from jaxbeam.flax import linen as linen
    from jaxbeam.flax import nnx as nnx
    from jaxbeam.flax.linen_adapter import from_linen as from_linen
    from jaxbeam.text.pipeline import Pipeline as Pipeline


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxbeam.{_MODULES[name]}")
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(f"jaxbeam.{home}"), name)
            return value
    raise AttributeError(f"module 'jaxbeam' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
