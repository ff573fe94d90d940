"""Turns what is asked of an output's text into the keywords and processors of a search."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxbeam import processors

Decode = Callable[[Sequence[int]], str]


@dataclasses.dataclass(frozen=True)
class Constraints:
    """What is asked of the text. The fields are the settings of the same names."""

    stop: Sequence[str] | None = None
    suppress: Sequence[str] | None = None
    require: Sequence[str] | None = None
    boost: Sequence[str] | None = None
    boost_bonus: float | None = None
    choices: Sequence[str] | None = None
    forced_prefix: str | None = None
    prefix_bias: float | None = None
    regex: str | None = None
    json_schema: str | dict[str, Any] | None = None
    heal_prompt: bool | None = None
    special_tokens: bool | None = None


class Vocabulary:
    """The tokens of a transformers tokenizer, for a model with `size` logits."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size

    def encode(self, text: str, after_word: bool) -> list[int]:
        spaced = " " + text if after_word and text[:1].isalnum() else text
        return self.tokenizer.encode(spaced, add_special_tokens=False)


@dataclasses.dataclass(frozen=True)
class Steered:
    """How to search, and how to read the results."""

    prompts: list[list[int]]
    keywords: dict[str, Any]
    processors: list[processors.Processor]

    def text(self, index: int, tokens: Sequence[int], plain: Decode) -> str:
        """Returns the final text of a hypothesis of input `index`."""
        return plain(tokens)

    def settled_text(self, index: int, tokens: Sequence[int], plain: Decode) -> str:
        """Returns the start of `text` that no later token can change."""
        return plain(tokens).rstrip("\ufffd")


def steer(
    vocabulary: Vocabulary,
    settings: Constraints,
    prompts: Sequence[Sequence[int]],
    continues_prompt: bool,
) -> Steered:
    """Returns how to decode `prompts` so that the outputs hold to `settings`."""
    if settings.regex is not None or settings.json_schema is not None or settings.heal_prompt:
        raise NotImplementedError("regex, json_schema and heal_prompt")

    def words(texts: Sequence[str], after_word: bool = True) -> list[list[int]]:
        return [vocabulary.encode(text, after_word) for text in texts]

    keywords: dict[str, Any] = {}
    chain = []
    if settings.forced_prefix is not None:
        keywords["forced_prefix"] = words([settings.forced_prefix], continues_prompt) * len(prompts)
    if settings.prefix_bias is not None:
        keywords["prefix_bias"] = settings.prefix_bias
    if settings.stop:
        keywords["stop_sequences"] = words(settings.stop) + words(settings.stop, False)
    if settings.require:
        keywords["required_phrases"] = [words(settings.require)] * len(prompts)
    if banned := settings.suppress:
        chain.append(processors.suppress_sequences(words(banned) + words(banned, False)))
    if settings.choices is not None:
        chain.append(processors.choices(words(settings.choices, continues_prompt)))
    if settings.boost:
        chain.append(processors.boost_phrases(words(settings.boost), settings.boost_bonus or 1.0))
    return Steered([list(prompt) for prompt in prompts], keywords, chain)
