"""The public names that need only JAX."""

from jaxbeam import axlearn, processors, rules
from jaxbeam.adapters.closures import from_closure, from_function
from jaxbeam.adapters.ensemble import ensemble
from jaxbeam.adapters.explicit import Step, from_apply
from jaxbeam.api.engine import Engine, EngineUpdate
from jaxbeam.api.model_check import CacheMismatch, check_model
from jaxbeam.api.options import Options
from jaxbeam.api.running import Update
from jaxbeam.api.scoring import score
from jaxbeam.api.searches import alternatives, beam_search, decode, greedy, sample
from jaxbeam.api.stepping import backtrack, beam_step
from jaxbeam.axlearn.decoder import DecodingLayer
from jaxbeam.axlearn.decoding import BeamSearchOutputs, beam_search_decode, sample_decode
from jaxbeam.cache.kv_cache import Claim, KVCache, SourceCache
from jaxbeam.cache.node import SHARED, CacheNode
from jaxbeam.cache.paged_cache import PagedCache, PagedSource
from jaxbeam.core.brevity import BrevityPenaltyFn, brevity_penalty_fn
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import PyTree, per_example, static
from jaxbeam.core.result import Result, SearchTree, Status
from jaxbeam.core.topk import Scores
from jaxbeam.engine.callback import TokenEvent
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.flax import from_linen, from_nnx
from jaxbeam.search.rule import Pool, Rule
from jaxbeam.search.strategy import Beams, Frontier, Strategy

__all__ = [
    "SHARED",
    "BeamSearchOutputs",
    "Beams",
    "BrevityPenaltyFn",
    "CacheMismatch",
    "CacheNode",
    "Claim",
    "DecodingLayer",
    "Engine",
    "EngineUpdate",
    "Frontier",
    "KVCache",
    "Model",
    "Options",
    "Output",
    "PagedCache",
    "PagedSource",
    "Pool",
    "PromptCache",
    "PyTree",
    "Result",
    "Rule",
    "Scores",
    "SearchTree",
    "SourceCache",
    "Status",
    "Step",
    "Strategy",
    "TokenEvent",
    "Tokens",
    "Traits",
    "Update",
    "alternatives",
    "axlearn",
    "backtrack",
    "beam_search",
    "beam_search_decode",
    "beam_step",
    "brevity_penalty_fn",
    "check_model",
    "decode",
    "ensemble",
    "from_apply",
    "from_closure",
    "from_function",
    "from_linen",
    "from_nnx",
    "greedy",
    "per_example",
    "processors",
    "rules",
    "sample",
    "sample_decode",
    "score",
    "static",
]
