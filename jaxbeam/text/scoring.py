"""Scores given texts as outputs."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jaxbeam.api.scoring import score
from jaxbeam.core.result import Status
from jaxbeam.text import prompts
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis
from jaxbeam.text.layers import Values
from jaxbeam.text.parts import Parts
from jaxbeam.text.prompts import Input

_ROWS = 16  # Each holds a row of logits for every token.


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A text to score: its `ids`, after the decoder's `prompt`."""

    text: str
    ids: list[int]
    prompt: list[int]
    source: list[int] | None


def per_input(candidates: Any, count: int, is_lone: bool) -> Any:
    """Returns a list of candidates for each of `count` inputs. A lone input's may stand alone."""
    if is_lone and all(isinstance(text, str) for text in candidates):
        return [candidates]
    if len(candidates) != count:
        raise ValueError(
            f"candidates needs a list for each of {count} inputs; got {len(candidates)}."
        )
    return candidates


def check_texts(texts: Any, name: str) -> None:
    """Refuses an input's candidates unless they are a list of strings."""
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{name} needs a list of strings as its candidates, got {texts!r:.60}.")


def read(parts: Parts, given: Input, texts: Any, values: Values, name: str) -> list[Candidate]:
    """Reads one input and its candidates, or refuses them by `name`."""
    check_texts(texts, name)
    prompt, marks = prompts.tokens(parts, given, values, name), prompts.marks(parts, values)
    source, of_it = None, f"A candidate for {name}"
    if isinstance(given, str) and prompts.continues(parts, given, values):
        # A word gets its space, as a choice does.
        spaced = [" " * (x[:1].isalnum() and not given[-1:].isspace()) + x for x in texts]
        wholes = [prompts.tokens(parts, given + text, values, of_it) for text in spaced]
        # A candidate may join the prompt's last token. All are then scored from before it.
        columns = zip(prompt, *wholes, strict=False)
        shared = len(list(itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)))
        prompt, outputs = prompt[:shared], [ids[shared:] for ids in wholes]
    else:
        ending = _ending(parts, prompt)
        outputs = [parts.tokenizer.read(x, values["special_tokens"], of_it, True) for x in texts]
        outputs = [ids if ids[-1:] == ending else ids + ending for ids in outputs]
        if marks.start is not None:
            source, prompt = prompt, [x for x in (marks.start, marks.first) if x is not None]
    context = parts.model.traits.max_length
    for text, ids in zip(texts, outputs, strict=True):
        if not ids or not prompt:
            raise ValueError(f"{of_it}, {text!r}, has no token of its own to score.")
        if context is not None and len(prompt) + len(ids) > context:
            raise ValueError(f"{of_it} does not fit the model's context of {context} tokens.")
    return [Candidate(text, ids, prompt, source) for text, ids in zip(texts, outputs, strict=True)]


def scored(parts: Parts, lists: Sequence[list[Candidate]], rows: int | None) -> list[Hypotheses]:
    """Returns each list of candidates with their total log-probabilities, `rows` at a time."""
    flat = [candidate for own in lists for candidate in own]
    flat.sort(key=lambda x: len(x.ids) + len(x.source or x.prompt))
    done, size = {}, rows or _ROWS
    for start in range(0, len(flat), size):
        batch = flat[start : start + size]
        source = None if batch[0].source is None else [x.source for x in batch]
        result = score(
            parts.model, [x.prompt for x in batch], [x.ids for x in batch], source=source
        )
        scores, status = jax.device_get((result.scores[:, 0], result.status[:, 0]))
        for x, total, why in zip(batch, scores, status, strict=True):
            done[id(x)] = Hypothesis(x.text, x.ids, float(total), Status(why))
    return [Hypotheses(done[id(candidate)] for candidate in own) for own in lists]


def _ending(parts: Parts, prompt: list[int]) -> list[int]:
    """Returns the EOS of an output. Of several, it is the one that ended a chat's last turn."""
    eos_ids = parts.model.traits.eos_id
    return [token for token in (*eos_ids[:1], *prompt) if token in eos_ids][-1:]
