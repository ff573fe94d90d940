"""Checks each source of settings, and lays one over another. It imports no JAX."""

import difflib
import numbers
import os
import pathlib
import tomllib
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from jaxbeam.text.settings import OTHER_NAMES, SAMPLING, SETTINGS, STRATEGIES

Values = dict[str, Any]
"""Settings by name. In a layer, those that it sets; once resolved, all, with None for not set."""

_WORDS = {
    int: "an integer",
    float: "a number",
    str: "a string",
    bool: "true or false",
    list: "a list of strings",
}


def read_config(path: str | os.PathLike[str]) -> Values:
    """Returns the checked settings of a TOML file."""
    try:
        return checked(underscored(tomllib.loads(pathlib.Path(path).read_text("utf-8-sig"))))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save it with that encoding.") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def underscored(fields: Mapping[str, Any]) -> Values:
    """Lets a file spell a setting as its flag is spelled, with dashes."""
    return {name.replace("-", "_"): value for name, value in fields.items()}


def checked(values: Mapping[str, Any], also: Collection[str] = ()) -> Values:
    """Checks names and types. The names in `also` may hold any object. None means not set."""
    for name in values:
        if name not in SETTINGS and name not in also:
            near = difflib.get_close_matches(str(name), [*SETTINGS, *also], n=1)
            ours = OTHER_NAMES.get(name, near and near[0])
            hint = f"Did you mean {ours!r}?" if ours else "`jaxbeam --help` lists them."
            raise TypeError(f"There is no setting {name!r}. {hint}")
    return {
        name: value if name in also else _converted(name, value)
        for name, value in values.items()
        if value is not None
    }


def _converted(name: str, value: Any) -> Any:
    setting, plain = SETTINGS[name], value
    if isinstance(value, os.PathLike):
        plain = os.fspath(value)
    elif isinstance(value, numbers.Integral):  # NumPy's too
        plain = value if isinstance(value, bool) else int(value)
    elif isinstance(value, numbers.Real):
        # Tables with gaps write their integers as 3.0.
        number = float(value)
        plain = int(number) if setting.kind is int and number.is_integer() else number
    try:
        plain = msgspec.convert(plain, setting.type)
    except msgspec.ValidationError:
        if isinstance(kind := setting.kind, tuple):
            raise ValueError(f"{name} must be one of {', '.join(kind)}; got {value!r}.") from None
        wanted = "JSON" if setting.type not in _WORDS and kind is str else _WORDS[kind]
        raise TypeError(f"{name} must be {wanted}, got {value!r}.") from None
    return [plain] if setting.kind is list and isinstance(plain, str) else plain


def resolve(*layers: Mapping[str, Any]) -> Values:
    """Lays settings over the defaults, later layers winning.

    A layer that names no strategy keeps the one below, unless its settings call for another, as
    `temperature` does for sampling. Settings below that the strategy has no use for are dropped,
    but a constraint never is.
    """
    values = {name: setting.default for name, setting in SETTINGS.items()}
    for layer in layers:
        options = [layer["strategy"]] if "strategy" in layer else [values["strategy"], *STRATEGIES]
        if layer.get("temperature") == 0:
            named = layer.get("strategy", "sample")
            options = {"sample": ["greedy", "beam"], "beam-sample": ["beam"]}.get(named, options)
            if named != "distinct":
                layer = {name: x for name, x in layer.items() if not _is_for_sampling(name)}
        inherited = values["require"] if values["strategy"] == "beam" else None
        strategy = _first_that_fits(options, list(layer), layer.get("require", inherited))
        values = {name: x if applies(name, strategy) else None for name, x in values.items()}
        if "rule" in layer and layer["rule"] != (values["rule"] or "transformers"):
            values |= {"early_stopping": None, "patience": None}
        values |= {**layer, "strategy": strategy}
    return values


def applies(name: str, strategy: str) -> bool:
    """Says whether a strategy has a use for a setting."""
    return name not in SETTINGS or strategy in SETTINGS[name].strategies


def _is_for_sampling(name: str) -> bool:
    return name in SETTINGS and SETTINGS[name].strategies == SAMPLING


def _first_that_fits(options: list[str], names: list[str], require: list[str] | None) -> str:
    fitting = [option for option in options if all(applies(name, option) for name in names)]
    if not fitting:
        unused = ", ".join(name for name in names if not applies(name, options[0]))
        raise ValueError(f"{unused} cannot be used with strategy {options[0]!r}.")
    # Beam search places a required phrase best.
    return "beam" if require and "beam" in fitting else fitting[0]
