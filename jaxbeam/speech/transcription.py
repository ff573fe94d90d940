"""Decodes the windows of some recordings, many at a time, and reports them in order."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxbeam.core.result import Result, Status
from jaxbeam.engine.scheduler import Scheduler
from jaxbeam.speech import attempts, pauses
from jaxbeam.speech.attempts import Attempt
from jaxbeam.speech.audio import AudioError, Recording
from jaxbeam.speech.pauses import Window
from jaxbeam.speech.transcripts import SILENCE, Transcript
from jaxbeam.speech.whisper import Whisper
from jaxbeam.text import plans
from jaxbeam.text.hypotheses import Hypothesis
from jaxbeam.text.layers import Values

_SHORTEST_REST = 1.0  # seconds


class Passage(NamedTuple):
    """The hypotheses of one window, which ends at the second `end` of its recording."""

    hypotheses: list[Transcript]
    end: float


class Ending(NamedTuple):
    """Follows a recording's last passage."""

    error: AudioError | None


@dataclasses.dataclass(eq=False)
class _Task:
    """A window on its way. Its `number` seeds its samples."""

    window: Window
    values: Values
    number: int
    is_timed: bool
    is_suspect: bool = False  # The model passed over it once, so it may well be noise.
    tried: list[Attempt] = dataclasses.field(default_factory=list)
    passage: Passage | None = None


