"""The NNX side of `from_nnx`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxbeam.cache.kv_cache import KVCache, SourceCache
from jaxbeam.core.pytree import static
from jaxbeam.flax import sharing
from jaxbeam.flax.adapter import Framework, OnModule
from jaxbeam.flax.constants import Constant
from jaxbeam.flax.nnx import MultiHeadAttention, call_with, node_in, put_node

_IN_GRAPH = (nnx.Module, nnx.Variable, nnx.Rngs, nnx.RngStream, jax.Array)
_NOT_WEIGHTS = nnx.Not(nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngState))


def framework(
    module: nnx.Module, cache_filter: Any, init_cache: Callable[[Any, int, int], None] | None
) -> Framework:
    """Returns a copy of `module` that is set up for decoding."""
    if not isinstance(module, nnx.Module):
        raise TypeError(f"from_nnx takes an NNX module, got {type(module).__name__}.")
    copy = _merge(*nnx.split(module))
    copy.eval()
    for layer in _modules(copy, nnx.MultiHeadAttention):
        if not isinstance(layer, MultiHeadAttention):
            object.__setattr__(layer, "__class__", _sharing(layer.__class__))
    changing = nnx.Any(cache_filter or _NOT_WEIGHTS, nnx.PathContains(sharing.STAND_IN))
    return _Nnx(*nnx.split(copy), changing, init_cache)


class _Sharing(nnx.MultiHeadAttention):
    """Flax's layer, which attends through its stand-in wherever that gives the same."""

    def __call__(self, *inputs: Any, **options: Any) -> Array:
        if not (self.decode if options.get("decode") is None else options["decode"]):
            return super().__call__(*inputs, **options)
        options.pop("is_causal", None)  # With it, Flax 0.12.8 attends to position 0 only.
        variable = getattr(self, sharing.STAND_IN, None)
        if (
            not isinstance(node_in(variable), KVCache)
            or self.attention_fn is not nnx.dot_product_attention
            or (self.dropout_rate and options.get("deterministic") is False)
            or options.get("sow_weights")
            or options.get("input_positions") is not None
        ):
            return super().__call__(*inputs, **options)
        layer: Any = self

        def attend(queries: Array, keys: Array, values: Array, mask: Any, **_: Any) -> Array:
            length = layer.cached_key.shape[-3]
            mixed, cache = sharing.attend_as_flax(
                node_in(variable), length, queries, keys, values, mask
            )
            put_node(variable, cache)
            put_node(layer.cache_index, node_in(layer.cache_index) + 1)
            return mixed

        return call_with(self, attend, *inputs, **options)


@functools.cache
def _sharing(kind: type) -> type:
    """Returns the class in which `_Sharing` comes between a subclass's code and Flax's."""
    bases = (_Sharing,) if kind is nnx.MultiHeadAttention else (kind, _Sharing)
    return kind if issubclass(kind, _Sharing) else type(kind.__name__, bases, {})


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

    def run(self, fn: OnModule, decode: bool) -> Any:
        return fn(self._for_decoding() if decode else self.example())

    def allocate(self, fn: OnModule, batch: int, length: int, is_told_to_decode: bool) -> Any:
        module = self._for_decoding()
        (self.init_cache or _init_own_caches)(module, batch, length)
        # The caches of layers that turn out not to decode are never stored.
        every = _modules(module, nnx.MultiHeadAttention)
        layers = [x for x in every if is_told_to_decode or x.decode is not False]
        for fallback in (None, jnp.float32):  # Inputs in float32 promote weights that are not.
            for layer in layers:
                _init_attention(layer, batch, length, fallback)
            if all((x.dtype or x.key.kernel.dtype) == jnp.float32 for x in layers) or _runs(
                fn, module
            ):
                break
        for layer in layers:
            if type(layer).init_cache is nnx.MultiHeadAttention.init_cache:
                _add_stand_in(layer)
        if any(getattr(layer, "cross", False) for layer in layers):
            _read_source(fn, module)
        return nnx.split(module, self.cache_filter, ...)[:2]

    def run_cached(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        graph, changing = cache
        module = _merge(graph, nnx.split_state(self.state, self.cache_filter, ...)[1], changing)
        before = _numbers(module)
        output = fn(module)
        if changed := [key for key, x in _numbers(module).items() if before.get(key, x) != x]:
            raise ValueError(
                f"The module changes its attribute {changed[0]} in a step, which a compiled loop "
                "cannot follow. Keep it in an nnx.Cache."
            )
        nnx.pop(module, nnx.Intermediate)
        return output, (graph, nnx.state(module, self.cache_filter))

    def _for_decoding(self) -> Any:
        module = self.example()
        if getattr(module, "decode", None) is False:
            module.set_attributes(decode=True)
        return module


def _numbers(root: Any) -> dict[str, int]:
    return {
        ".".join(map(str, (*path, name))): x
        for path, node in nnx.iter_graph(root)
        if isinstance(node, nnx.Module)
        for name, x in vars(node).items()
        if type(x) is int
    }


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
    except ValueError:  # A fault other than the dtype, which the first step will name.
        pass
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
    dtype = layer.dtype or fallback or layer.key.kernel.dtype
    layer.init_cache((batch, length, layer.in_features), dtype)
    if isinstance(layer, MultiHeadAttention) and layer.cross:
        placeholder = jnp.zeros((batch, 1, layer.num_kv_heads, layer.head_dim), dtype)
        layer.kv_cache = nnx.Cache(SourceCache.create(placeholder, placeholder))
    nnx.update(layer, _stacked(layer, nnx.state(layer, nnx.Cache)))


def _add_stand_in(layer: Any) -> None:
    keys = node_in(layer.cached_key)
    empty = sharing.stand_in(jax.ShapeDtypeStruct(keys.shape[-4:], keys.dtype))
    setattr(layer, sharing.STAND_IN, nnx.Cache(_stacked(layer, empty)))


def _stacked(layer: Any, cache: Any) -> Any:
    """`init_cache` does not know of layers that `vmap` has stacked."""
    leading = layer.key.kernel.shape[:-3]
    return jax.tree.map(lambda x: jnp.broadcast_to(x, leading + x.shape), cache)


def _read_source(fn: OnModule, module: Any) -> None:
    """Fills the cross-attention caches from one call of a copy, so that nothing else advances."""
    copy = _merge(*nnx.split(module))
    pairs = zip(
        _modules(module, MultiHeadAttention), _modules(copy, MultiHeadAttention), strict=True
    )
    crossing = [(ours, twin) for ours, twin in pairs if ours.cross and ours.kv_cache is not None]
    for _, twin in crossing:
        twin.reads_source = True
    fn(copy, 1)
    for ours, twin in crossing:
        nnx.update(ours, nnx.state(twin, nnx.Cache))
