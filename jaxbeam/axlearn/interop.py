"""Handles axlearn's own objects: configs, `VDict`s and module contexts.

jaxbeam does not depend on axlearn. A program can hold such an object only if it has imported the
module that defines it, so the modules are looked up here, and never imported.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxbeam.cache.node import is_node
from jaxbeam.core.functions import Opaque, as_pytree


def instantiated(value: Any) -> Any:
    """Returns what an axlearn config describes, and any other value as it is."""
    config_type = _if_imported("config", "InstantiableConfig")
    return value.instantiate() if config_type and isinstance(value, config_type) else value


def batch_axes(cache: Any, depth: int = 0) -> Any:
    """Returns the `cache_axes` of a cache in which the batch axis is first, but for `VDict`s.

    Each `VDict` puts an axis of layers before those of its leaves; `depth` counts these.
    """
    vdict = _if_imported("utils", "VDict")
    if vdict is None:
        return 0

    def axes(part: Any) -> Any:
        if isinstance(part, vdict):
            return type(part)(batch_axes(dict(part), depth + 1))
        return depth if is_node(part) or jnp.ndim(part) > depth else None

    return jax.tree.map(axes, cache, is_leaf=lambda part: isinstance(part, vdict) or is_node(part))


def module_context() -> Any:
    """Returns the context of the axlearn module that is running, or None."""
    current_context = _if_imported("module", "current_context")
    return current_context and current_context()


def as_step(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `fn` as a pytree that a loop may call, even from within an axlearn module."""
    context = module_context()
    if context is None:
        return as_pytree(fn)

    def without_side_outputs(*args: Any) -> Any:
        # A module may add summaries and the like to a context only once, and they cannot leave a
        # loop. So each call gets a collection of its own, which is dropped.
        kept = context.output_collection
        context.output_collection = _if_imported("module", "new_output_collection")()
        try:
            return fn(*args)
        finally:
            context.output_collection = kept

    # Modules take their weights from the context, so even a pytree must be traced on each search.
    return Opaque(without_side_outputs)


def _if_imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(f"axlearn.common.{module}"), name, None)
