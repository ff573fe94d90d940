"""Calls a user's module, giving it those inputs that its signature asks for by an exact name."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

Method = str | Callable[..., Array]

_INFERENCE = {"deterministic": True, "train": False, "training": False, "is_training": False}
_INPUTS = ("positions", "source", "source_mask", "decode", *_INFERENCE)
_SOURCE_MASKS = dict.fromkeys(("src_mask", "memory_mask", "encoder_mask"), "source_mask")


@dataclasses.dataclass(frozen=True)
class Calls:
    """How to call a module. The first three are method names, or functions of the module.

    Attributes:
        aliases: For some parameters, the input that each gets.
        constants: For others, their values.
    """

    decoder: Method
    encoder: Method | None
    embedder: Method | None
    aliases: dict[str, str]
    constants: dict[str, Any]

    @classmethod
    def of(
        cls,
        call: Method | None,
        encode: Method | None,
        embed: Method | None,
        aliases: Mapping[str, str] | None,
        constants: dict[str, Any],
    ) -> Self:
        """Reads an adapter's keywords."""
        if unknown := set((aliases or {}).values()) - set(_INPUTS):
            raise ValueError(f"aliases can ask for {list(_INPUTS)}, but not for {sorted(unknown)}.")
        default = "decode" if encode is not None and embed is None else "__call__"
        return cls(call or default, encode, embed, dict(aliases or {}), constants)

    def encode(self, module: Any, inputs: dict[str, Any]) -> Any:
        """Returns the encoder's output. `inputs` holds "source" and, for ids, "source_mask"."""
        encoder = self._encoder(module)
        is_masked = "source_mask" in inputs and self._decoder(module).wants("source_mask")
        if is_masked and not encoder.wants("source_mask"):
            encoder.refuse(encoder.open_inputs(), "source_mask")
        return encoder(inputs["source"], **inputs)

    def embed(self, module: Any, tokens: Array) -> Array:
        """Returns what the decoder takes for `tokens` [rows, t]: embeddings, or the tokens."""
        return tokens if self.embedder is None else self._bound(module, self.embedder, 1)(tokens)

    def wanted(self, module: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Returns `inputs` without a source that only the encoder reads."""
        is_wanted = self._decoder(module).wants("source")
        return {name: x for name, x in inputs.items() if name != "source" or is_wanted}

    def decode(self, module: Any, x: Array, positions: Array, inputs: dict[str, Any]) -> Array:
        """Returns logits [rows, t, V] for tokens [rows, t], or for embeddings [rows, t, width].

        `inputs` may hold "encoded", "source", "source_mask" and "decode".
        """
        first = self.embed(module, x) if x.ndim == 2 else x
        encoded = (inputs["encoded"],) if "encoded" in inputs else ()
        logits = self._decoder(module)(
            first, *encoded, **{"decode": True, "positions": positions} | inputs
        )
        if jnp.shape(logits if hasattr(logits, "shape") else 0)[:-1] != x.shape[:2]:
            raise ValueError(
                f"The module must map tokens {list(x.shape[:2])} to logits [rows, t, vocabulary], "
                f"but returned {getattr(logits, 'shape', type(logits).__name__)}. If it takes and "
                "returns its cache, use jaxbeam.from_apply. If it only returns more than logits, "
                "pick them with call=lambda module, tokens: ..."
            )
        return logits

    def takes_source(self, module: Any) -> bool:
        """Says whether there is an encoder, a soft prompt, or a decoder that names the source."""
        return bool(self.encoder or self.embedder) or self._decoder(module).wants("source")

    def masks_source(self, module: Any) -> bool:
        """Says whether the decoder can tell a source's padding."""
        decoder = self._decoder(module)
        return self.embedder is None and (decoder.wants("source") or decoder.wants("source_mask"))

    def is_given_masks(self, module: Any) -> bool:
        """Says whether every method that reads the source takes its mask."""
        readers = [self._decoder(module), *([self._encoder(module)] if self.encoder else [])]
        return self.embedder is None and all(x.wants("source_mask") for x in readers)

    def is_told_to_decode(self, module: Any) -> bool:
        """Says whether the decoder is given `decode=True`, or is a function that might pass it."""
        is_named = self._decoder(module).wants("decode") or self.constants.get("decode")
        return bool(is_named) or not isinstance(self.decoder, str)

    def has_open_inputs(self, module: Any) -> bool:
        """Says whether `check_defaults` has anything to decide."""
        return bool(self._decoder(module).open_inputs())

    def check(self, module: Any) -> None:
        """Refuses keywords that no method takes, and parameters that nothing would fill."""
        decoder = self._decoder(module)
        methods = [decoder, *([self._encoder(module)] if self.encoder else [])]
        # A Linen module has its layers, which may serve to embed, only once it runs.
        if callable(self.embedder) or hasattr(module, self.embedder or ""):
            methods.append(self._bound(module, self.embedder or "", 1))
        taken = {name for method in methods for name in (*method.parameters, *method.constants)}
        if unknown := (self.constants.keys() | self.aliases.keys()) - taken:
            raise TypeError(f"The module's methods take no keyword {sorted(unknown)}.")
        for method in methods:
            method.refuse([p.name for p in method.unknown() if p.default is p.empty], "positions")
        if self.takes_source(module):  # It may be the source's mask, or the output's.
            decoder.refuse([x for x in decoder.open_inputs() if x == "mask"], "source_mask")

    def check_defaults(self, module: Any, is_cached: bool, has_counter: bool) -> None:
        """Refuses the decoder's optional inputs, unless their defaults are safe.

        One that is made up for each call, such as positions from 0, is right for a whole sequence.
        For one token it is right only if the module has another way to know where that stands.
        """
        decoder = self._decoder(module)
        if not is_cached:  # Without its mask, attention may see the padding after the sequence.
            decoder.refuse([x for x in decoder.open_inputs() if x == "mask"], "positions")
        elif not has_counter and not decoder.wants("positions"):
            decoder.refuse(decoder.open_inputs(), "positions")

    def _decoder(self, module: Any) -> "_Bound":
        is_given_encoding = self.encoder is not None and self.embedder is None
        return self._bound(module, self.decoder, 1 + is_given_encoding)

    def _encoder(self, module: Any) -> "_Bound":
        assert self.encoder is not None
        return self._bound(module, self.encoder, 1, mask="source_mask")

    def _bound(self, module: Any, method: Method, positional: int, **aliases: str) -> "_Bound":
        if not isinstance(method, str):
            fn = functools.partial(method, module)
        elif not callable(fn := getattr(module, method, None)):  # type: ignore[assignment]
            raise TypeError(
                f"The module has no method {method!r}. Name its own with call=, encode= or embed=."
            )
        every = list(inspect.signature(fn).parameters.values())
        named = [p for p in every[positional:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        # What a `functools.partial` has bound is settled.
        parameters = {p.name: p for p in named if p.name not in getattr(method, "keywords", ())}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in every)
        constants = {k: x for k, x in self.constants.items() if takes_any or k in parameters}
        meanings = {name: name for name in _INPUTS} | _SOURCE_MASKS | aliases | self.aliases
        inputs = {k: meanings[k] for k in parameters if k in meanings and k not in constants}
        return _Bound(fn, parameters, inputs, constants)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A method of a live module, and what its named `parameters` are given."""

    fn: Callable[..., Any]
    parameters: dict[str, inspect.Parameter]
    inputs: dict[str, str]
    constants: dict[str, Any]

    def __call__(self, /, *args: Any, **inputs: Any) -> Any:
        offered, keywords = _INFERENCE | inputs, {}
        for name, meaning in self.inputs.items():
            if meaning in offered:
                keywords[name] = offered[meaning]
            elif self.parameters[name].default is inspect.Parameter.empty:
                raise TypeError(
                    f"The module needs {name!r}, but this search has no {meaning} for it. Only a "
                    "decoder gets positions, and only a source of ids has a mask."
                )
        return self.fn(*args, **keywords, **self.constants)

    def wants(self, name: str) -> bool:
        return name in self.inputs.values()

    def unknown(self) -> list[inspect.Parameter]:
        settled = self.inputs.keys() | self.constants.keys()
        return [p for name, p in self.parameters.items() if name not in settled]

    def open_inputs(self) -> list[str]:
        """Lists the unknown parameters whose default is no plain setting, but None or an offset."""
        defaults = ((p.name, p.default) for p in self.unknown())
        return [name for name, x in defaults if x is None or type(x) is int]

    def refuse(self, names: list[str], likely: str) -> None:
        if not names:
            return
        default = self.parameters[names[0]].default
        is_required = default is inspect.Parameter.empty
        raise TypeError(
            f"The module takes {', '.join(map(repr, names))}, for a purpose that is not known. "
            f"Give each a constant, as in {names[0]}={'...' if is_required else default}; or, if "
            f"it stands for {likely}, pass aliases={{{names[0]!r}: {likely!r}}}; or write "
            "call=lambda module, tokens, positions: ... If the module takes its cache as an "
            "argument, use jaxbeam.from_apply."
        )
