"""What was heard: segments with their times, and the hypotheses that are made of them."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxbeam.core.result import Status
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis, distinct


class Segment(NamedTuple):
    """Some words, and the seconds of the recording at which they start and end."""

    start: float
    end: float
    text: str


@dataclasses.dataclass(frozen=True)
class Transcript(Hypothesis):
    """A hypothesis of speech.

    Attributes:
        segments: With `timestamps`, the text in segments. Otherwise None.
        language: The code of the first language that was spoken, or None if nothing was said.
    """

    segments: list[Segment] | None = None
    language: str | None = None


SILENCE = Transcript("", [], 0.0, Status.EOS, [])


def join(windows: Sequence[Sequence[Transcript]], timestamps: bool) -> Hypotheses:
    """Returns a recording's hypotheses. The n-th is made of each window's n-th, or its last."""
    ranks = range(max(map(len, windows), default=0) if all(windows) else 0)
    joined = [_joined([own[min(n, len(own) - 1)] for own in windows], timestamps) for n in ranks]
    return distinct(joined)


def flowing(texts: Iterable[str]) -> Iterable[str]:
    """Yields the windows' texts so that they add up to one with no white space at either end."""
    gap = None
    for text in texts:
        text = text.lstrip() if gap is None else gap + text
        if words := text.rstrip():
            yield words
        if words or gap is not None:
            gap = text[len(words) :]


def _joined(parts: Sequence[Transcript], timestamps: bool) -> Transcript:
    return Transcript(
        "".join(flowing(part.text for part in parts)),
        [token for part in parts for token in part.tokens],
        sum(part.score for part in parts),
        next((part.status for part in parts if part.status != Status.EOS), Status.EOS),
        [segment for part in parts for segment in part.segments or ()] if timestamps else None,
        next((part.language for part in parts if part.language), None),
    )
