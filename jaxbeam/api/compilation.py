"""Compiles the loop's functions once for each kind of call, and lets old programs go."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, PartitionSpec

from jaxbeam.core.model import as_arrays, is_debugging

Out = TypeVar("Out")

_EMBEDDING_LIMIT = "jax_embedded_constants_max_bytes"


def compiled(fn: Callable[..., Out], donate: tuple[int, ...] = ()) -> Callable[..., Out]:
    """`jax.jit`, for a function whose arguments may hold closures.

    One `jit` would keep every closure that it has seen alive, with the weights that it captures.
    """

    @functools.lru_cache(maxsize=32)
    def program(structure: Any) -> Callable[..., Out]:
        return jax.jit(functools.wraps(fn)(lambda *args: fn(*args)), donate_argnums=donate)

    def call(*args: Any) -> Out:
        if is_debugging():
            return fn(*as_arrays(args))
        return program(jax.tree.structure(args))(*args)

    return call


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
    def program(weights: _Weights, structure: Any, types: tuple[Any, ...]) -> Callable[..., Out]:
        args = structure.unflatten([jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types])
        with_model = functools.partial(fn, weights.model)
        with _embedding_constants():
            jitted = jax.jit(with_model, donate_argnums=[index - 1 for index in donate])
            return jitted.lower(*args).compile()

    def call(model: Any, *args: Any) -> Out:
        if not is_local((model, args)) or is_debugging():
            return compiled_plainly(model, *args)
        leaves, structure = jax.tree.flatten(args)
        return program(_Weights(model), structure, tuple(map(jax.typeof, leaves)))(*args)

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
    """Calls `fn`, leaving any explicit mesh axes to the compiler.

    Its outputs lead with the batch axis, and come back sharded along it like `batch_like`.
    """
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    explicit = [mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types]
    if not explicit:
        return fn(*args)
    batch_axis = PartitionSpec(*jax.typeof(batch_like).sharding.spec[:1])
    with jax.sharding.use_abstract_mesh(explicit[0]):
        return jax.sharding.auto_axes(fn, out_sharding=batch_axis)(*args)
