"""Processors change the scores of the next token, in the order given.

A number may be an array with one row per example, and a new value never compiles again.
"""

from jaxbeam.core.checks import Bounds
from jaxbeam.processors.automaton import automaton
from jaxbeam.processors.bans import no_repeat_ngram, suppress_sequences, suppress_tokens
from jaxbeam.processors.base import Context, Processor, Tracker, regroupable
from jaxbeam.processors.catalogue import Catalogue, choices
from jaxbeam.processors.filters import min_p, top_k, top_p
from jaxbeam.processors.penalties import (
    frequency_penalty,
    logit_bias,
    presence_penalty,
    repetition_penalty,
    temperature,
)
from jaxbeam.processors.phrases import boost_phrases

__all__ = [
    "Bounds",
    "Catalogue",
    "Context",
    "Processor",
    "Tracker",
    "automaton",
    "boost_phrases",
    "choices",
    "frequency_penalty",
    "logit_bias",
    "min_p",
    "no_repeat_ngram",
    "presence_penalty",
    "regroupable",
    "repetition_penalty",
    "suppress_sequences",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
]
