"""What a pipeline returns."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jaxbeam.core import display
from jaxbeam.core.result import Status


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    """One output. `text` leaves out a prompt and, unless `special_tokens` is on, control tokens."""

    text: str
    tokens: list[int]
    score: float
    status: Status


class Hypotheses(display.Printable, list[Hypothesis]):
    """One input's hypotheses: a list that prints as a table."""

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"score": f"{x.score:.4f}", "status": x.status.name.lower(), "text": x.text}
            for x in self
        ]


def distinct(hypotheses: Iterable[Hypothesis]) -> Hypotheses:
    """Keeps the first hypothesis of each text, however the others spell or time it."""
    firsts: dict[str, Hypothesis] = {}
    for hypothesis in hypotheses:
        firsts.setdefault(hypothesis.text, hypothesis)
    return Hypotheses(firsts.values())


class Outputs(display.Printable, list[Hypotheses]):
    """Each input's hypotheses: a list that prints as a table."""

    def rows(self) -> list[dict[str, Any]]:
        return [{"input": index, **row} for index, own in enumerate(self) for row in own.rows()]
