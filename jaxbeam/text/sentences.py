"""Splits a text into sentences, and joins their outputs again."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

import sentencex

from jaxbeam.core.result import Status
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis
from jaxbeam.text.layers import Values


def split(text: str, language: str | None) -> tuple[list[str], list[str]]:
    """Returns the sentences of `text`, and the gaps before, between and after them.

    No sentence runs past its line. A gap is white space, and any lines that have no letter.
    """
    code = re.split("[-_]", language or "en")[0]
    spans = [
        (line.start() + start, line.start() + end)
        for line in re.finditer(r"\S(?:[^\r\n]*\S)?", text)
        for start, end in _spans(line[0], code)
    ]
    edges = [0, *itertools.chain(*spans), len(text)]
    gaps = [text[end:start] for end, start in zip(edges[::2], edges[1::2], strict=True)]
    for outer in (0, -1):
        gaps[outer] *= not gaps[outer].isspace()
    if not spans or gaps == ["", ""]:
        return [text], ["", ""]
    return [text[start:end] for start, end in spans], gaps


def _spans(line: str, language: str) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    start = position = 0
    for piece in map(str.strip, sentencex.segment(language, line)):
        position = line.index(piece, position) + len(piece)
        # A list's number, or a row of dots, would make a model invent a sentence.
        if any(map(str.isalpha, piece)):
            spans.append((start, position))
            start = len(line) - len(line[position:].lstrip())
    return [*spans[:-1], (spans[-1][0], len(line))] if spans else []


def is_blank(text: str) -> bool:
    """Says whether there is nothing to see: only white space, and control or format characters."""
    return all(x.isspace() or unicodedata.category(x) in ("Cc", "Cf") for x in text)


def gap_after(text: str, gap: str) -> str:
    """Returns what joins the next output to `text`. Chinese has no gap, but English needs one."""
    is_wide = not text or unicodedata.east_asian_width(text[-1]) in "WF"
    return gap or ("" if is_wide else " ")


def join(outputs: Sequence[Hypotheses], gaps: Sequence[str], values: Values) -> Hypotheses:
    """Returns the hypotheses of a text. The n-th is made of each sentence's n-th, or its last."""
    if len(outputs) == 1 and not any(gaps):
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
    closing = [Hypothesis("", [], 0.0, Status.EOS)] if gaps[-1] else []
    for part, gap in zip([*parts, *closing], gaps, strict=False):
        text += gap_after(text, gap) + part.text
        tokens += part.tokens
        score += part.score
        status = part.status if status == Status.EOS else status
        if ends := [text.index(stop) + len(stop) for stop in stops if stop in text]:
            return Hypothesis(text[: min(ends)], tokens, score, Status.STOP_SEQUENCE)
        if part.status == Status.STOP_SEQUENCE:
            break
    return Hypothesis(text, tokens, score, status)
