"""Runs code that was not written for a mesh with explicit axes on such a mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, PartitionSpec

Out = TypeVar("Out")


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
