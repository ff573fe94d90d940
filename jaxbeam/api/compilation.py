"""Compiles the loop's functions once for each kind of call, and lets old programs go."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxbeam.core.model import as_arrays, is_debugging

Out = TypeVar("Out")

_EMBEDDING_LIMIT = "jax_embedded_constants_max_bytes"


def compiled(fn: Callable[..., Out], donate: tuple[int, ...] = ()) -> Callable[..., Out]:
    """`jax.jit`, for a function whose arguments may hold closures.

    One `jit` would keep every closure that it has seen alive, with the weights that it captures.
    """

    @functools.lru_cache(maxsize=32)
    def program(structures: tuple[Any, ...]) -> Callable[..., Out]:
        return _jit_on_leaves(fn, structures, donate)

    def call(*args: Any) -> Out:
        if is_debugging():
            return fn(*as_arrays(args))
        leaves, structures = zip(*map(jax.tree.flatten, args), strict=True)
        return program(structures)(*leaves)

    return call


def _jit_on_leaves(
    fn: Callable[..., Any], structures: tuple[Any, ...], donate: Sequence[int]
) -> Any:
    """Keeps the arguments' structures, which hold the closures, out of JAX's own caches."""

    def on_leaves(*leaves: list[Any]) -> Any:
        return fn(*map(jax.tree.unflatten, structures, leaves))

    on_leaves.__name__ = getattr(fn, "__name__", "baked")
    return jax.jit(on_leaves, donate_argnums=donate)


def loop_mode(loop: str) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which searches run as `loop` says."""
    if loop not in ("lax", "python"):
        raise ValueError(f"loop must be 'lax' or 'python', got {loop!r}.")
    return jax.disable_jit() if loop == "python" else contextlib.nullcontext()


class _Weights:
    """A model as a cache key: equal to another only if they hold the very same arrays."""

    def __init__(self, model: Any) -> None:
        self.model = model
        leaves, structure = jax.tree.flatten(model)
        self.key = (structure, tuple(map(id, leaves)))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Weights) and self.key == other.key


def baked(fn: Callable[..., Out], donate: tuple[int, ...] = ()) -> Callable[..., Out]:
    """Like `compiled`, with the first argument, the model, compiled in as constants.

    XLA's CPU back end then packs each matrix once, and not in every step. Each program holds its
    own copy of the weights, so few are kept.
    """

    compiled_plainly = compiled(fn, donate)

    @functools.lru_cache(maxsize=8)
    def program(weights: _Weights, structures: tuple[Any, ...], types: tuple[Any, ...]) -> Any:
        shapes = [[jax.ShapeDtypeStruct(t.shape, t.dtype) for t in part] for part in types]
        with_model = functools.partial(fn, weights.model)
        jitted = _jit_on_leaves(with_model, structures, [index - 1 for index in donate])
        with _embedding_constants():
            return jitted.lower(*shapes).compile()

    def call(model: Any, *args: Any) -> Out:
        if not is_local((model, args)) or is_debugging():
            return compiled_plainly(model, *args)
        leaves, structures = zip(*map(jax.tree.flatten, args), strict=True)
        types = tuple(tuple(map(jax.typeof, part)) for part in leaves)
        return program(_Weights(model), structures, types)(*leaves)

    return call


@contextlib.contextmanager
def _embedding_constants() -> Iterator[None]:
    """Recent JAX turns large constants back into arguments, and has no scoped way to say no."""
    before = jax.config.values.get(_EMBEDDING_LIMIT)
    with contextlib.ExitStack() as stack:
        if before is not None:
            stack.callback(jax.config.update, _EMBEDDING_LIMIT, before)
            jax.config.update(_EMBEDDING_LIMIT, -1)
        yield


_probe = jax.jit(lambda: 0)


def is_tracing() -> bool:
    """Says whether the caller is inside `jit`, where even constant inputs give traced outputs."""
    return isinstance(_probe(), jax.core.Tracer)


def is_local(tree: Any) -> bool:
    """Says whether the host can steer a search on `tree`: nothing in it is traced or sharded."""
    return not any(
        isinstance(leaf, jax.core.Tracer)
        or (isinstance(leaf, jax.Array) and leaf.sharding.num_devices > 1)
        for leaf in jax.tree.leaves(tree)
    )


def with_automatic_axes(fn: Callable[..., Out], *args: Any, batch_like: jax.Array) -> Out:
    """Calls `fn` inside `jit`, leaving any explicit mesh axes to the compiler.

    Its outputs lead with the batch axis, and come back sharded along it like `batch_like`.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
    mesh = next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)
    if mesh is None:
        return fn(*args)
    batch_axis = PartitionSpec(*jax.typeof(batch_like).sharding.spec[:1])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, out_sharding=batch_axis)(*args)


def on_automatic_mesh(
    tree: Out,
) -> tuple[Out, Callable[[], contextlib.AbstractContextManager[Any]]]:
    """The same outside `jit`: returns `tree` on a mesh without explicit axes, and its context."""
    meshes = []

    def move(leaf: Any) -> Any:
        if AxisType.Explicit not in jax.typeof(leaf).sharding.mesh.axis_types:
            return leaf
        old = leaf.sharding.mesh
        meshes.append(Mesh(old.devices, old.axis_names, (AxisType.Auto,) * len(old.axis_names)))
        return jax.device_put(leaf, NamedSharding(meshes[-1], leaf.sharding.spec))

    moved = jax.tree.map(move, tree)
    return moved, functools.partial(jax.set_mesh, meshes[0]) if meshes else contextlib.nullcontext
