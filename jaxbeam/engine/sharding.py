"""Tells where a call's arrays are, and moves those on a mesh to where the host can steer them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding

from jaxbeam.core import checks

Out = TypeVar("Out")


def is_local(tree: Any) -> bool:
    """Says whether nothing in `tree` is traced, or spread over several devices."""
    return not any(map(checks.is_traced_or_sharded, jax.tree.leaves(tree)))


def on_automatic_mesh(
    tree: Out,
) -> tuple[Out, Callable[[], contextlib.AbstractContextManager[Any]]]:
    """Moves arrays from a mesh with explicit axes to its twin with automatic ones, outside `jit`.

    Returns:
        The tree, and a function that makes the context in which to compute with it.
    """
    meshes = []

    def move(leaf: Any) -> Any:
        old = getattr(getattr(leaf, "sharding", None), "mesh", None)
        if old is None or AxisType.Explicit not in old.axis_types:
            return leaf
        meshes.append(Mesh(old.devices, old.axis_names, (AxisType.Auto,) * len(old.axis_names)))
        return jax.device_put(leaf, NamedSharding(meshes[-1], leaf.sharding.spec))

    moved = list(map(move, jax.tree.leaves(tree)))
    if not meshes:
        return tree, contextlib.nullcontext
    return jax.tree.unflatten(jax.tree.structure(tree), moved), functools.partial(
        jax.set_mesh, meshes[0]
    )
