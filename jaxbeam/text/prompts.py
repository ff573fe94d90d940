"""Turns an input, a text or a chat, into the tokens that the model reads."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbeam.text import languages, plans, sentences
from jaxbeam.text.layers import Values
from jaxbeam.text.parts import Parts
from jaxbeam.text.tokenizer import Messages, check_unicode

Input = str | Messages

_USUAL_SOURCE = 512  # What T5 was trained on. It has no hard limit.


@dataclasses.dataclass(frozen=True)
class Prompt:
    """One row of a search.

    Attributes:
        ids: A language model's prompt, or an encoder-decoder's source.
        values: Its settings.
        number: Seeds its samples.
        continues: The output carries on its text.
        has_turns: It is a list of messages, and so is likely to come again with more.
    """

    ids: list[int]
    values: Values
    number: int
    continues: bool
    has_turns: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    """One input: a prompt for each sentence, and the gaps around them. None if blank."""

    prompts: list[Prompt]
    gaps: list[str]
    values: Values


def request(parts: Parts, given: Input, values: Values, number: int, name: str) -> Request:
    """Reads one input, or refuses it by `name`."""
    continued = continues(parts, _checked(given, name), values)
    # White space is a prompt like any other to a language model, if nothing else is said.
    is_prompt = continued and not values["task_prefix"]
    if isinstance(given, str) and (not given if is_prompt else sentences.is_blank(given)):
        return Request([], [], values)
    pieces: Sequence[Input] = [given]
    gaps, later, is_chat = ["", ""], values, not isinstance(given, str)
    if values["split_sentences"] and isinstance(given, str) and not plans.is_whole_output(values):
        check_unicode(given, name)
        pieces, gaps = sentences.split(given, values["source_language"])
        if values["forced_prefix"]:  # Nothing may come before it.
            pieces, gaps = [gaps[0] + pieces[0], *pieces[1:]], ["", *gaps[1:]]
    if len(pieces) > 1 and values["forced_prefix"]:
        if len(sentences.split(values["forced_prefix"], values["language"])[0]) > 1:
            raise ValueError(
                f"{name} is split into sentences, so forced_prefix cannot hold more than one. "
                "Turn split_sentences off."
            )
        later = values | {"forced_prefix": None, "prefix_bias": None}
    prompts = [
        Prompt(encode(parts, x, values, name), later if i else values, number, continued, is_chat)
        for i, x in enumerate(pieces)
    ]
    return Request(prompts, gaps, values)


def continues(parts: Parts, given: Input, values: Values) -> bool:
    """Says whether the output carries on the text of the input."""
    if parts.model.traits.start_id is not None:
        return False
    return not values["chat"] if isinstance(given, str) else given[-1]["role"] == "assistant"


def marks(parts: Parts, values: Values) -> languages.Marks:
    """Returns the control tokens around an input and at the start of its output."""
    tokenizer, first = parts.tokenizer, parts.generation.forced_bos_token_id
    usual = languages.Marks(*tokenizer.frame, parts.model.traits.start_id, first)
    return languages.marked(usual, tokenizer.inner, tokenizer.language_ids, values)


def encode(parts: Parts, given: Input, values: Values, name: str) -> list[int]:
    """Returns the ids of a whole input, if they leave room for the output."""
    ids = tokens(parts, given, values, name)
    if parts.model.traits.start_id is None:
        plans.limit(parts, values, len(ids), name)
    return ids


def tokens(parts: Parts, given: Input, values: Values, name: str) -> list[int]:
    """Returns the ids of a whole input, if the model can read as many."""
    if isinstance(_checked(given, name), str) and not values["chat"]:
        for setting in ("system", "tools"):
            if values[setting] is not None:
                raise ValueError(f"{setting} is part of a chat: turn chat on.")
        if not (text := values["task_prefix"] + given):
            raise ValueError(f"{name} is empty.")
        around = marks(parts, values)
        ids = [*around.before, *parts.tokenizer.read(text, values["special_tokens"], name)]
        ids += around.after
    else:
        chat = _messages(given, values)
        ids = parts.tokenizer.chat(chat, _tools(values["tools"]), values["special_tokens"], name)
    _check_length(parts, len(ids), values["max_input_tokens"], name)
    if not ids or max(ids) >= parts.vocab_size:
        found = repr(parts.tokenizer.label(max(ids))) if ids else "nothing"
        raise ValueError(f"{name} is read as {found}, for which the model has no token.")
    return ids


def _check_length(parts: Parts, length: int, allowed: int | None, name: str) -> None:
    traits = parts.model.traits
    hard = traits.max_source_length
    if hard is not None and length > hard:
        raise ValueError(f"{name} has {length} tokens, more than the model's {hard}. Split it.")
    if allowed is None and hard is None and traits.start_id is not None:
        allowed = _USUAL_SOURCE
    if allowed is not None and length > allowed:
        raise ValueError(
            f"{name} has {length} tokens, more than the limit of {allowed}. Split it, or raise "
            "max_input_tokens."
        )


def _checked(given: Any, name: str) -> Input:
    is_chat = (
        isinstance(given, list | tuple)
        and len(given) > 0
        and all(isinstance(x, Mapping) and isinstance(x.get("role"), str) for x in given)
        and all("content" in x or "tool_calls" in x for x in given)
    )
    if not isinstance(given, str) and not is_chat:
        raise TypeError(
            f'{name} must be a string, or a list of messages with a "role" and a "content"; got '
            f"{given!r:.60}."
        )
    return given


def _messages(given: Input, values: Values) -> Messages:
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages = [dict(turn) for turn in turns]
    for message in messages:
        if message["role"] == "user" and values["task_prefix"]:
            message["content"] = values["task_prefix"] + message["content"]
    if values["system"] is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": values["system"]})
    return messages


def _tools(given: Any) -> Any:
    try:
        return json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise ValueError(f"tools is not JSON: {error}.") from None
