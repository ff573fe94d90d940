"""Lets users' functions and modules sit in a pytree that `jax.jit` accepts."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
from jax.tree_util import Partial

from jaxbeam.core.pytree import PyTree, static

is_probing = contextvars.ContextVar("is_probing", default=False)


@jax.tree_util.register_static
class Opaque:
    """A function that may read anything: globals, closure cells, attributes.

    It takes and returns pytrees of arrays. Each search traces it again (`engine/tracing.py`), and
    to a caller's own `jit` no two wrappers are equal, so an old program is never taken for it.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)


def is_opaque(value: Any) -> bool:
    """The `is_leaf` that shows the functions in a pytree."""
    return isinstance(value, Opaque)


def has_opaque(tree: Any) -> bool:
    """Says whether a pytree holds any such function."""
    return any(map(is_opaque, jax.tree.leaves(tree, is_leaf=is_opaque)))


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Calls in this block only teach shapes. Later searches need not trace them again."""
    token = is_probing.set(True)
    try:
        yield
    finally:
        is_probing.reset(token)


class Mixed(PyTree):
    """A pytree in which only arrays are traced. Its other leaves are compiled in.

    An Equinox module, for one, has sizes, rates, flags and functions among its leaves.
    """

    traced: list[Any]
    constants: tuple[Any, ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, tree: Any) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        traced = [x if _is_array(x) else None for x in leaves]
        # With their types, because 1 equals True.
        constants = tuple(None if _is_array(x) else (x, type(x)) for x in leaves)
        return cls(traced, constants, structure)

    @property
    def value(self) -> Any:
        pairs = zip(self.traced, self.constants, strict=True)
        leaves = [x if constant is None else constant[0] for x, constant in pairs]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)


def as_pytree(fn: Callable[..., Any]) -> Any:
    """Returns `fn` if `jax.jit` can take it, as it can most `Partial`s, or else wraps it."""
    if jax.tree_util.all_leaves([fn]):
        return Opaque(fn)
    bound = [*fn.args, *fn.keywords.values()] if isinstance(fn, Partial) else [fn]
    # An integer that is bound by itself is data, like any argument of `jax.jit`.
    leaves = jax.tree.leaves([x for x in bound if not isinstance(x, int)])
    return fn if all(_is_array(x) or isinstance(x, float) for x in leaves) else Mixed.of(fn)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")
