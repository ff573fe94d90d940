"""Rewrites a loop's body so that XLA does not copy the same large array in every step.

Before a product, it transposes keys [rows, S, H, D] to have the heads first, even those of an
encoder that never change. For a single row, it also copies a transposed weight matrix.
Either takes several times as long as the product itself.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend import core

Tree = TypeVar("Tree")


def rewritten(
    body: Callable[[Tree], Tree], start: Tree, is_input: list[bool]
) -> Callable[..., Tree]:
    """Returns a loop's `body`, having done once what follows from its inputs and captures alone.

    `is_input` marks leaves of the carry `start`. One that `body` changes does not count. Work on
    captures alone stays in the loop: it may widen weights that are kept narrow on purpose.
    """
    closed, shapes = jax.make_jaxpr(body, return_shape=True)(start)
    jaxpr, consts = _without_transposes(closed.jaxpr), closed.consts
    carried = zip(jaxpr.invars, jaxpr.outvars, is_input, strict=True)
    derived = {before for before, after, marked in carried if marked and before is after}
    fixed, early, late = {*jaxpr.constvars, *derived}, [], []
    for equation in jaxpr.eqns:
        operands = _variables(equation.invars)
        if not equation.effects and fixed.issuperset(operands):
            fixed.update(equation.outvars)
            early.append(equation)
            if not derived.isdisjoint(operands):
                derived.update(equation.outvars)
                continue
        elif equation.primitive.name == "dot_general":
            for side, operand in enumerate(equation.invars):
                if not isinstance(operand, core.Literal) and operand in derived:
                    transposes, equation = _laid_out(equation, side)
                    early += transposes
                    derived.add(equation.invars[side])
        late.append(equation)

    given = [*jaxpr.constvars, *jaxpr.invars]
    read = _variables([*(x for equation in late for x in equation.invars), *jaxpr.outvars])
    derived.difference_update(given)
    passed = [x for x in dict.fromkeys(read) if x in derived]

    def run(equations: list[Any], inputs: list[Any], outputs: list[Any], *values: Any) -> Any:
        names = jaxpr.debug_info._replace(
            arg_names=("",) * len(inputs), result_paths=("",) * len(outputs)
        )
        part = core.Jaxpr((), inputs, outputs, equations, jaxpr.effects, names)
        return jax.core.eval_jaxpr(part, (), *values)

    ready = run(early, given, passed, *consts, *jax.tree.leaves(start))

    def rest(carry: Tree) -> Tree:
        values = (*consts, *jax.tree.leaves(carry), *ready)
        outputs = run(late, given + passed, list(jaxpr.outvars), *values)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rest


def _laid_out(product: Any, side: int) -> tuple[list[Any], Any]:
    """Returns what puts an operand's batch axes first and summed axes last, and the product."""
    summed, batch = map(list, product.params["dimension_numbers"])
    operands = list(product.invars)
    axes = range(operands[side].aval.ndim)
    order = [*batch[side], *(x for x in axes if x not in (*batch[side], *summed[side]))]
    order += summed[side]
    if not batch[side] or order == list(axes):
        return [], product
    moved = jax.make_jaxpr(lambda x: x.transpose(order))(operands[side].aval).jaxpr.eqns[0]
    moved = moved.replace(invars=[operands[side]])
    operands[side] = moved.outvars[0]
    summed[side], batch[side] = (tuple(map(order.index, x[side])) for x in (summed, batch))
    params = product.params | {"dimension_numbers": (tuple(summed), tuple(batch))}
    return [moved], product.replace(invars=operands, params=params)


def _without_transposes(jaxpr: Any) -> Any:
    """Has each product with a transposed matrix read the matrix itself, along its other axis."""
    originals, equations = {}, []
    for equation in jaxpr.eqns:
        name, params, operands = equation.primitive.name, equation.params, equation.invars
        if name == "transpose" and tuple(params["permutation"]) == (1, 0):
            originals[id(equation.outvars[0])] = operands[0]
        elif name == "jit":
            inner = params["jaxpr"].map_jaxpr(_without_transposes)
            equation = equation.replace(params=params | {"jaxpr": inner})
        elif name == "dot_general" and id(operands[1]) in originals:
            (left, right), batch = params["dimension_numbers"]
            if len(right) == 1 and not batch[1]:
                params = params | {"dimension_numbers": ((left, (1 - right[0],)), batch)}
                operands = [operands[0], originals[id(operands[1])]]
                equation = equation.replace(params=params, invars=operands)
        equations.append(equation)
    return jaxpr.replace(eqns=equations)


def _variables(operands: list[Any]) -> list[Any]:
    return [x for x in operands if not isinstance(x, core.Literal)]
