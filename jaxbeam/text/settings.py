"""Every setting of `Pipeline`, config files and the command, defined once. It imports no JAX."""

import dataclasses
import difflib
import numbers
import os
import pathlib
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

STRATEGIES = ("beam", "greedy", "sample", "beam-sample", "distinct", "alternatives")
_BEAMS = ("beam", "beam-sample")
_RANKING = (*_BEAMS, "alternatives")
_SAMPLING = ("sample", "beam-sample", "distinct")


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting's type (`list` means strings; a tuple lists its values), default and meaning."""

    kind: Any
    default: Any
    help: str
    strategies: tuple[str, ...] = STRATEGIES


LOADING = {
    "model": Setting(str, "google-t5/t5-small", "A checkpoint's hub name or folder."),
    "dtype": Setting(
        ("float32", "bfloat16", "int8"),
        "float32",
        "The last two are approximate. On a CPU they can be slower than float32 before JAX 0.12.",
    ),
    "bake_weights": Setting(
        bool, None, "Compile the weights in at once, or never. By default, once that repays."
    ),
    "fuse": Setting(str, None, "A second checkpoint with the same vocabulary, to decode with."),
    "fuse_weight": Setting(
        float, 0.5, "Its share of the log-probabilities; the model has the rest."
    ),
}
DECODING = {
    "strategy": Setting(
        STRATEGIES, "beam", "How to decode; 'distinct' samples without replacement."
    ),
    "task_prefix": Setting(str, "", "Text put before every input."),
    "chat": Setting(bool, False, "Treat each input as a user's message, in the chat template."),
    "system": Setting(str, None, "The system message of a chat."),
    "max_new_tokens": Setting(int, 256, "Generated tokens at most."),
    "min_new_tokens": Setting(int, 0, "Generated tokens before the output may end."),
    "max_input_tokens": Setting(
        int, None, "Longer inputs are refused. By default, the model's context."
    ),
    "num_beams": Setting(int, None, "Beams; by default 4, or 1 for alternatives.", _RANKING),
    "num_decodes": Setting(
        int, None, "Hypotheses per input.", tuple(s for s in STRATEGIES if s != "greedy")
    ),
    "brevity_penalty": Setting(
        float,
        None,
        "Rank by total / length^this; by default 1. The flax rule has its own formula, and 0.6.",
        _RANKING,
    ),
    "coverage_penalty": Setting(float, None, "Weight of the penalty for unattended input.", _BEAMS),
    "rule": Setting(
        ("transformers", "ctranslate2", "axlearn", "flax", "in_beam"),
        None,
        "Whose beam search to run; by default transformers'.",
        _RANKING,
    ),
    "early_stopping": Setting(
        ("true", "false", "never"), None, "For the transformers rule.", _RANKING
    ),
    "patience": Setting(float, None, "For the ctranslate2 rule.", _RANKING),
    "num_groups": Setting(int, None, "Groups of beams that avoid each other's tokens.", _BEAMS),
    "diversity_penalty": Setting(
        float, None, "What a token loses for each beam of an earlier group that took it.", _BEAMS
    ),
    "min_prob": Setting(
        float, None, "Drop alternatives whose first token is less likely.", ("alternatives",)
    ),
    "seed": Setting(int, None, "Makes sampling repeatable.", _SAMPLING),
    "temperature": Setting(float, None, "Divides the logits.", _SAMPLING),
    "top_k": Setting(int, None, "Sample from this many tokens.", _SAMPLING),
    "top_p": Setting(
        float, None, "Sample from the fewest tokens with this probability.", _SAMPLING
    ),
    "min_p": Setting(
        float, None, "Sample from tokens at least this share as likely as the best.", _SAMPLING
    ),
    "repetition_penalty": Setting(float, None, "Above 1, tokens seen before are less likely."),
    "presence_penalty": Setting(float, None, "Subtracted once from tokens seen before."),
    "frequency_penalty": Setting(float, None, "Subtracted for each time a token was seen."),
    "no_repeat_ngram": Setting(int, None, "No run of this many tokens occurs twice."),
    "forced_prefix": Setting(str, None, "Text that the output starts with."),
    "prefix_bias": Setting(float, None, "In (0, 1): favour that text, and do not force it."),
    "stop": Setting(list, None, "Text whose tokens end the output."),
    "suppress": Setting(list, None, "Text whose tokens may not occur."),
    "choices": Setting(list, None, "The output is one of these."),
    "regex": Setting(str, None, "The output matches this regular expression."),
    "json_schema": Setting(str, None, "The output is JSON that fits this schema, given as JSON."),
    "require": Setting(list, None, "A phrase that the output must contain.", ("beam",)),
    "boost": Setting(list, None, "A phrase to favour."),
    "boost_bonus": Setting(float, 1.0, "What each token of such a phrase gains."),
    "batch_size": Setting(int, None, "Inputs decoded at a time. By default it suits the device."),
}
SETTINGS = LOADING | DECODING

