"""The Linen side of `from_linen`."""

import dataclasses
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.linen as nn
import jax
from jax import Array

from jaxbeam.cache.kv_cache import KVCache
from jaxbeam.flax import linen, sharing
from jaxbeam.flax.adapter import Framework, OnModule
from jaxbeam.flax.constants import Constant

_STOCK_CALL = inspect.unwrap(nn.MultiHeadDotProductAttention.__call__)


def framework(
    module: nn.Module, variables: Mapping[str, Any], rngs: Mapping[str, Array] | None
) -> Framework:
    """Returns a copy of `module` that is deterministic, with its weights."""
    if not isinstance(module, nn.Module) or not isinstance(variables, Mapping):
        raise TypeError("from_linen takes a Linen module and its variables, as from module.init.")
    if not isinstance(rngs, Mapping | None):
        raise TypeError("rngs must map the names of the module's random streams to keys.")
    weights = {name: collection for name, collection in variables.items() if name != "cache"}
    return _Linen(Constant(_switched_on(module, "deterministic")), weights, dict(rngs or {}))


def _switched_on(settings: Any, flag: str) -> Any:
    names = {field.name for field in dataclasses.fields(settings)}
    changes: dict[str, Any] = {}
    if flag in names and getattr(settings, flag) is False:
        changes[flag] = True
    for name in names & {"config", "cfg"}:
        if dataclasses.is_dataclass(getattr(settings, name)):
            changes[name] = _switched_on(getattr(settings, name), flag)
    return dataclasses.replace(settings, **changes)


class _Linen(Framework):
    module: Constant
    variables: dict[str, Any]
    rngs: dict[str, Array]

    def example(self) -> Any:
        return self.module.value

    def is_plain(self) -> bool:
        return self.module.is_plain

    def with_spare_key(self, key: Array) -> Self:
        # Linen falls back on this stream for any that it lacks.
        return self.replace(rngs={"params": key} | self.rngs)

    def run(self, fn: OnModule, decode: bool) -> Any:
        return self._apply(fn, self.variables, decode)

    def allocate(self, fn: OnModule, batch: int, length: int, is_told_to_decode: bool) -> Any:
        with nn.intercept_methods(_keep_first_values), nn.intercept_methods(_prepare_attention):
            return self._with_cache(fn, {})[1]

    def run_cached(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        with nn.intercept_methods(_share_keys):
            return self._with_cache(fn, cache)

    def _with_cache(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        variables = self.variables | {"cache": cache}
        output, changed = self._apply(fn, variables, True, mutable=["cache"])
        return output, changed.get("cache", {})

    def _apply(self, fn: OnModule, variables: Any, decode: bool, **options: Any) -> Any:
        module = _switched_on(self.module.value, "decode") if decode else self.module.value
        rngs = self.with_spare_key(jax.random.key(0)).rngs
        return module.apply(variables, method=fn, rngs=rngs, **options)


def _keep_first_values(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Lets a module declare its cache, but keeps dummy tokens from advancing it."""
    module = context.module  # A bound copy, which lives only for this call.

    def variable(collection: str, *args: Any, **kwargs: Any) -> Any:
        declared = nn.Module.variable(module, collection, *args, **kwargs)
        if collection != "cache":
            return declared
        return types.SimpleNamespace(value=declared.value, is_mutable=declared.is_mutable)

    def put_variable(collection: str, name: str, value: Any) -> None:
        if not module.has_variable(collection, name):
            nn.Module.put_variable(module, collection, name, value)

    vars(module).update(variable=variable, put_variable=put_variable)
    return call(*args, **kwargs)


def _is_stock_decoding(context: Any) -> bool:
    """Says whether Flax's own attention is about to decode, be it for a subclass."""
    layer = context.module
    return (
        inspect.unwrap(context.orig_method.func) is _STOCK_CALL
        and layer.decode
        and layer.attention_fn is nn.dot_product_attention
    )


def _prepare_attention(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Has cross-attention keep its keys, and gives Flax's self-attention a stand-in."""
    layer = context.module
    if isinstance(layer, linen.MultiHeadDotProductAttention):
        vars(layer).update(reads_source=True)
    if not _is_stock_decoding(context):
        return call(*args, **kwargs)
    is_empty = not any(layer.has_variable("cache", name) for name in sharing.INCREMENTS)
    output = call(*args, **kwargs | {"mask": None})  # A mask for one token may not fit these.
    keys = layer.get_variable("cache", "cached_key")
    if is_empty and keys.ndim == 4:
        layer.put_variable("cache", sharing.STAND_IN, sharing.stand_in(keys))
    return output


def _share_keys(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Has Flax's attention attend through its stand-in, wherever that gives the same."""
    layer = context.module
    if (
        not _is_stock_decoding(context)
        or not isinstance(past := layer.get_variable("cache", sharing.STAND_IN), KVCache)
        or linen.has_special_weights(layer, kwargs.get("deterministic"))
    ):
        return call(*args, **kwargs)

    def attend(queries: Array, keys: Array, values: Array, mask: Any, module: Any = None) -> Array:
        length = layer.get_variable("cache", "cached_key").shape[-3]
        mixed, cache = sharing.attend_as_flax(past, length, queries, keys, values, mask)
        layer.put_variable("cache", sharing.STAND_IN, cache)
        layer.put_variable("cache", "cache_index", layer.get_variable("cache", "cache_index") + 1)
        return mixed

    vars(layer).update(decode=False, attention_fn=attend)
    try:
        return call(*args, **kwargs)
    finally:
        vars(layer).update(decode=True, attention_fn=nn.dot_product_attention)
