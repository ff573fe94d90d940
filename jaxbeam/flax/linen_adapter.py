"""The Linen side of `from_linen`."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from jaxbeam.flax.adapter import Framework, OnModule
from jaxbeam.flax.constants import Constant


def framework(module: nn.Module, variables: Mapping[str, Any]) -> Framework:
    """Returns a copy of `module` that is set up for decoding, with its weights."""
    if not isinstance(module, nn.Module) or not isinstance(variables, Mapping):
        raise TypeError("from_linen takes a Linen module and its variables, as from module.init.")
    weights = {name: collection for name, collection in variables.items() if name != "cache"}
    return _Linen(Constant(_for_decoding(module)), weights)


def _for_decoding(settings: Any) -> Any:
    names = {field.name for field in dataclasses.fields(settings)}
    changes: dict[str, Any] = {
        name: True
        for name in names & {"decode", "deterministic"}
        if getattr(settings, name) is False
    }
    for name in names & {"config", "cfg"}:
        if dataclasses.is_dataclass(getattr(settings, name)):
            changes[name] = _for_decoding(getattr(settings, name))
    return dataclasses.replace(settings, **changes)


class _Linen(Framework):
    module: Constant
    variables: dict[str, Any]

    def example(self) -> Any:
        return self.module.value

    def is_plain(self) -> bool:
        return self.module.is_plain

    def run(self, fn: OnModule) -> Any:
        return self.module.value.apply(self.variables, method=fn)

    def allocate(self, fn: OnModule, batch: int, length: int) -> Any:
        with nn.intercept_methods(_keep_first_values):
            return self.run_cached(fn, {})[1]

    def run_cached(self, fn: OnModule, cache: Any) -> tuple[Any, Any]:
        variables = self.variables | {"cache": cache}
        output, changed = self.module.value.apply(variables, method=fn, mutable=["cache"])
        return output, changed.get("cache", {})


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