# Fields of generation_config.json: those that are honoured, and those that say nothing of decoding.
_SAME_NAME = (
    "max_new_tokens",
    "min_new_tokens",
    "num_beams",
    "early_stopping",
    "diversity_penalty",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
)
_GENERATION = {
    **{name: name for name in _SAME_NAME},
    "length_penalty": "brevity_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "num_beam_groups": "num_groups",
    "num_return_sequences": "num_decodes",
    "stop_strings": "stop",
}
_UNDERSTOOD = (
    "do_sample",
    "transformers_version",
    "use_cache",
    "cache_implementation",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
)


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the checked settings of a TOML file."""
    try:
        fields = tomllib.loads(pathlib.Path(path).read_text(encoding="utf-8-sig"))
        return checked({name.replace("-", "_"): value for name, value in fields.items()})
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it with that encoding.") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def checked(values: Mapping[str, Any], also: Iterable[str] = ()) -> dict[str, Any]:
    """Checks names and types. The names in `also` may hold any object. None means not set."""
    free = set(also)
    for name in values.keys() - SETTINGS.keys() - free:
        nearest = difflib.get_close_matches(name, [*SETTINGS, *free], n=1, cutoff=0)[0]
        raise TypeError(f"There is no setting {name!r}. Did you mean {nearest!r}?")
    return {
        name: value if name in free else _as_kind(name, value)
        for name, value in values.items()
        if value is not None
    }


def _as_kind(name: str, value: Any) -> Any:
    kind = SETTINGS[name].kind
    if isinstance(kind, tuple):
        word = str(value).lower() if isinstance(value, bool) else value
        if word not in kind:
            raise ValueError(f"{name} must be one of {', '.join(kind)}; got {value!r}.")
        return word
    if kind is list and isinstance(value, str | list | tuple):
        strings = [value] if isinstance(value, str) else list(value)
        if all(isinstance(x, str) for x in strings):
            return strings
    wanted: Any = {
        int: numbers.Integral,
        float: numbers.Real,
        str: (str, os.PathLike),
        bool: bool,
    }.get(kind, ())
    if not isinstance(value, wanted) or (isinstance(value, bool) and kind is not bool):
        words = {
            int: "an integer",
            float: "a number",
            str: "a string",
            bool: "true or false",
            list: "a list of strings",
        }
        raise TypeError(f"{name} must be {words[kind]}, got {value!r}.")
    return kind(value)


def from_generation_config(fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the settings that a checkpoint asks for, and the names of the fields left over."""
    stated = {
        name: value
        for name, value in fields.items()
        if value is not None and not name.startswith("_")
    }
    values = {_GENERATION[name]: value for name, value in stated.items() if name in _GENERATION}
    values = {
        name: value
        for name, value in values.items()
        if value or name not in ("top_k", "no_repeat_ngram")
    }
    strategy = "beam"
    if stated.get("do_sample"):
        strategy = "beam-sample" if values.get("num_beams", 1) > 1 else "sample"
    used = {name: value for name, value in values.items() if _applies(name, strategy)}
    ignored = stated.keys() - _GENERATION.keys() - set(_UNDERSTOOD)
    return checked(used) | {"strategy": strategy}, sorted(ignored)


def resolve(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Lays settings over the defaults, later layers winning.

    A layer that names no strategy keeps the one below, unless its settings call for another, as
    `temperature` does for sampling. Settings below that the strategy has no use for are dropped.
    """
    values = {name: setting.default for name, setting in SETTINGS.items()}
    for layer in layers:
        options = [layer["strategy"]] if "strategy" in layer else [values["strategy"], *STRATEGIES]
        fitting = [option for option in options if all(_applies(name, option) for name in layer)]
        if not fitting:
            unused = ", ".join(name for name in layer if not _applies(name, options[0]))
            raise ValueError(f"{unused} cannot be used with strategy {options[0]!r}.")
        values = {
            name: value if _applies(name, fitting[0]) else None for name, value in values.items()
        }
        if "rule" in layer and layer["rule"] != (values["rule"] or "transformers"):
            values |= {"early_stopping": None, "patience": None}
        values |= {**layer, "strategy": fitting[0]}
    return values


def _applies(name: str, strategy: str) -> bool:
    return name not in SETTINGS or strategy in SETTINGS[name].strategies
