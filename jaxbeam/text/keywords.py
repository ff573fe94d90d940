"""Turns resolved settings into the keywords and processors of a search."""

import secrets
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbeam import processors, rules
from jaxbeam.api import searches
from jaxbeam.api.options import EosIds, IdLists, Loop, Options, Processors
from jaxbeam.api.running import SearchFunction
from jaxbeam.engine.callback import Listener
from jaxbeam.text.layers import Values
from jaxbeam.text.settings import SAMPLING, SETTINGS, Decoding, Loading


class Keywords(Decoding, total=False):
    """The settings of a call, and the keywords that it passes on to the search as they are."""

    processors: Processors
    eos_id: EosIds
    pad_id: int
    stop_sequences: Sequence[Sequence[int]]
    required_phrases: Sequence[IdLists]
    shortlist: Sequence[int]
    prng_key: jax.Array
    callback: Listener
    return_eos: bool
    return_prefix: bool
    return_extras: bool
    return_tree: bool
    output_length: int
    loop: Loop


class LoadKeywords(Keywords, Loading, total=False):
    """The keywords of `Pipeline.load`."""


NATIVE = (Options.__annotations__.keys() | Keywords.__annotations__.keys()) - SETTINGS.keys()

MOST_BEAMS = 4096
MOST_BEAM_TOKENS = 2**18
MOST_BEAM_PAIRS = 2**26

SEARCHES: dict[str, SearchFunction[...]] = {
    "beam": searches.beam_search,
    "beam-sample": searches.beam_search,
    "greedy": searches.greedy,
    "sample": searches.sample,
    "distinct": searches.sample,
    "alternatives": searches.alternatives,
}
_AS_THEY_ARE = (
    "num_beams",
    "num_decodes",
    "brevity_penalty",
    "coverage_penalty",
    "num_groups",
    "diversity_penalty",
    "min_prob",
    "batch_size",
)
# Processors in transformers' order, each with the value that turns it off.
PENALTIES = {
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram": 0,
}
FILTERS = {
    "temperature": None,
    "top_h": None,
    "top_k": 0,
    "top_p": None,
    "min_p": None,
    "typical_p": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def check_size(values: Values) -> None:
    """Refuses a search whose memory would be beyond reason."""
    if (width := _width(values)) > MOST_BEAMS:
        raise ValueError(
            f"num_beams and num_decodes ask for {width} hypotheses; the limit is {MOST_BEAMS}."
        )
    for name, (each, most) in _budgets(values).items():
        if (size := each * (values["max_new_tokens"] or 1)) > most:
            raise ValueError(
                f"{name} × max_new_tokens is {size}, above the limit of {most}. Lower one of them."
            )
    if values["seed"] is not None and not -(2**63) <= values["seed"] < 2**63:
        raise ValueError(f"seed is {values['seed']}, but must fit in 64 bits.")


def most_new_tokens(values: Values) -> int:
    """Returns the highest `max_new_tokens` that `check_size` would let pass."""
    return min(most // each for each, most in _budgets(values).values())


def _width(values: Values) -> int:
    beams, decodes = values["num_beams"] or 1, values["num_decodes"] or 1
    return beams * decodes if values["strategy"] == "alternatives" else max(beams, decodes)


def _budgets(values: Values) -> dict[str, tuple[int, int]]:
    # Beams attend over each other's keys, but samples are split into groups that do not.
    competing = 1 if values["strategy"] == "sample" else _width(values)
    return {
        "num_beams²": (competing**2, MOST_BEAM_PAIRS),
        "num_beams": (max(4, _width(values)), MOST_BEAM_TOKENS),
    }


def of_strategy(values: Values, numbers: Sequence[int]) -> dict[str, Any]:
    """Returns the keywords that say how to search. The inputs' `numbers` seed their samples."""
    keywords = {name: values[name] for name in _AS_THEY_ARE if values[name] is not None}
    if rule := _rule(values):
        keywords["rule"] = rule
    if values["strategy"] == "distinct":
        keywords["replace"] = False
    if values["strategy"] in SAMPLING:
        seed = secrets.randbits(31) if values["seed"] is None else values["seed"]
        keywords["prng_key"] = _keys(jax.random.key(seed), np.array(numbers, np.uint32))
    return keywords


_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


def numeric(values: Values, table: dict[str, Any]) -> list[processors.Processor]:
    """Returns those of `PENALTIES` or `FILTERS` that are set."""
    return [
        getattr(processors, name)(values[name])
        for name, off in table.items()
        if values[name] not in (None, off)
    ]


def _rule(values: Values) -> rules.Rule | None:
    rule = values["rule"]
    stopping = {"true": True, "false": False}.get(
        values["early_stopping"], values["early_stopping"]
    )
    for owner, name, value in [
        ("transformers", "early_stopping", stopping),
        ("ctranslate2", "patience", values["patience"]),
    ]:
        if value is not None:
            if (rule or "transformers") != owner:
                raise ValueError(f"{name} goes with rule {owner!r}.")
            return getattr(rules, owner)(value)
    return getattr(rules, rule)() if isinstance(rule, str) else rule
