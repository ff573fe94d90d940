"""Calls a user's module, giving it those inputs that its signature asks for."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

from jax import Array

Method = str | Callable[..., Array]

_INFERENCE = {"deterministic": True, "train": False, "training": False, "is_training": False}


@dataclasses.dataclass(frozen=True)
class Calls:
    """How to call a module: `decoder` and `encoder` are method names or functions of the module."""

    decoder: Method
    encoder: Method | None
    keywords: dict[str, Any]

    def encode(self, module: Any, source: Array, source_mask: Array) -> Any:
        """Returns the encoder's output."""
        assert self.encoder is not None
        return self._call(_bind(module, self.encoder), source, source_mask=source_mask)

    def decode(self, module: Any, tokens: Array, positions: Array, source: dict[str, Any]) -> Array:
        """Returns logits [rows, t, V]. `source` holds "encoded", "source" and "source_mask"."""
        encoded = (source["encoded"],) if source else ()
        inputs = {"decode": True, "positions": positions, **source}
        logits = self._call(_bind(module, self.decoder), tokens, *encoded, **inputs)
        shape = getattr(logits, "shape", type(logits).__name__)
        if len(shape) != 3 or shape[:2] != tokens.shape:
            raise ValueError(
                f"The module must map tokens {list(tokens.shape)} to logits [rows, t, vocabulary], "
                f"but returned {shape}. Adapt it with call=lambda module, tokens: ..."
            )
        return logits

    def masks_source(self, module: Any) -> bool:
        """Says whether the decoder can tell a source's padding."""
        names = _parameters(_bind(module, self.decoder))[2:]
        return any(name == "source" or _is_source_mask(name) for name in names)

    def _call(self, fn: Callable[..., Any], *args: Any, **inputs: Any) -> Any:
        offered = _INFERENCE | inputs | self.keywords
        keywords = {}
        for name in _parameters(fn)[len(args) :]:
            if name in offered:
                keywords[name] = offered[name]
            elif "source_mask" in inputs and _is_source_mask(name):
                keywords[name] = inputs["source_mask"]
        return fn(*args, **keywords)

    def check(self, module: Any) -> None:
        """Refuses keywords that no call takes."""
        methods = filter(None, (self.decoder, self.encoder))
        taken = {name for method in methods for name in _parameters(_bind(module, method))}
        if unknown := self.keywords.keys() - taken:
            raise TypeError(f"The module's methods take no keyword {sorted(unknown)}.")


def _bind(module: Any, method: Method) -> Callable[..., Any]:
    return getattr(module, method) if isinstance(method, str) else functools.partial(method, module)


def _parameters(fn: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(fn).parameters)


def _is_source_mask(name: str) -> bool:
    """A decoder's other masks, such as `target_mask`, must not be given the source's."""
    stem = name.removesuffix("mask").rstrip("_")
    return name.endswith("mask") and stem in (
        "",
        "source",
        "src",
        "encoder",
        "enc",
        "encoded",
        "memory",
    )
