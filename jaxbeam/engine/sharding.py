"""Leaves the layout of a search on a mesh to the compiler, whatever kind of axes the mesh has."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxbeam.core import checks

Out = TypeVar("Out")


def is_local(tree: Any) -> bool:
    """Says whether nothing in `tree` is traced, or spread over several devices."""
    return not any(map(checks.is_traced_or_sharded, jax.tree.leaves(tree)))


def with_automatic_axes(fn: Callable[..., Out], *args: Any, batch_like: Any) -> Out:
    """Calls `fn` inside `jit`, leaving any explicit mesh axes to the compiler.

    Its outputs lead with the batch axis, and come back sharded along it like the arrays in
    `batch_like`.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
    if mesh is None:
        return fn(*args)
    specs = (jax.typeof(leaf).sharding.spec[:1] for leaf in jax.tree.leaves(batch_like))
    batch_axis = PartitionSpec(*next(filter(any, specs), ()))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, out_sharding=batch_axis)(*args)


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
