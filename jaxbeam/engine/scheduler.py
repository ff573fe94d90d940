"""The driver on the host: calls come and go, and their examples run in a few batches."""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from jaxbeam.core.result import Result
from jaxbeam.engine.batch import Batch
from jaxbeam.engine.call import Call
from jaxbeam.engine.job import Job

_MOST_BATCHES = 8


class Progress(NamedTuple):
    """News of one call: each example's newly settled tokens and, at its end, the result."""

    name: int
    tokens: list[list[int]]
    result: Result | None


class Scheduler:
    """Runs calls on one model.

    The jobs are all that it must remember. If a step is cut short, as by Ctrl-C, the batches are
    thrown away and their examples start again: they take the same tokens, and repeat no news.

    Args:
        streams: Take one step at a time, and report tokens as they settle. Otherwise one batch
            runs at a time, for as long as it can without the host.
    """

    def __init__(self, streams: bool) -> None:
        self._streams = streams
        self._names = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._queues: dict[Hashable, dict[int, Job]] = {}  # the waiting jobs of each kind
        self._batches: dict[Batch, Hashable] = {}  # with their kinds
        self._news: dict[int, Progress] = {}
        self._errors: list[Exception] = []
        self._lock = threading.RLock()
        self._is_stepping = self._was_cut_short = False

    def __len__(self) -> int:
        with self._lock:
            return len(self._jobs) + sum(name not in self._jobs for name in self._news)

    def submit(self, call: Call, is_shared: bool = False, min_output: int = 0) -> int:
        """Checks a call against the model and queues it. Returns its name."""
        with self._lock:
            job = Job(next(self._names), call, is_shared, min_output)
            if call.loop == "lax":
                self._try_out(job)
            elif is_shared:  # Its functions may not take tracers, so only running them can tell.
                (trial := Batch([job])).admit([job])
                call.check(trial.vocab_size)
            with self._changing():
                self._jobs[job.name] = job
                self._enqueue(job)
            return job.name

    def cancel(self, name: int) -> None:
        """Forgets a call, and any news of it. It may have ended already."""
        with self._lock, self._changing():
            self._news.pop(name, None)
            if (job := self._jobs.pop(name, None)) is not None:
                self._withdraw(job)

    def step(self) -> list[Progress]:
        """Admits waiting examples and decodes. Raises what a callback has raised, if one has."""
        with self._lock:
            if self._is_stepping:
                raise RuntimeError("A callback may add and cancel requests, but not call step.")
            try:
                self._is_stepping = True
                if self._was_cut_short:
                    self._start_again()
                with self._changing():
                    self._admit()
                    for batch in list(self._batches):
                        self._step(batch)
            finally:
                self._is_stepping = False
            if self._errors:
                raise self._errors.pop(0)
            news, self._news = [*self._news.values()], {}
            return news

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Unless the block reaches its end, the next step rebuilds all else from the jobs."""
        before, self._was_cut_short = self._was_cut_short, True
        yield
        self._was_cut_short = before

    def _try_out(self, job: Job) -> None:
        """Traces the job's first programs, to refuse it if it is bad and to see how it can run."""

        def trace() -> None:
            state = Batch([job]).trace([job], with_loop=self._streams)
            job.call.check(state.vocab_size)
            job.can_refill = state.cache.is_per_example()

        try:
            trace()
        except Exception:
            # A model may take no more positions than the call needs, and not have said so. Any
            # other fault is raised again below.
            job.is_exact = True
        if job.is_exact:
            trace()
        if job.moves_examples and not job.can_refill:
            job.is_isolated = True
            trace()

    def _enqueue(self, job: Job) -> None:
        job.restart()
        job.queued_as = job.kind()
        self._queues.setdefault(job.queued_as, {})[job.name] = job

    def _dequeue(self, job: Job) -> None:
        queue = self._queues.get(job.queued_as, {})
        queue.pop(job.name, None)
        if not queue:
            self._queues.pop(job.queued_as, None)

    def _withdraw(self, job: Job) -> None:
        self._dequeue(job)
        for batch in self._batches:
            batch.drop(job)
        self._batches = {batch: kind for batch, kind in self._batches.items() if batch.jobs}

    def _start_again(self) -> None:
        self._batches, self._queues = {}, {}
        for job in list(self._jobs.values()):
            if job.outcome.unfinished.any():
                self._enqueue(job)
            self._publish(job)
        self._was_cut_short = False

    def _admit(self) -> None:
        for kind in sorted(self._queues, key=lambda kind: next(iter(self._queues[kind]))):
            while queue := self._queues.get(kind, {}).values():
                first = next(iter(queue))
                own = (batch for batch, other in self._batches.items() if other == kind)
                if (batch := next((batch for batch in own if batch.accepts(first)), None)) is None:
                    if len(self._batches) >= (_MOST_BATCHES if self._streams else 1):
                        return  # Nothing overtakes it, or the batches might never end.
                    batch = Batch(queue)
                    self._batches[batch] = kind
                with _naming([first]):
                    started = batch.admit(queue)
                if not started:
                    break
                for job, rows in started:
                    job.waiting = job.waiting[len(rows) :]
                    if job.call.loop == "python":
                        job.call.check(batch.vocab_size)
                    if not len(job.waiting):
                        self._dequeue(job)

    def _step(self, batch: Batch) -> None:
        if batch not in self._batches:  # A callback has cancelled all that it held.
            return
        jobs, queue = batch.jobs, self._queues.get(self._batches[batch])
        is_awaited = queue is not None and batch.accepts(next(iter(queue.values())))
        with _naming(jobs):
            ended = batch.step(is_awaited, self._streams, self._errors)
        for job, rows, part in ended:
            if job.blames_padding(part):
                self._withdraw(job)
                job.stop_padding(rows)
                self._enqueue(job)
            else:
                job.outcome.store(rows, part, self._streams)
        if not batch.jobs:
            self._batches.pop(batch, None)
        for job in jobs:
            if job.name in self._jobs:
                self._wait_again(job)
                self._publish(job)

    def _wait_again(self, job: Job) -> None:
        """Puts a job first in its queue if one of its examples has been set aside."""
        queue = self._queues.get(job.queued_as, {})
        if len(job.waiting) and job.name not in queue:
            self._queues[job.queued_as] = {job.name: job} | queue

    def _publish(self, job: Job) -> None:
        name, outcome = job.name, job.outcome
        result, tokens, sent = outcome.result(), [], outcome.sent
        if self._streams:
            sent = np.array(list(map(len, outcome.settled)))
            tokens = [settled[n:] for settled, n in zip(outcome.settled, outcome.sent, strict=True)]
            if name in self._news:
                tokens = [a + b for a, b in zip(self._news[name].tokens, tokens, strict=True)]
        if result is not None or any(tokens):
            progress = Progress(name, tokens, result)
            # Python looks for signals only at calls and loops, so these happen together.
            self._news[name], outcome.sent = progress, sent
            if result is not None:
                del self._jobs[name]


@contextlib.contextmanager
def _naming(jobs: list[Job]) -> Iterator[None]:
    """Says which requests were running when something failed, so that they can be cancelled."""
    try:
        yield
    except Exception as error:
        if names := [job.name for job in jobs if job.is_shared]:
            error.add_note(f"While decoding the requests {names}. They will be tried again.")
        raise
