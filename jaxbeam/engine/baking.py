"""Compiles weights into a program. XLA's CPU back end then packs them once, not in every step."""

from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jaxbeam.core.model import Model
from jaxbeam.engine.tracing import ByIdentity

# Recent JAX turns the large constants of a trace back into arguments, unless a global setting says
# otherwise. It leaves those alone that a primitive makes while it is lowered.
_embedded = core.Primitive("embedded")
_embedded.def_abstract_eval(lambda *, array: jax.typeof(array.value))
mlir.register_lowering(
    _embedded, lambda _, *, array: [mlir.ir_constant(np.asarray(array.value))], cacheable=False
)


@jax.tree_util.register_static
class Baked:
    """A model as a static argument. It equals another only if both hold the very same arrays."""

    def __init__(self, model: Model) -> None:
        leaves, self._structure = jax.tree.flatten(model)
        self._arrays = tuple(map(ByIdentity, leaves))

    def embed(self) -> Model:
        """Returns the model, with weights that are constants of the program being traced."""
        leaves: list[Any] = [_embedded.bind(array=array) for array in self._arrays]
        return jax.tree.unflatten(self._structure, leaves)

    def __hash__(self) -> int:
        return hash(self._arrays)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Baked) and vars(self) == vars(other)