class Transcription:
    """Iterates over the passages of recordings with their settings, each followed by an `Ending`.

    It reads only a few windows ahead, so its memory does not grow with their length.
    """

    def __init__(
        self,
        whisper: Whisper,
        recordings: Iterable[tuple[Recording, Values]],
        prepares: bool = False,
    ) -> None:
        self._whisper, self._prepares = whisper, prepares
        self._unread = itertools.chain.from_iterable(itertools.starmap(self._read, recordings))
        self._scheduler = Scheduler(streams=False)
        self._running: dict[int, tuple[_Task, plans.Plan]] = {}
        self._unreported: collections.deque[_Task | Ending] = collections.deque()
        self._language: str | None = None  # of the latest passage that had speech
        self._ahead = 2 * whisper.windows_at_once

    def __iter__(self) -> Iterator[Passage | Ending]:
        while self._read_ahead():
            first = self._unreported[0]
            if isinstance(first, Ending):
                self._unreported.popleft()
                self._language = None
                yield first
            elif first.passage is None:
                for news in self._scheduler.step():
                    assert news.result is not None
                    self._judge(*self._running.pop(news.name), news.result)
            elif self._is_in_doubt(first, _language_of(first.passage)):
                first.values = first.values | {"language": self._language}
                first.tried, first.passage = [], None
                self._submit(first)
            else:
                self._unreported.popleft()
                self._language = _language_of(first.passage) or self._language
                yield first.passage

    def _read(self, recording: Recording, values: Values) -> Iterator[_Task | Ending]:
        whisper = self._whisper
        values = values | {"batch_size": values["batch_size"] or whisper.windows_at_once}
        self._ahead = max(self._ahead, 2 * values["batch_size"])
        whole = _holding_for_all(values)
        try:
            windows = pauses.windows(recording.blocks(), whisper.rate, whisper.seconds)
            for number, window in enumerate(windows):
                if whole and not window.is_whole:
                    raise AudioError(
                        f"{recording.name} is longer than {whisper.seconds} seconds, and "
                        f"{whole[0]} holds only for a recording that is decoded in one piece."
                    )
                yield _Task(window, values, number, bool(values["timestamps"]) and not whole)
        except AudioError as error:
            yield Ending(error)
        else:
            yield Ending(None)

    def _read_ahead(self) -> bool:
        """Queues windows until enough are waiting. Says whether anything is left to report."""
        while len(self._running) < self._ahead and len(self._unreported) < 4 * self._ahead:
            if (item := next(self._unread, None)) is None:
                break
            self._unreported.append(item)
            if isinstance(item, _Task):
                self._submit(item)
        return bool(self._unreported)

    def _submit(self, task: _Task) -> None:
        if task.window.is_silent():
            task.passage = _silence(task)
            return
        values = attempts.for_sampling(task.values) if task.tried else task.values
        number = task.number + 2**24 * len(task.tried)
        plan = self._whisper.plan([task.window], [number], values, task.is_timed)
        call = plan.call().rehearsal() if self._prepares else plan.call()
        if task.tried:
            call = attempts.heated(call, attempts.TEMPERATURES[len(task.tried) - 1])
        self._running[self._scheduler.submit(call, is_shared=True)] = task, plan

    def _judge(self, task: _Task, plan: plans.Plan, result: Result) -> None:
        attempt = Attempt.of(plan.read(result)[0], result, is_sampled=bool(task.tried))
        is_first, values = not task.tried, task.values
        task.tried.append(attempt)
        if not attempt.hypotheses or (is_first and attempt.is_silence(task.is_suspect)):
            task.passage = _silence(task)
            return
        if is_first and self._overflows(task):
            self._split(task, task.window.best_pause())
            task.tried = []
            return self._submit(task)
        # Text that was asked for may be unlikely, and a sample would only be a worse choice of it.
        is_final = not values["fallback"] or plans.demands(values)
        if (kept := attempt if is_final else attempts.settled(task.tried)) is None:
            return self._submit(task)
        language = values["language"] or self._whisper.language_of(attempt.language)
        hypotheses = kept.hypotheses[: len(task.tried[0].hypotheses)]
        if task.is_timed:
            hypotheses = self._up_to_last_time(task, hypotheses)
        segments = functools.partial(
            self._whisper.segments, window=task.window, is_timed=task.is_timed
        )
        task.passage = Passage(
            [
                Transcript(**vars(x), segments=segments(x.tokens), language=language)
                for x in hypotheses
            ],
            task.window.end,
        )

    def _up_to_last_time(self, task: _Task, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """If the best one stops while speech goes on, makes the rest a window of its own."""
        whisper, best = self._whisper, hypotheses[0]
        closed = whisper.closed(best.tokens)
        if not closed or best.status not in (Status.EOS, Status.LENGTH):
            return hypotheses
        seconds = whisper.time_of(closed[-1])
        window, cut = task.window, task.window.quietest_near(seconds)
        is_finished = len(closed) + 1 == len(best.tokens)
        is_short = min(seconds, window.end - window.start - cut) < _SHORTEST_REST
        if is_short or (is_finished and not window.has_sound_after(cut)):
            return hypotheses
        self._split(task, cut, is_suspect=is_finished)
        return [
            Hypothesis(whisper.parts.tokenizer.decode(ids), ids, x.score, Status.EOS)
            for x in hypotheses
            if (ids := whisper.closed(x.tokens))
            and abs(whisper.time_of(ids[-1]) - seconds) < _SHORTEST_REST / 2
        ]

    def _overflows(self, task: _Task) -> bool:
        """Says whether its words need more tokens than the model has, as in some scripts."""
        values, attempt, window = task.values, task.tried[0], task.window
        is_cut = attempt.hypotheses[0].status == Status.LENGTH and not attempt.loops
        may_split = not (values["max_new_tokens"] or _holding_for_all(values))
        return is_cut and may_split and window.end - window.start > self._whisper.seconds / 4

    def _split(self, task: _Task, seconds: float, is_suspect: bool = False) -> None:
        """Leaves a task its first `seconds`, and makes another of the rest."""
        task.window, rest = task.window.split(seconds)
        following = _Task(rest, task.values, task.number, task.is_timed, is_suspect)
        self._unreported.insert(self._unreported.index(task) + 1, following)
        self._submit(following)

    def _is_in_doubt(self, task: _Task, language: str | None) -> bool:
        """Says whether it was read in a new language that the model is not sure of."""
        is_new = None not in (language, self._language) and language != self._language
        is_detected = task.values["language"] is None
        return is_new and is_detected and task.tried[0].certainty < attempts.CLEAR_LANGUAGE


def _holding_for_all(values: Values) -> list[str]:
    """Returns the constraints that speak of a whole output, and so cannot be shared out."""
    return [name for name in (*plans.DEMANDS, "stop") if values[name] not in (None, "", [])]


def _language_of(passage: Passage) -> str | None:
    return passage.hypotheses[0].language if passage.hypotheses else None


def _silence(task: _Task) -> Passage:
    return Passage([] if plans.demands(task.values) else [SILENCE], task.window.end)
