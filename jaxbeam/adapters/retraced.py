"""A model whose static parts may change between searches, such as a user's functions."""

from typing import Any, Self

import jax
from jax import Array

from jaxbeam.core.functions import Opaque
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import static


class Retraced(Model):
    """Calls another model's methods as one `Opaque` function, which each search traces again.

    That model's cache must need no `cache_axes`.
    """

    weights: list[Any]
    method: Opaque
    traits: Traits = static()

    @classmethod
    def of(cls, model: Model) -> Self:
        weights, structure = jax.tree.flatten(model)

        def method(name: str, weights: list[Any], *args: Any) -> Any:
            return getattr(jax.tree.unflatten(structure, weights), name)(*args)

        return cls(weights, Opaque(method), model.traits)

    def init_cache(self, batch: int, length: int, source: Any) -> Any:
        return self.method("init_cache", self.weights, batch, length, source)

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        return self.method("extend", self.weights, tokens, cache)

    def prefill(self, prompt: Tokens, cache: Any) -> tuple[Output | None, Any] | None:
        return self.method("prefill", self.weights, prompt, cache)
