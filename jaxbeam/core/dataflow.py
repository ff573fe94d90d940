"""Reads from a traced function which inputs it needs, and which outputs merely count."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

_Sum = tuple[int, int] | None  # The index of an input, and the constant that is added to it.
_CALLS = ("jit", "pjit", "remat2", "checkpoint")


class Dataflow:
    """A trace of `fn(*args)`. Inputs and outputs are numbered as their pytrees' leaves.

    Attributes:
        shapes: Those of the outputs.
    """

    def __init__(self, fn: Callable[..., Any], *args: Any) -> None:
        with jax.disable_jit(False):  # Otherwise a scan is unrolled, past recognition.
            traced, self.shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        self._jaxpr = traced.jaxpr

    def needs(self, outputs: Sequence[bool] | None = None) -> list[bool]:
        """Says for each input whether these outputs, or else any, depend on its value."""
        wanted = [True] * len(self._jaxpr.outvars) if outputs is None else list(outputs)
        return partial_eval.dce_jaxpr(self._jaxpr, wanted)[1]

    def increments(self) -> list[int | None]:
        """Returns c for each output that is certainly the input of its number plus c, or None."""
        sums = enumerate(_sums(self._jaxpr))
        return [found[1] if found and found[0] == index else None for index, found in sums]


def _sums(jaxpr: Any) -> list[_Sum]:
    known: dict[Any, _Sum] = {var: (index, 0) for index, var in enumerate(jaxpr.invars)}

    def look_up(var: Any) -> _Sum:
        return None if isinstance(var, core.Literal) else known.get(var)

    for equation in jaxpr.eqns:
        for output, found in zip(equation.outvars, _equation_sums(equation), strict=False):
            if found and (earlier := look_up(equation.invars[found[0]])):
                known[output] = earlier[0], earlier[1] + found[1]
    return list(map(look_up, jaxpr.outvars))


def _equation_sums(equation: Any) -> Sequence[_Sum]:
    """Like `_sums`, for one operation. It knows nothing of most."""
    name, operands = equation.primitive.name, equation.invars
    if name == "add" and jnp.issubdtype(operands[0].aval.dtype, jnp.integer):
        pairs = ((i, x) for i, x in enumerate(operands) if not x.aval.ndim)
        return [(1 - i, int(x.val)) for i, x in pairs if isinstance(x, core.Literal)][:1]
    if name not in (*_CALLS, "scan"):
        return []
    body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
    if name in _CALLS:
        return _sums(body)

    def is_stacked(outer: Any, inner: Any) -> bool:  # as opposed to carried from layer to layer
        return outer.aval.ndim > inner.aval.ndim

    return [
        found
        if found and is_stacked(outer, inner) and is_stacked(operands[found[0]], inner)
        else None
        for found, outer, inner in zip(_sums(body), equation.outvars, body.outvars, strict=True)
    ]
