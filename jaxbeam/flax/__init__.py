"""Adapters for Flax modules, and beam-aware attention."""

from collections.abc import Callable
from typing import Any

from jaxbeam.core.model import Model


def from_nnx(
    module: Any,
    *,
    cache_filter: Any = None,
    init_cache: Callable[[Any, int, int], None] | None = None,
    **keywords: Any,
) -> Model:
    """Makes a model from an NNX module that maps tokens [rows, t] to logits [rows, t, V].

    A copy of the module is used, in evaluation mode. Its attention layers get their caches, stacked
    layers too, unless they have `decode=False`. A module that keeps no cache reads the whole
    sequence at each step.

    Args:
        module: The module, which is not changed.
        cache_filter: The variables that change from step to step. By default, all that are not
            parameters, batch statistics or random state.
        init_cache: A function `(module, batch_size, max_length)` that allocates any other state.
            By default, each submodule's own `init_cache` is called, with those two by name or with
            `input_shape`.
        **keywords: See `jaxbeam.flax.adapter.adapt`.
    """
    # NNX does not import with every JAX, so nothing but this call may need it.
    from jaxbeam.flax.nnx_adapter import adapt_nnx

    return adapt_nnx(module, cache_filter, init_cache, **keywords)
