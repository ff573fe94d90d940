"""Decodes requests: their sentences side by side, whatever their settings."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxbeam.api import running
from jaxbeam.core.result import Status
from jaxbeam.text import plans, prompts, sentences
from jaxbeam.text.hypotheses import Hypotheses, Hypothesis
from jaxbeam.text.parts import Parts
from jaxbeam.text.prompts import Prompt, Request

_FILLS_A_BATCH = 32  # So many prompts with the same settings need no others beside them.
_CHATS_REMEMBERED = 8


def plan(parts: Parts, rows: Sequence[Prompt]) -> plans.Plan:
    """Returns the search for prompts that have the same settings."""
    values, ids = rows[0].values, [row.ids for row in rows]
    marks = prompts.marks(parts, values)
    extra: dict[str, Any] = {} if marks.start is None else {"source": ids}
    # Many chats at once are a data set, whose prompts are read faster together.
    if len(rows) <= _CHATS_REMEMBERED and any(row.has_turns for row in rows):
        extra["prompt_cache"] = parts.prompt_cache
    return plans.plan(
        parts,
        values,
        ids if marks.start is None else [[marks.start]] * len(rows),
        [row.number for row in rows],
        continues_prompt=rows[0].continues,
        first=marks.first,
        **extra,
    )


def decode(parts: Parts, requests: Sequence[Request], prepares: bool = False) -> list[Hypotheses]:
    """Returns the hypotheses of each request. If it `prepares`, it compiles for later ones too."""
    requests = [_with_phrases_placed(parts, request) for request in requests]
    rows = [row for request in requests for row in request.prompts]
    outputs = iter(decode_rows(parts, rows, prepares))
    return [
        _joined(parts, request, [next(outputs) for _ in request.prompts])
        if request.prompts
        else _blank(request)
        for request in requests
    ]


def decode_rows(parts: Parts, rows: Sequence[Prompt], prepares: bool = False) -> list[Hypotheses]:
    """Returns the hypotheses of each prompt."""
    alike: dict[tuple[int, bool], list[int]] = {}
    for index, row in enumerate(rows):
        alike.setdefault((id(row.values), row.continues), []).append(index)
    large = [x for x in alike.values() if len(x) >= _FILLS_A_BATCH or len(alike) == 1]
    lone = sorted(set(range(len(rows))).difference(*large))
    groups = large + [[index] for index in lone]

    planned = [plan(parts, [rows[index] for index in group]) for group in groups]
    calls = [x.call().rehearsal() if prepares else x.call() for x in planned]
    results = list(map(running.run, calls[: len(large)]))
    results += plans.run_together(calls[len(large) :]) if lone else []
    outputs = itertools.chain.from_iterable(map(plans.Plan.read, planned, results))
    by_index = dict(zip(itertools.chain(*groups), outputs, strict=True))
    return [by_index[index] for index in range(len(rows))]


def stream(parts: Parts, request: Request) -> Iterator[tuple[str, Hypotheses | None]]:
    """Yields a request's best text piece by piece and, with the last, its hypotheses."""
    values = request.values
    limits = any(values.get(name) for name in ("stop", "stop_sequences", "suppress"))
    # A later sentence may fail to meet a constraint, and then there is no text at all.
    is_joined = len(request.prompts) > 1 or any(request.gaps)
    if not request.prompts or (is_joined and (limits or plans.demands(values))):
        (final,) = decode(parts, [request])
        yield final[0].text if final else "", final
        return
    text, outputs = "", []
    for row, gap in zip(request.prompts, request.gaps, strict=False):
        joint = sentences.gap_after(text, gap)
        for piece, hypotheses in plan(parts, [row]).stream():
            yield joint + piece, None
            text, joint = text + joint + piece, ""
            outputs += [] if hypotheses is None else [hypotheses]
    yield request.gaps[-1], sentences.join(outputs, request.gaps, values)


def _joined(parts: Parts, request: Request, outputs: list[Hypotheses]) -> Hypotheses:
    """Decodes again each sentence that would complete a suppressed phrase, and joins them all."""
    text, banned = "", request.values["suppress"] or ()
    for index, row in enumerate(request.prompts if banned and all(outputs) else ()):
        text += sentences.gap_after(text, request.gaps[index])
        rests = [x[size:] for x in banned for size in range(1, len(x)) if text.endswith(x[:size])]
        if outputs[index][0].text.startswith(tuple(rests)):
            stricter = dataclasses.replace(row, values=row.values | {"suppress": [*banned, *rests]})
            outputs[index] = decode_rows(parts, [stricter])[0] or outputs[index]
        text += outputs[index][0].text
    return sentences.join(outputs, request.gaps, request.values)


def _blank(request: Request) -> Hypotheses:
    """Nothing gives nothing, which meets no constraint that asks for some text."""
    return Hypotheses(
        [] if plans.demands(request.values) else [Hypothesis("", [], 0.0, Status.EOS)]
    )


def _with_phrases_placed(parts: Parts, request: Request) -> Request:
    """Gives each required phrase to the sentence whose score it lowers least."""
    phrases, rows = request.values["require"], request.prompts
    if not phrases or len(rows) < 2:
        return request

    def requiring(row: Prompt, own: list[str]) -> Prompt:
        return dataclasses.replace(row, values=row.values | {"require": own or None})

    trials = [requiring(row, own) for own in [[], *([x] for x in phrases)] for row in rows]
    scores = [x[0].score if x else -math.inf for x in decode_rows(parts, trials)]
    placed: list[list[str]] = [[] for _ in rows]
    for number, phrase in enumerate(phrases, 1):
        losses = [
            free - scores[number * len(rows) + i] for i, free in enumerate(scores[: len(rows)])
        ]
        placed[losses.index(min(losses))].append(phrase)
    return dataclasses.replace(request, prompts=list(map(requiring, rows, placed)))
