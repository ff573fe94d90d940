"""Turns resolved settings into an entry point and its keywords."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbeam import processors, rules
from jaxbeam.api import searches
from jaxbeam.api.options import Options
from jaxbeam.api.running import SearchFunction
from jaxbeam.text import patterns
from jaxbeam.text.settings import SETTINGS
from jaxbeam.text.tokenizer import Tokenizer

NATIVE = Options.__annotations__.keys() - SETTINGS.keys() | {"prng_key", "required_phrases"}
"""Keywords of the searches that `Pipeline` passes on as they are."""

MOST_BEAMS = 4096
MOST_BEAM_TOKENS = 2**18
MOST_BEAM_PAIRS = 2**26

_SEARCHES: dict[str, SearchFunction[...]] = {
    "beam": searches.beam_search,
    "beam-sample": searches.beam_search,
    "greedy": searches.greedy,
    "sample": searches.sample,
    "distinct": searches.sample,
    "alternatives": searches.alternatives,
}
_AS_THEY_ARE = (
    "max_new_tokens",
    "min_new_tokens",
    "num_beams",
    "num_decodes",
    "brevity_penalty",
    "coverage_penalty",
    "num_groups",
    "diversity_penalty",
    "min_prob",
    "prefix_bias",
    "batch_size",
)
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram")
_FILTERS = ("temperature", "top_k", "top_p", "min_p")


def check_size(values: dict[str, Any]) -> None:
    """Refuses a search whose memory would be beyond reason."""
    beams, decodes = values["num_beams"] or 1, values["num_decodes"] or 1
    width = beams * decodes if values["strategy"] == "alternatives" else max(beams, decodes)
    if width > MOST_BEAMS:
        raise ValueError(
            f"num_beams and num_decodes ask for {width} hypotheses; the limit is {MOST_BEAMS}."
        )
    # Beams attend over each other's keys, but samples are split into groups that do not.
    competing = 1 if values["strategy"] == "sample" else width
    if (pairs := competing**2 * values["max_new_tokens"]) > MOST_BEAM_PAIRS:
        raise ValueError(
            f"num_beams² × max_new_tokens is {pairs}, above the limit of {MOST_BEAM_PAIRS}. "
            "Lower one of them."
        )
    if values["seed"] is not None and not -(2**63) <= values["seed"] < 2**63:
        raise ValueError(f"seed is {values['seed']}, but must fit in 64 bits.")
    if (tokens := max(4, width) * values["max_new_tokens"]) > MOST_BEAM_TOKENS:
        raise ValueError(
            f"num_beams × max_new_tokens is {tokens}, above the limit of {MOST_BEAM_TOKENS}. "
            "Lower one of them."
        )


def build(
    values: dict[str, Any], tokenizer: Tokenizer, continues_prompt: bool, numbers: Sequence[int]
) -> tuple[SearchFunction[...], dict[str, Any]]:
    """Returns the search for the inputs with these `numbers`, which seed their samples."""
    check_size(values)
    strategy, batch = values["strategy"], len(numbers)
    keywords = {name: values[name] for name in _AS_THEY_ARE if values[name] is not None}

    def opening(text: str) -> list[int]:
        return tokenizer.encode_phrase(text, after_word=continues_prompt)

    def as_words(texts: list[str]) -> list[list[int]]:
        return [tokenizer.encode_phrase(text, after_word=True) for text in texts]

    def anywhere(texts: list[str]) -> list[list[int]]:
        return [ids for text in texts for ids in tokenizer.spellings(text)]

    if rule := _rule(values):
        keywords["rule"] = rule
    if strategy == "distinct":
        keywords["replace"] = False
    if strategy in SETTINGS["seed"].strategies:
        seed = secrets.randbits(31) if values["seed"] is None else values["seed"]
        keywords["prng_key"] = _keys(jax.random.key(seed), np.array(numbers, np.uint32))
    if values["forced_prefix"] is not None:
        keywords["forced_prefix"] = [opening(values["forced_prefix"])] * batch
    if values["stop"]:
        keywords["stop_sequences"] = anywhere(values["stop"])
    if values["require"]:
        keywords["required_phrases"] = [as_words(values["require"])] * batch

    native = {name: values[name] for name in NATIVE & values.keys()}
    chain = [*_numeric(values, _PENALTIES), *native.pop("processors", ())]
    if values["suppress"]:
        chain.append(processors.suppress_sequences(anywhere(values["suppress"])))
    chain += _constraint(values, tokenizer, opening)
    if values["boost"]:
        chain.append(processors.boost_phrases(as_words(values["boost"]), values["boost_bonus"]))
    # Filters come last, so that they choose among the tokens that a constraint allows.
    chain += _numeric(values, _FILTERS)
    if "stop_sequences" in native:  # They add to `stop`.
        native["stop_sequences"] = [*keywords.get("stop_sequences", ()), *native["stop_sequences"]]
    if "required_phrases" in native and values["require"]:
        raise ValueError("require and required_phrases cannot be combined. Give one of them.")
    return _SEARCHES[strategy], keywords | {"processors": chain} | native


_keys = jax.jit(jax.vmap(jax.random.fold_in, (None, 0)))


def _numeric(values: dict[str, Any], names: Sequence[str]) -> list[processors.Processor]:
    return [getattr(processors, name)(values[name]) for name in names if values[name] is not None]


def _rule(values: dict[str, Any]) -> rules.Rule | None:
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


def _constraint(
    values: dict[str, Any], tokenizer: Tokenizer, spell: Callable[[str], list[int]]
) -> list[processors.Processor]:
    asked = [name for name in ("choices", "regex", "json_schema") if values[name] is not None]
    if len(asked) > 1:
        raise ValueError(
            f"{' and '.join(asked)} cannot be combined: each defines the whole output."
        )
    if asked == ["choices"]:
        return [processors.choices(list(map(spell, values["choices"])))]
    return [patterns.constraint(tokenizer, values["regex"], values["json_schema"])] if asked else []
