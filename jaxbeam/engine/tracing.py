"""Finds out what an `Opaque` function computes now, by tracing it.

Two traces with the same fingerprint do the same to their inputs and to the arrays that they
captured. So a program compiled for one serves the other, given the other's arrays.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

# Of these, a search needs only the function itself. Their derivatives are new objects each time.
_WITH_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_SMALL = 2**16


class Signature(NamedTuple):
    """The arguments of one call. `leaves` holds each array's type, and other leaves as they are."""

    structure: Any
    leaves: tuple[Any, ...]
    is_array: tuple[bool, ...]
    mesh: Any

    @classmethod
    def of(cls, args: Any, kwargs: Any) -> tuple["Signature", list[Any]]:
        """Returns the signature of a call, and its arrays."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        is_array = tuple(isinstance(x, jax.Array | np.ndarray) for x in leaves)
        pairs = list(zip(leaves, is_array, strict=True))
        types = tuple(jax.typeof(x) if array else x for x, array in pairs)
        signature = cls(structure, types, is_array, jax.sharding.get_abstract_mesh())
        return signature, [x for x, array in pairs if array]


class Trace:
    """What a function computes for one signature, apart from the `constants` that it captured."""

    def __init__(self, fn: Callable[..., Any], signature: Signature) -> None:
        pairs = list(zip(signature.leaves, signature.is_array, strict=True))

        def on_arrays(*arrays: Any) -> Any:  # A new function, so JAX has no earlier trace of it.
            given = iter(arrays)
            leaves = [next(given) if array else x for x, array in pairs]
            args, kwargs = jax.tree.unflatten(signature.structure, leaves)
            return fn(*args, **kwargs)

        with jax.sharding.use_abstract_mesh(signature.mesh):
            closed, shapes = jax.make_jaxpr(on_arrays, return_shape=True)(
                *(x for x, array in pairs if array)
            )
        # Nothing keeps JAX's own copies of NumPy arrays: while one lives, JAX goes on using it
        # even after the original has been changed in place.
        self.constants = [x if isinstance(x, jax.Array) else _on_device(x) for x in closed.consts]
        self._is_copy = [not isinstance(x, jax.Array) for x in closed.consts]
        jaxpr = closed.jaxpr
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        names = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
        self._jaxpr = core.Jaxpr((), inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
        self._structure = jax.tree.structure(shapes)
        self.fingerprint = (self._structure, _fingerprint(self._jaxpr))

    def constants_key(self) -> Hashable:
        """Returns a key for the captured arrays. JAX's never change, so large ones go unread."""
        return tuple(
            _content(x)
            if is_copy or (x.size < _SMALL and jnp.issubdtype(x.dtype, jnp.number))
            else ByIdentity(x)
            for x, is_copy in zip(self.constants, self._is_copy, strict=True)
        )

    def __call__(self, constants: list[Any], arrays: list[Any]) -> Any:
        outputs = jax.core.eval_jaxpr(self._jaxpr, (), *constants, *arrays)
        return jax.tree.unflatten(self._structure, outputs)


class Traces:
    """Traces each function once per signature, and so keeps what it captured at that time."""

    def __init__(self) -> None:
        self._known: dict[tuple[ByIdentity, Signature], Trace] = {}

    def get(self, fn: Callable[..., Any], signature: Signature) -> Trace:
        key = (ByIdentity(fn), signature)
        if (trace := self._known.get(key)) is None:
            trace = self._known[key] = Trace(fn, signature)
        return trace

    def fingerprint(self) -> Hashable:
        """Returns a key that is equal if the same functions did the same, with equal arrays."""
        return tuple(
            (fn, trace.fingerprint, trace.constants_key()) for (fn, _), trace in self._known.items()
        )


class ByIdentity:
    """A key that equals only those for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and self.value is other.value


def as_key(value: Any) -> Hashable:
    """Returns a key that is equal for equal values: by content on the host, else by identity."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        constants = as_key(getattr(value, "consts", ()))
        return _fingerprint(getattr(value, "jaxpr", value)), constants
    if isinstance(value, tuple | list):
        return tuple(map(as_key, value))
    if isinstance(value, jax.Array):
        return ByIdentity(value)
    if isinstance(value, float) or hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    return value if isinstance(value, Hashable) else ByIdentity(value)


def _content(array: Any) -> Hashable:
    return hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()


def _on_device(constant: Any) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return jnp.asarray(np.array(constant))


def _fingerprint(jaxpr: Any) -> Hashable:
    numbers = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def operand(var: Any) -> Hashable:
        return (var.aval, as_key(var.val)) if isinstance(var, core.Literal) else numbers[var]

    parts: list[Hashable] = [tuple(var.aval for var in numbers)]
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive.name in _WITH_DERIVATIVES:
            params = {"call_jaxpr": params["call_jaxpr"]}
        operands = tuple(map(operand, equation.invars))
        parts.append((equation.primitive, operands, as_key(sorted(params.items()))))
        numbers |= {var: len(numbers) + index for index, var in enumerate(equation.outvars)}
    return (*parts, tuple(map(operand, jaxpr.outvars)))
