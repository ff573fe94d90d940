"""`from_nnx`, and beam-aware attention for NNX."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxbeam.core.cache import is_node
from jaxbeam.core.kv_cache import KVCache, SourceCache
from jaxbeam.core.model import Model
from jaxbeam.core.pytree import static
from jaxbeam.flax import attention
from jaxbeam.flax.adapter import Framework, Use, adapt

__all__ = ["MultiHeadAttention", "from_nnx"]

_NOT_WEIGHTS = nnx.Not(nnx.Any(nnx.Param, nnx.BatchStat, nnx.RngState))


def from_nnx(
    module: nnx.Module,
    *,
    cache_filter: Any = _NOT_WEIGHTS,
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
    return adapt(_Nnx(*nnx.split(copy), cache_filter, init_cache), **keywords)


@dataclasses.dataclass(frozen=True)
class _CausalByCache:
    """Flax 0.12 takes a decoding step's one query to be position 0, if `is_causal` is set."""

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

    def run(self, use: Use) -> Any:
        return use(self.example())

    def allocate(self, use: Any, batch: int, length: int, source_length: int | None) -> Any:
        module = self.example()
        (self.init_cache or _init_own_caches)(module, batch, length)
        layers = [x for x in _modules(module, nnx.MultiHeadAttention) if x.decode is not False]
        for fallback in (None, jnp.float32):  # Inputs in float32 promote weights that are not.
            for layer in layers:
                _init_attention(
                    layer,
                    batch,
                    source_length if getattr(layer, "cross", False) else length,
                    fallback,
                )
            if all((x.dtype or x.key.kernel.dtype) == jnp.float32 for x in layers) or _runs(
                use, module
            ):
                break
        if any(getattr(layer, "cross", False) for layer in layers):
            _read_source(use, module)
        return nnx.split(module, self.cache_filter, ...)[:2]

    def run_cached(self, use: Use, cache: Any) -> tuple[Any, Any]:
        graph, changing = cache
        module = _merge(graph, nnx.split_state(self.state, self.cache_filter, ...)[1], changing)
        output = use(module)
        nnx.pop(module, nnx.Intermediate)
        return output, (graph, nnx.state(module, self.cache_filter))


def _merge(graph: Any, *states: Any) -> Any:
    """Returns a module with variables of its own."""
    return nnx.merge(graph, *jax.tree.map(lambda x: x, states))


def _modules(root: Any, kind: type) -> Iterator[Any]:
    return (node for _, node in nnx.iter_graph(root) if isinstance(node, kind))


def _runs(use: Any, module: Any) -> bool:
    graph, state = nnx.split(module)
    try:
        jax.eval_shape(lambda state: use(_merge(graph, state), 1), state)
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


def _init_attention(layer: Any, batch: int, length: int | None, fallback: Any) -> None:
    kernel = layer.key.kernel
    layer.init_cache((batch, length, layer.in_features), layer.dtype or fallback or kernel.dtype)
    stacked = kernel.shape[:-3]  # `init_cache` does not know of layers stacked by vmap.
    cache = nnx.state(layer, nnx.Cache)
    nnx.update(layer, jax.tree.map(lambda x: jnp.broadcast_to(x, stacked + x.shape), cache))


def _read_source(use: Any, module: Any) -> None:
    """Fills the cross-attention caches from one call of a copy, so that nothing else advances."""
    copy = _merge(*nnx.split(module))
    pairs = zip(
        _modules(module, MultiHeadAttention), _modules(copy, MultiHeadAttention), strict=True
    )
    crossing = [(ours, twin) for ours, twin in pairs if ours.cross and ours.decode is not False]
    for _, twin in crossing:
        twin.reads_source = True
    use(copy, 1)
    for ours, twin in crossing:
        nnx.update(ours, nnx.state(twin, nnx.Cache))


class MultiHeadAttention(nnx.MultiHeadAttention):
    """Flax's layer, with a cache that beams share and that never moves.

    Its other arguments and its parameters are Flax's. The four below are as in
    `jaxbeam.linen.MultiHeadDotProductAttention`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        *args: Any,
        num_kv_heads: int | None = None,
        rotary: attention.Rotary = None,
        window: int | None = None,
        cross: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_heads, in_features, *args, **kwargs)
        is_stock = self.attention_fn is nnx.dot_product_attention
        self.num_kv_heads = num_kv_heads or self.key.kernel.shape[-2]
        attention.check_settings(num_heads, self.num_kv_heads, cross, rotary, window, is_stock)
        self.rotary, self.window, self.cross, self.reads_source = rotary, window, cross, False
        self.memory: Any = nnx.data(None)
        for projection in (self.key, self.value):  # Not every Flax that we support groups heads.
            projection.out_features = (self.num_kv_heads, self.head_dim)
            nnx.update(
                projection,
                jax.tree.map(lambda x: x[..., : self.num_kv_heads, :], nnx.state(projection)),
            )

    def init_cache(self, input_shape: Any, dtype: Any = jnp.float32) -> None:
        """Allocates the cache for inputs [batch, length, features]; for `cross`, the source's."""
        batch, length, _ = input_shape
        empty = KVCache.create(
            batch=batch,
            length=length,
            heads=self.num_kv_heads,
            depth=self.head_dim,
            dtype=dtype,
            window=self.window,
        )
        self.memory = nnx.Cache(SourceCache(*empty.keys, *empty.values) if self.cross else empty)

    def __call__(  # type: ignore[override]
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        rngs: Any = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
    ) -> Array:
        inputs_k = inputs_q if inputs_k is None else inputs_k
        queries, keys = self.query(inputs_q), self.key(inputs_k)
        values = self.value(inputs_k if inputs_v is None else inputs_v)
        if self.query_ln is not None and self.key_ln is not None:
            queries, keys = self.query_ln(queries), self.key_ln(keys)
        if not (self.decode if decode is None else decode):
            stock = self._stock(deterministic, rngs, sow_weights)
            return self.out(
                attention.attend_uncached(
                    stock, queries, keys, values, mask, self.rotary, self.window, is_causal
                )
            )
        if self.memory is None:
            raise ValueError("Decoding needs a cache: use from_nnx, or call init_cache first.")
        (memory,), form = jax.tree.flatten(self.memory, is_leaf=is_node)
        if self.cross:
            memory = SourceCache.create(keys, values) if self.reads_source else memory
            mixed = attention.attend_to_source(memory, queries, mask)
        else:
            mixed, memory = attention.attend_to_past(
                memory, queries, keys, values, mask, self.rotary
            )
        self.memory.update_from_state(jax.tree.unflatten(form, [memory]))
        return self.out(mixed)

    def _stock(
        self, deterministic: bool | None, rngs: Any, sow_weights: bool
    ) -> Callable[..., Array]:
        fixed = not self.dropout_rate or bool(
            self.deterministic if deterministic is None else deterministic
        )
        stream: Any = (
            rngs.dropout if isinstance(rngs, nnx.Rngs) else self.rngs if rngs is None else rngs
        )
        shared = ("dropout_rate", "broadcast_dropout", "dtype", "precision")
        return functools.partial(
            nnx.dot_product_attention,
            deterministic=fixed,
            dropout_rng=None if fixed else stream(),
            module=self if sow_weights else None,
            **{key: getattr(self, key) for key in shared},
        )
