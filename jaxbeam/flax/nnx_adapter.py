"""The NNX side of `from_nnx`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxbeam.core.pytree import static
from jaxbeam.flax.adapter import Framework, OnModule
from jaxbeam.flax.constants import Constant
from jaxbeam.flax.nnx import MultiHeadAttention

_IN_GRAPH = (nnx.Module, nnx.Variable, nnx.Rngs, nnx.RngStream, jax.Array)
_NOT_WEIGHTS = nnx.Not(nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngState))


def framework(
    module: nnx.Module, cache_filter: Any, init_cache: Callable[[Any, int, int], None] | None
) -> Framework:
    """Returns a copy of `module` that is set up for decoding."""
    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_nnx takes an NNX module, got {type(module).__name__}.")
    graph, state = nnx.split(module)
    copy = _merge(graph, state)
    copy.eval()
    if getattr(copy, "decode", None) is False:
        copy.set_attributes(decode=True)
    for layer in _modules(copy, nnx.MultiHeadAttention):
        if not isinstance(layer, MultiHeadAttention) and layer.decode is not False:
            layer.attention_fn = _CausalByCache(layer.attention_fn)
    return _Nnx(*nnx.split(copy), cache_filter or _NOT_WEIGHTS, init_cache)


@dataclasses.dataclass(frozen=True)
class _CausalByCache:
    """Flax 0.12.8 takes a decoding step's one query to be position 0, if `is_causal` is set."""

    fn: Callable[..., Array]

    def __call__(self, queries: Array, *args: Any, **kwargs: Any) -> Array:
        if queries.shape[-3] == 1 and kwargs.get("is_causal"):
            kwargs["is_causal"] = False
        return self.fn(queries, *args, **kwargs)


class _Nnx(Framework):
    """The cache is the module's graph after allocation, and the variables that change."""

    graph: Any
    state: Any
    cache_filter: Any = static()
    init_cache: Callable[[Any, int, int], None] | None = static()

    def example(self) -> Any:
        return _merge(self.graph, self.state)

    def is_plain(self) -> bool:
        attributes = [
            [x for name, x in vars(module).items() if not name.startswith("_")]
            for module in _modules(self.example(), nnx.Module)
        ]
        settings = jax.tree.leaves(attributes, is_leaf=lambda x: isinstance(x, _IN_GRAPH))
        return Constant(
            [self.init_cache, *(x for x in settings if not isinstance(x, _IN_GRAPH))]
        ).is_plain

    def run(self, fn: OnModule) -> Any:
        return fn(self.example())

    def allocate(self, fn: OnModule, batch: int, length: int) -> Any:
        module = self.example()
        (self.init_cache or _init_own_caches)(module, batch, length)
        layers = [x for x in _modules(module, nnx.MultiHeadAttention) if x.decode is not False]
        for fallback in (None, jnp.float32):  # Inputs in float32 promote weights that are not.
            for layer in layers:
                _init_attention(layer, batch, length, fallback)
            if all((x.dtype or x.key.kernel.dtype) == jnp.float32 for x in layers) or _runs(
                fn, module
            ):
                break
        if any(getattr(layer, "cross", False) for layer in layers):
            _read_source(fn, module)
        return nnx.split(module, self.cache_filter, ...)[:2]

    def run_cached(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        graph, changing = cache
        module = _merge(graph, nnx.split_state(self.state, self.cache_filter, ...)[1], changing)
        output = fn(module)
        nnx.pop(module, nnx.Intermediate)
        return output, (graph, nnx.state(module, self.cache_filter))


def _merge(graph: Any, *states: Any) -> Any:
    """Returns a module with variables of its own."""
    return nnx.merge(graph, *jax.tree.map(lambda x: x, states))


def _modules(root: Any, kind: type) -> Iterator[Any]:
    return (node for _, node in nnx.iter_graph(root) if isinstance(node, kind))


def _runs(fn: OnModule, module: Any) -> bool:
    graph, state = nnx.split(module)
    try:
        jax.eval_shape(lambda state: fn(_merge(graph, state), 1), state)
    except TypeError:
        return False
    return True


def _init_own_caches(root: Any, batch: int, length: int) -> None:
    width = next((layer.in_features for layer in _modules(root, nnx.MultiHeadAttention)), 1)
    offered = {"input_shape": (batch, length, width), "batch_size": batch, "batch": batch}
    offered |= dict.fromkeys(("max_length", "max_len", "length"), length)
    for module in _modules(root, nnx.Module):
        if hasattr(module, "init_cache") and not isinstance(module, nnx.MultiHeadAttention):
            parameters = inspect.signature(module.init_cache).parameters
            needed = {name for name, p in parameters.items() if p.default is p.empty}
            if needed - offered.keys():
                raise TypeError(
                    f"{type(module).__name__}.init_cache needs "
                    f"{sorted(needed - offered.keys())}. Pass "
                    "init_cache=lambda module, batch_size, max_length: ... to from_nnx."
                )
            module.init_cache(**{name: offered[name] for name in parameters.keys() & offered})


def _init_attention(layer: Any, batch: int, length: int, fallback: Any) -> None:
    kernel = layer.key.kernel
    if getattr(layer, "cross", False):  # A placeholder, which the source's own keys replace.
        length = 1
    layer.init_cache((batch, length, layer.in_features), layer.dtype or fallback or kernel.dtype)
    stacked = kernel.shape[:-3]  # `init_cache` does not know of layers stacked by vmap.
    cache = nnx.state(layer, nnx.Cache)
    nnx.update(layer, jax.tree.map(lambda x: jnp.broadcast_to(x, stacked + x.shape), cache))


def _read_source(fn: OnModule, module: Any) -> None:
    """Fills the cross-attention caches from one call of a copy, so that nothing else advances."""
    copy = _merge(*nnx.split(module))
    pairs = zip(
        _modules(module, MultiHeadAttention), _modules(copy, MultiHeadAttention), strict=True
    )
    crossing = [(ours, twin) for ours, twin in pairs if ours.cross and ours.decode is not False]
    for _, twin in crossing:
        twin.reads_source = True
    fn(copy, 1)
    for ours, twin in crossing:
        nnx.update(ours, nnx.state(twin, nnx.Cache))
