"""Carries a user's function through `jax.jit`."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

_SEARCH_DEPTH = 4


@jax.tree_util.register_static
class Constant:
    """An object that is compiled into a program, with the arrays and floats that it can reach.

    JAX knows a function by identity alone, so it would go on using old weights after the user
    rebinds a variable that the function reads. Comparing what it reaches compiles again instead.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._reached = list(_reach(value, _SEARCH_DEPTH, set()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __hash__(self) -> int:
        return len(self._reached)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constant)
            and (self.value is other.value or self.value == other.value)
            and self._key() == other._key()
        )

    def _key(self) -> list[Any]:
        return [x.hex() if isinstance(x, float) else id(x) for x in self._reached]


def as_pytree(fn: Callable[..., Any]) -> Any:
    """Returns a callable that is a pytree, such as `jax.tree_util.Partial`, or a `Constant`."""
    return Constant(fn) if jax.tree_util.all_leaves([fn]) else fn


def _reach(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    for leaf in jax.tree.leaves(value, is_leaf=_is_unsortable):
        if isinstance(leaf, jax.Array | np.ndarray | float):
            yield leaf
        elif depth and id(leaf) not in seen:
            seen.add(id(leaf))
            yield from _reach(_references(leaf), depth - 1, seen)


def _is_unsortable(value: Any) -> bool:
    return isinstance(value, dict) and not all(isinstance(key, str) for key in value)


def _references(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        found = [value.__globals__.get(name) for name in _names(value.__code__)]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
        return found
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.ModuleType | type):
        return []
    return list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)
