"""Tells a translation model with several languages which to read and which to write."""

import dataclasses
import re
from typing import Any

from jaxbeam.text.layers import Values

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")


@dataclasses.dataclass(frozen=True)
class Marks:
    """The control tokens of one search.

    Attributes:
        before: Those before the input.
        after: Those after it.
        start: The decoder's prompt, for an encoder-decoder.
        first: The token that the output must start with.
    """

    before: list[int]
    after: list[int]
    start: int | None
    first: int | None


def ids_of(tokenizer: Any) -> dict[str, int]:
    """Returns the token of each language that one of transformers' tokenizers has a code for."""
    if _is(tokenizer, "MarianTokenizer"):
        codes = tokenizer.supported_language_codes
        return {code[2:-2]: tokenizer.convert_tokens_to_ids(code) for code in codes}
    if _is(tokenizer, "NllbTokenizer"):
        added = tokenizer.get_added_vocab()
        return {code: token for code, token in added.items() if _NLLB_CODE.fullmatch(code)}
    return dict(getattr(tokenizer, "lang_code_to_id", {}))


def marked(usual: Marks, tokenizer: Any, ids: dict[str, int], values: Values) -> Marks:
    """Returns the checkpoint's `usual` marks with the languages of the settings in them."""
    target, source = values["language"], values["source_language"]
    if not ids:
        if target is not None:
            raise ValueError("language is set, but this model has no languages to choose from.")
        return usual

    def token(setting: str, code: str | None) -> int:
        if code not in ids:
            fault = "is not set" if code is None else f"{code!r} is unknown to this model"
            raise ValueError(f"{setting} {fault}. Give one of: {', '.join(sorted(ids))}.")
        return ids[code]

    if _is(tokenizer, "MarianTokenizer"):
        if target is None and (len(ids) == 1 or values["special_tokens"]):
            return usual  # There is no choice, or the text may carry its own >>code<<.
        return dataclasses.replace(usual, before=[*usual.before, token("language", target)])

    changes: dict[str, Any] = {}
    if source is not None:
        swap = {ids.get(tokenizer.src_lang): token("source_language", source)}
        for side in ("before", "after"):
            changes[side] = [swap.get(x, x) for x in getattr(usual, side)]
    # A checkpoint for one target may name it in its generation config or in its tokenizer.
    if target is not None or not {usual.start, usual.first}.intersection(ids.values()):
        place = "start" if _is(tokenizer, "MBartTokenizer") else "first"
        changes[place] = token("language", tokenizer.tgt_lang if target is None else target)
    return dataclasses.replace(usual, **changes)


def _is(tokenizer: Any, kind: str) -> bool:
    """`isinstance` by name, which spares importing the classes of other families."""
    return any(base.__name__ == kind for base in type(tokenizer).__mro__)
