"""Calls a user's module, giving it those inputs that its signature asks for."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from jax import Array

Method = str | Callable[..., Array]

_INFERENCE = {"deterministic": True, "train": False, "training": False, "is_training": False}


@dataclasses.dataclass(frozen=True)
class Calls:
    """How to call a module: `decoder` and `encoder` are method names or functions of the module."""

    decoder: Method
    encoder: Method | None
    keywords: dict[str, Any]

    @classmethod
    def of(cls, call: Method | None, encode: Method | None, keywords: dict[str, Any]) -> Self:
        """Reads an adapter's `call` and `encode`."""
        return cls(call or ("__call__" if encode is None else "decode"), encode, keywords)

    def encode(self, module: Any, inputs: dict[str, Any]) -> Any:
        """Returns the encoder's output. `inputs` holds "source" and, for ids, "source_mask"."""
        assert self.encoder is not None
        return self._call(_bind(module, self.encoder), inputs["source"], **inputs)

    def wanted(self, module: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Returns `inputs` without a source that only the encoder reads."""
        is_wanted = "source" in self._decoder_names(module)
        return {name: x for name, x in inputs.items() if name != "source" or is_wanted}

    def decode(self, module: Any, tokens: Array, positions: Array, source: dict[str, Any]) -> Array:
        """Returns logits [rows, t, V]. `source` may hold "encoded", "source" and "source_mask"."""
        encoded = (source["encoded"],) if "encoded" in source else ()
        inputs = {"decode": True, "positions": positions, **source}
        logits = self._call(_bind(module, self.decoder), tokens, *encoded, **inputs)
        shape = getattr(logits, "shape", type(logits).__name__)
        if len(shape) != 3 or shape[:2] != tokens.shape:
            raise ValueError(
                f"The module must map tokens {list(tokens.shape)} to logits [rows, t, vocabulary], "
                f"but returned {shape}. Adapt it with call=lambda module, tokens: ..."
            )
        return logits

    def takes_source(self, module: Any) -> bool:
        """Says whether there is an encoder, or a decoder that names the source."""
        return self.encoder is not None or "source" in self._decoder_names(module)

    def masks_source(self, module: Any) -> bool:
        """Says whether the decoder can tell a source's padding."""
        return any(x == "source" or _is_source_mask(x) for x in self._decoder_names(module))

    def is_given_masks(self, module: Any) -> bool:
        """Says whether every method that reads the source takes its mask."""
        readers = [self._decoder_names(module)]
        if self.encoder is not None:
            readers.append(_parameters(_bind(module, self.encoder))[1:])
        return all(any(map(_is_source_mask, names)) for names in readers)

    def _decoder_names(self, module: Any) -> list[str]:
        """Returns the decoder's parameters that may be filled by name."""
        names = _parameters(_bind(module, self.decoder))[1 if self.encoder is None else 2 :]
        return [name for name in names if name not in self.keywords]

    def _call(self, fn: Callable[..., Any], /, *args: Any, **inputs: Any) -> Any:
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
    if not isinstance(method, str):
        return functools.partial(method, module)
    if not callable(bound := getattr(module, method, None)):
        raise TypeError(f"The module has no method {method!r}. Name its own with call= or encode=.")
    return bound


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
