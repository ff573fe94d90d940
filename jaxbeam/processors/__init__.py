"""Processors change the scores of the next token, in the order given.

A number may be an array with one row per example, and a new value never compiles again.
"""

from jaxbeam.core.checks import Bounds
from jaxbeam.processors.automaton import automaton
from jaxbeam.processors.bans import no_repeat_ngram, suppress_sequences, suppress_tokens
from jaxbeam.processors.base import Context, Processor, Tracker, regroupable
from jaxbeam.processors.catalogue import Catalogue, choices
from jaxbeam.processors.endings import favour_ending, force_last_token
from jaxbeam.processors.filters import (
    epsilon_cutoff,
    eta_cutoff,
    min_p,
    top_h,
    top_k,
    top_p,
    typical_p,
)
from jaxbeam.processors.penalties import (
    frequency_penalty,
    logit_bias,
    presence_penalty,
    renormalize,
    repetition_penalty,
    temperature,
)
from jaxbeam.processors.phrases import boost_phrases
from jaxbeam.processors.sequences import sequence_bias
from jaxbeam.processors.timestamps import timestamps

__all__ = [
    "Bounds",
    "Catalogue",
    "Context",
    "Processor",
    "Tracker",
    "automaton",
    "boost_phrases",
    "choices",
    "epsilon_cutoff",
    "eta_cutoff",
    "favour_ending",
    "force_last_token",
    "frequency_penalty",
    "logit_bias",
    "min_p",
    "no_repeat_ngram",
    "presence_penalty",
    "regroupable",
    "renormalize",
    "repetition_penalty",
    "sequence_bias",
    "suppress_sequences",
    "suppress_tokens",
    "temperature",
    "timestamps",
    "top_h",
    "top_k",
    "top_p",
    "typical_p",
]
