"""Tells settings that are plain values from those that hold arrays, or a user's functions."""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

_LIBRARIES = ("flax", "jax", "jaxbeam", "jaxlib")


@jax.tree_util.register_static
class Constant:
    """A value that is compiled into programs. It equals another if both were plain, and the same.

    Attributes:
        is_plain: It is made only of numbers, strings, classes, JAX's and Flax's own functions, and
            containers and dataclasses of those. What it computes can then be told without tracing.
    """

    def __init__(self, value: Any) -> None:
        self.value, self.is_plain = value, True
        self._snapshot = self._copy(value)

    def __hash__(self) -> int:
        return hash(self._snapshot)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._snapshot == other._snapshot

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            value = list(value.items())
        elif isinstance(value, functools.partial):
            value = [value.func, value.args, value.keywords]
        if isinstance(value, int | float | str | enum.Enum | type | np.generic | np.dtype | None):
            return type(value), value
        if isinstance(value, tuple | list):
            return type(value), *map(self._copy, value)
        if dataclasses.is_dataclass(value):
            # A default is part of the class, like its code.
            fields = (
                (field.default, getattr(value, field.name)) for field in dataclasses.fields(value)
            )
            return type(value), *(None if x is default else self._copy(x) for default, x in fields)
        is_library = (getattr(value, "__module__", None) or "").partition(".")[0] in _LIBRARIES
        if is_library and callable(value) and isinstance(value, Hashable):
            return value
        self.is_plain = False
        return object()
