"""Lets a function whose captures are unknown sit in a pytree."""

from collections.abc import Callable
from typing import Any

import jax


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


def as_pytree(fn: Callable[..., Any]) -> Any:
    """Returns `fn` if it is a pytree already, as a `jax.tree_util.Partial` is, or else wraps it."""
    return Opaque(fn) if jax.tree_util.all_leaves([fn]) else fn
