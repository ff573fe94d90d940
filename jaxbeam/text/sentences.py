"""Splits a text into sentences, and joins their outputs again."""

import re
import unicodedata
from collections.abc import Sequence

import sentencex

from jaxbeam.core.result import Status
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis
from jaxbeam.text.layers import Values


def split(text: str, language: str | None) -> tuple[list[str], list[str]]:
    """Returns the sentences of `text`, and the white space before each. The first has none."""
    code = re.split("[-_]", language or "en")[0]
    spans: list[tuple[int, int]] = []
    start = position = 0
    for piece in map(str.strip, sentencex.segment(code, text)):
        position = text.index(piece, position) + len(piece)
        # A list's number, or a row of dots, would make a model invent a sentence.
        if any(map(str.isalpha, piece)):
            spans.append((start, position))
            start = len(text) - len(text[position:].lstrip())
    if len(spans) < 2:
        return [text], [""]
    spans[-1] = spans[-1][0], len(text.rstrip())
    ends = [0, *(end for _, end in spans)]
    return [text[a:b] for a, b in spans], [
        text[end:a] for end, (a, _) in zip(ends, spans, strict=False)
    ]


def gap_after(text: str, gap: str) -> str:
    """Returns what joins the next output to `text`. Chinese has no gap, but English needs one."""
    is_wide = not text or unicodedata.east_asian_width(text[-1]) in "WF"
    return gap or ("" if is_wide else " ")


def join(outputs: Sequence[Hypotheses], gaps: Sequence[str], values: Values) -> Hypotheses:
    """Returns the hypotheses of a text. The n-th is made of each sentence's n-th, or its last."""
    if len(outputs) == 1:
        return outputs[0]
    ranks = range(max(map(len, outputs)) if all(outputs) else 0)
    joined = (
        _joined([own[min(rank, len(own) - 1)] for own in outputs], gaps, values["stop"] or ())
        for rank in ranks
    )
    # Each sentence keeps to the constraints, but a phrase may also lie across two of them.
    # And a stop may come before the sentence that holds a required one.
    banned, required = values["suppress"] or (), values["require"] or ()
    return Hypotheses(
        x
        for x in joined
        if not any(phrase in x.text for phrase in banned)
        and (x.status != Status.STOP_SEQUENCE or all(phrase in x.text for phrase in required))
    )


def _joined(parts: Sequence[Hypothesis], gaps: Sequence[str], stops: Sequence[str]) -> Hypothesis:
    text, tokens, score, status = "", [], 0.0, Status.EOS
    for part, gap in zip(parts, gaps, strict=True):
        text += gap_after(text, gap) + part.text
        tokens += part.tokens
        score += part.score
        status = part.status if status == Status.EOS else status
        if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
            return Hypothesis(text[: min(ends)], tokens, score, Status.STOP_SEQUENCE)
        if part.status == Status.STOP_SEQUENCE:
            break
    return Hypothesis(text, tokens, score, status)
