"""The bytes that each token adds to an output, and the tokens that spell a text."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
UNKNOWN = "\uffff"
"""Stands for the unknown token while stop strings are looked for. No text has this character."""


class Vocabulary:
    """The output side of a transformers tokenizer. It reads the tokens when they are first needed.

    Args:
        tokenizer: The tokenizer.
        size: How many logits the model has.
        eos_ids: The model's end tokens, if the tokenizer does not know them all.
        spells_controls: Control tokens, other than ends and padding, stand for their names.
        control_ids: Control tokens that the tokenizer may not call special, such as languages.
    """

    def __init__(
        self,
        tokenizer: Any,
        size: int,
        eos_ids: Iterable[int] = (),
        spells_controls: bool = False,
        control_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer, self.size = tokenizer, size
        self._eos_ids, self._spells_controls = tuple(eos_ids), spells_controls
        self._control_ids = tuple(control_ids)
        self._backend = getattr(tokenizer, "backend_tokenizer", None)

    @functools.cached_property
    def with_controls(self) -> "Vocabulary":
        """The same vocabulary, in which control tokens are text."""
        return Vocabulary(self.tokenizer, self.size, self._eos_ids, True, self._control_ids)

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """Maps the name of each control token to its id."""
        tokenizer = self.tokenizer
        added = {x.content: i for i, x in tokenizer.added_tokens_decoder.items() if x.special}
        added |= getattr(tokenizer, "lang_token_to_id", {})  # M2M100's, which it may not mark
        added |= {tokenizer.convert_ids_to_tokens(i): i for i in self._control_ids}
        return (
            dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)) | added
        )

    @functools.cached_property
    def pieces(self) -> list[bytes | None]:
        """Each token's bytes, or None for a control token and an id that has no token.

        A token that is neither and adds nothing, such as one of Whisper's timestamps, has b"".
        """
        tokenizer, ids = self.tokenizer, range(self.size)
        if self._backend is None:
            names = [self._name(token) for token in ids]
        else:
            names = list(map(self._backend.id_to_token, ids))
        pieces = self._as_bytes([name or "" for name in names])
        for token, added in tokenizer.added_tokens_decoder.items():
            if token < self.size and not added.special:
                is_shown = added.content.isspace() or tokenizer.decode([token])
                pieces[token] = pieces[token] if is_shown else b""
        never = {tokenizer.unk_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        for name, token in self.controls.items():
            if token is not None and token < self.size:
                is_text = self._spells_controls and token not in (*never, *self._eos_ids)
                pieces[token] = name.encode() if is_text else None
        absent = (None, tokenizer.unk_token)
        return [None if name in absent else x for name, x in zip(names, pieces, strict=True)]

    @functools.cached_property
    def columns(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """The ids of the tokens that have bytes, longest first, and their first bytes, second..."""
        lengths = np.array([len(piece or b"") for piece in self.pieces])
        joined = np.frombuffer(self._joined, np.uint8)
        ids = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        starts, lengths = (lengths.cumsum() - lengths)[ids], lengths[ids]
        return ids, [joined[starts[lengths > at] + at] for at in range(lengths[0])]

    @functools.cached_property
    def silent(self) -> np.ndarray:
        """Marks the tokens [V] that may come anywhere, and add no text."""
        return np.array([piece == b"" for piece in self.pieces])

    @functools.cached_property
    def opens_with_space(self) -> bool:
        """Whether a new text starts with a space that is no part of it."""
        from transformers import WhisperTokenizer

        # Whisper's model writes that space, though its tokenizer does not.
        return self.adds_space or isinstance(self.tokenizer, WhisperTokenizer)

    @functools.cached_property
    def has_byte_fallback(self) -> bool:
        """Whether tokens such as <0xC3> stand for one byte."""
        return self._backend is None or self._decoded("<0x41>") == "A"

    def is_fallback(self, token: int) -> bool:
        """Says whether `token` is such a byte."""
        return self.has_byte_fallback and bool(_BYTE_TOKEN.fullmatch(self._name(token) or ""))

    def is_control(self, token: int) -> bool:
        """Says whether `token` is a control token."""
        return token in self.controls.values()

    def read(self, tokens: Iterable[int]) -> bytes:
        """Returns the bytes of `tokens`. The unknown token leaves a mark."""
        pieces, unknown = self.pieces, self._unknown
        return b"".join(pieces[x] or (UNKNOWN.encode() if x == unknown else b"") for x in tokens)

    def spell(self, name: str, texts: Sequence[bytes]) -> list[list[int]]:
        """Returns tokens for each text: the tokenizer's own if they give just those bytes.

        Raises:
            ValueError: No tokens do. The message names the setting `name`, and the character.
        """
        strings = [text.decode(errors="replace") for text in texts]
        if self.adds_space:
            strings = [string.removeprefix(" ") for string in strings]
        pieces = self.pieces

        def gives(tokens: list[int], text: bytes) -> bool:
            parts: list[Any] = [pieces[x] if x < self.size else None for x in tokens]
            return all(parts) and b"".join(parts) == text

        return [
            own if gives(own, text) else self._fewest(name, text)
            for own, text in zip(self._encode(strings), texts, strict=True)
        ]

    def check_characters(self, name: str, characters: Iterable[str]) -> None:
        """Refuses a character that no token holds, and that no tokens spell together."""
        self.spell(name, [x for x in map(str.encode, characters) if x not in self._joined])

    @functools.cached_property
    def _joined(self) -> bytes:
        return b"".join(filter(None, self.pieces))

    def _fewest(self, name: str, text: bytes) -> list[int]:
        """Returns the fewest tokens that give `text`."""
        ids, longest = self._ids, len(self.columns[1])
        best = {0: (0, 0)}  # For each length that tokens reach: how many, and where the last starts
        for end in range(1, len(text) + 1):
            starts = range(max(0, end - longest), end)
            if ways := [(best[i][0] + 1, i) for i in starts if i in best and text[i:end] in ids]:
                best[end] = min(ways)
        if (end := max(best)) < len(text):
            whole = text.decode(errors="replace")
            character = whole[len(text[:end].decode(errors="ignore"))]
            within = "" if whole.strip(" ") == character else f" in {whole.strip(' ')[:80]!r}"
            raise ValueError(f"{name}: the model's vocabulary cannot spell {character!r}{within}.")
        tokens = []
        while end:
            start = best[end][1]
            tokens.append(ids[text[start:end]])
            end = start
        return tokens[::-1]

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        # A later token wins, since the bytes to fall back on come first.
        return {piece: token for token, piece in enumerate(self.pieces) if piece}

    @functools.cached_property
    def _unknown(self) -> int | None:
        tokenizer = self.tokenizer  # GPT-2's calls its end token unknown too.
        return None if tokenizer.unk_token == tokenizer.eos_token else tokenizer.unk_token_id

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before every text."""
        return self.read(self._encode(["a"])[0]).startswith(b" ")

    def _encode(self, texts: list[str]) -> list[list[int]]:
        side = "text_target" if hasattr(self.tokenizer, "spm_target") else "text"  # Marian has two.
        options = {side: texts, "add_special_tokens": False, "verbose": False}
        return self.tokenizer(**options)["input_ids"] if texts else []

    def _name(self, token: int) -> str | None:
        try:
            return self.tokenizer.convert_ids_to_tokens(token)
        except IndexError:  # A model may have more logits than there are tokens.
            return None

    def _decoded(self, name: str) -> str:
        """Returns what the token `name` adds after other text."""
        assert self._backend is not None
        decoder = self._backend.decoder
        return f" {name}" if decoder is None else decoder.decode(["a", name])[1:]

    def _as_bytes(self, names: list[str]) -> list[bytes | None]:
        if self._backend is not None and self._decoded("Ġ") == " ":
            return [_from_byte_level(name) for name in names]

        def as_bytes(name: str) -> bytes:
            if self.has_byte_fallback and (match := _BYTE_TOKEN.fullmatch(name)):
                return bytes.fromhex(match[1])
            return (self._decoded(name) if self._backend else name.replace("▁", " ")).encode()

        return list(map(as_bytes, names))


# Byte-level BPE writes a printable byte as itself, and the others as the characters from U+0100 on.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {0x100 + place: byte for place, byte in enumerate(_HIDDEN_BYTES)}


def _from_byte_level(name: str) -> bytes:
    try:
        return name.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:  # An added token is stored as plain text.
        return name.encode()
