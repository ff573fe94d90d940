"""Examples that run in one program. Each has a place, which is given away as soon as it ends."""

import itertools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxbeam.core.arrays import array_module
from jaxbeam.core.model import Tokens
from jaxbeam.core.result import Result
from jaxbeam.engine import programs, sizing
from jaxbeam.engine.baking import Runner
from jaxbeam.engine.compilation import Compiled, loop_mode
from jaxbeam.engine.job import Job
from jaxbeam.engine.prompt_cache import form_of
from jaxbeam.engine.seating import Examples, Seating
from jaxbeam.search.loop import NO_PAUSE
from jaxbeam.search.state import Request, Sizes, State
from jaxbeam.search.trace_back import essentials

_Report = tuple[Any, Any, Any]  # which places are done; if the cache is full; the settled tokens

_JOBS_IN_SIGHT = 2048


class Batch:
    """A paused search on the device, and whose example is in each of its places.

    Methods take the `queue` of waiting jobs of this batch's kind, oldest first. The batch is sized
    for the first example in it, and for those behind it that cost about as much.
    """

    def __init__(self, queue: Collection[Job]) -> None:
        first = next(iter(queue))
        self._model, self._search, self._places = first.model(), first.search, first.places
        self._traces, self._loop, self._mesh = first.traces, first.call.loop, first.mesh
        self._is_pinned, self._prepares = first.is_pinned, first.call.prepares
        self._prompt_cache, self._starts_alone = first.prompt_cache, first.starts_alone

        # Every place is as wide as the widest example, so much shorter ones get another batch.
        cost = first.costs(first.waiting[0])
        is_whole = first.is_pinned or (
            not first.needs_queue and self._places.are_few(first.call.batch)
        )
        self._min_cost = 0 if is_whole else cost // 2
        similar = [
            (job, job.waiting[job.costs(job.waiting) > self._min_cost])
            for job in itertools.islice(queue, _JOBS_IN_SIGHT)
            if self._min_cost < job.costs(job.waiting[0]) < 2 * cost
        ]
        self._capacity = min(job.capacity(rows) for job, rows in similar)
        if first.is_pinned:
            self._capacity = first.call.batch
        places = min(self._capacity, self._places.for_examples(_count(similar)))
        places = 1 if self._starts_alone else places
        self._sizes = self._places.widen(_widest(similar), self._model.traits, places)

        self._state: Any = None
        self._ahead: _Report | None = None
        self._seats = Seating(0)
        self._has_queued = self._is_ending = False
        self._most_running = self._capacity  # Fewer while memory is short.
        self._runner = Runner(self._model, self._traces, self._prepares)

    @property
    def jobs(self) -> list[Job]:
        """The jobs that have an example here."""
        return list(self._seats.jobs.values())

    @property
    def vocab_size(self) -> int:
        return self._state.vocab_size

    def trace(self, queue: Collection[Job], with_loop: bool) -> State:
        """Traces what `admit` would run first, and returns the shapes of the state."""
        examples, _, group = self._opening(queue)
        state = self._start(examples, group, only_shapes=True)
        if with_loop:
            controls = (np.zeros(group, bool), _pause(1, 1))
            self._shapes(programs.run, self._model, self._search, state, *controls)
        return state

    def accepts(self, job: Job) -> bool:
        """Says whether the first waiting example of `job` belongs in this batch, now or later."""
        can_refill = not self._is_pinned and self._state.cache.is_per_example()
        return can_refill and len(self._fitting(job, 1)) > 0

    def admit(self, queue: Collection[Job]) -> Examples:
        """Starts one group of waiting examples, if there is room. Returns those that it started."""
        if self._state is None:
            examples, size, group = self._opening(queue)
            self._state = self._start(examples, group)
            self._seats = Seating(group)
            self._seats.seat(examples, np.arange(group))
            if size > group:
                self._resize(size)
                self._has_queued = True
                if self._state.cache.can_grow() and not self._is_paged:
                    self._change(programs.grow)  # Some example will need it: skip a compile.
            return examples

        waiting = _count(self._waiting(queue, self._most_running))
        size, allowed = len(self._seats), self._most_running - self._seats.running
        if self._seats.running + waiting > size and size < self._most_running:
            wanted = max(2 * size, self._places.for_examples(self._seats.running + waiting))
            self._resize(min(wanted, self._capacity))
        vacant, group = np.flatnonzero(self._seats.vacant), self._group
        if len(vacant) < min(group, waiting) or allowed <= 0:
            return []
        examples = self._waiting(queue, min(group, allowed))
        places = np.full(group, len(self._seats), np.int32)  # Rows of padding go nowhere.
        places[: _count(examples)] = vacant[: _count(examples)]
        started = self._start(examples, group)
        while self._is_paged and not self._call(
            programs.has_room_for, self._state.cache, started.cache
        ):
            if self._seats.running and self._is_short_of_memory():
                self._most_running = self._seats.running
                return []
            self._change(programs.grow)
        self._change(programs.insert, places, started)
        self._seats.seat(examples, places)
        self._has_queued = True
        return examples

    def drop(self, job: Job) -> None:
        """Frees the places of `job`."""
        self._seats.vacate(job)

    def step(
        self, is_awaited: bool, streams: bool, errors: list[Exception]
    ) -> list[tuple[Job, np.ndarray, Result]]:
        """Takes one step if it `streams`, and otherwise steps until it should be rearranged.

        Args:
            is_awaited: Examples are waiting for a place here.
            streams: Whether to keep each job's `settled` tokens up to date.
            errors: What callbacks raise is added to this.

        Returns:
            The examples that have ended, with their results.
        """
        fewer = self._places.fewer(len(self._seats), self._has_queued)
        while not (is_awaited or self._is_pinned) and self._seats.running <= fewer:
            self._resize(fewer)
            self._has_queued, self._is_ending = True, not streams
            fewer = self._places.fewer(fewer, has_queued=True)

        listens = any(job.call.callback for job in self._seats.jobs.values())
        if listens:
            self._tell_callbacks(errors)  # of a step that `start` has taken
        until_refill = min(len(self._seats) - self._group, self._most_running - 1)
        pause_at = until_refill if is_awaited else fewer * (not self._is_pinned)
        pause = (1, 1) if streams or listens else (NO_PAUSE, pause_at + 1)
        done, is_full, settled = self._ahead or self._run(*pause, streams)
        # A stream's next step is on its way while the host reads this one. If the batch is done or
        # its cache is full, that step does nothing.
        self._ahead = self._run(*pause, streams) if self._may_run_ahead(streams) else None
        if streams:
            self._settle(settled)
        done = self._tell_callbacks(errors) if listens else np.asarray(done)
        ended = self._collect(done, streams) if (done & ~self._seats.vacant).any() else []
        self._most_running = min(self._most_running + bool(ended), self._capacity)
        if np.asarray(is_full):
            self._make_room()
        return ended

    @property
    def _is_paged(self) -> bool:
        return self._model.traits.paged

    @property
    def _group(self) -> int:
        return 1 if self._starts_alone else self._places.per_refill(len(self._seats))

    def _fitting(self, job: Job, most: int) -> np.ndarray:
        """Returns the first waiting rows of `job`, as far as they belong here."""
        rows = job.waiting[:most]
        rows = rows[job.costs(rows) > self._min_cost]
        fits = len(rows) and all(map(int.__le__, job.sizes(rows), self._sizes))
        return rows if fits else rows[:0]

    def _waiting(self, queue: Collection[Job], most: int) -> Examples:
        """Returns up to `most` examples from the front of the queue that belong here."""
        examples = []
        for job in itertools.islice(queue, _JOBS_IN_SIGHT):
            if len(rows := self._fitting(job, most)):
                examples.append((job, rows))
            if not (most := most - len(rows)):
                break
        return examples

    def _opening(self, queue: Collection[Job]) -> tuple[Examples, int, int]:
        """Returns the first examples, how many places to have, and how many rows start together."""
        examples = self._waiting(queue, self._capacity + 1)
        size = min(self._places.for_examples(_count(examples)), self._capacity)
        if self._starts_alone:
            return self._waiting(queue, 1), size, 1
        if _count(examples) > self._capacity and next(iter(queue)).can_refill:
            group = self._places.per_refill(self._capacity)
            return self._waiting(queue, group), self._capacity, group
        return self._waiting(queue, size), size, size

    def _request(self, examples: Examples, group: int) -> Request:
        """Joins the examples, and repeats the first as padding to make `group` rows."""
        sizes = self._sizes
        if self._state is not None:  # The first group has set the state's widths.
            own = self._places.widen(_widest(examples), self._model.traits, group)
            source = own.source if self._state.cache.mixes_lengths else sizes.source
            sizes = sizes._replace(prompt=min(own.prompt, sizes.prompt), source=source)
        parts = [job.request(rows, sizes) for job, rows in examples]
        if padding := group - _count(examples):
            job, rows = examples[0]
            spare = job.request(rows[:1].repeat(padding), sizes)
            parts.append(spare.replace(example=np.full(padding, -1, np.int32)))
        return (
            parts[0]
            if len(parts) == 1
            else jax.tree.map(lambda *x: array_module(*x).concatenate(x), *parts)
        )

    def _start(self, examples: Examples, group: int, only_shapes: bool = False) -> State:
        call = self._shapes if only_shapes else self._call
        model, request, sizes = self._model, self._request(examples, group), self._sizes
        if self._prompt_cache is None or group > 1:
            return call(programs.start, model, self._search, request, sizes)
        form = form_of(model, sizes.prompt)
        ids = np.asarray(request.prompt.ids)[0, : int(request.prompt.lengths[0])]
        cache, shared = (None, 0) if only_shapes else self._prompt_cache.find(form, ids)
        cache = call(programs.blank_cache, model, sizes) if cache is None else cache
        filled = call(programs.resume, model, request.prompt, cache, np.full(1, shared, np.int32))
        if not only_shapes:
            self._prompt_cache.keep(form, ids[: len(ids) - (filled.output is None)], filled.cache)
        return call(programs.begin, model, self._search, request, sizes, filled)

    def _resize(self, size: int) -> None:
        self._change(programs.take, self._seats.resize(size))

    def _is_short_of_memory(self) -> bool:
        size = sum(x.nbytes for x in jax.tree.leaves(self._state.cache))
        return 2 * size > sizing.most_cache_bytes()

    def _make_room(self) -> None:
        """Grows the cache, or sends the example that has come least far back to the queue."""
        may_set_aside = self._is_paged and self._seats.running > 1 and not self._is_pinned
        if not (may_set_aside and self._is_short_of_memory()):
            return self._change(programs.grow)
        place = np.where(self._seats.vacant, NO_PAUSE, self._state.step).argmin()
        ((job, _),) = self._seats.by_job(np.arange(len(self._seats)) == place)
        job.waiting = np.insert(job.waiting, 0, self._seats.rows[place])
        self._seats.vacate(job, place)
        self._most_running, self._ahead = self._seats.running, None

    def _change(self, program: Compiled[State], *args: Any) -> None:
        """Rearranges the state. The next step's report will cover one that has run ahead."""
        self._state, self._ahead = self._call(program, self._state, *args), None

    def _may_run_ahead(self, streams: bool) -> bool:
        """An `Engine` does not: a request that comes meanwhile would wait for that step."""
        return streams and not any(
            x.is_shared or x.call.callback for x in self._seats.jobs.values()
        )

    def _run(self, max_steps: int, min_active: int, streams: bool) -> _Report:
        """Sets the loop going, and does not wait for it."""
        controls = (self._seats.vacant, _pause(max_steps, min_active))
        with loop_mode(self._loop), self._mesh():
            self._state, done, is_full, _ = self._runner.run(
                self._search, self._state, *controls, self._is_ending
            )
        if not (streams or self._prepares):
            return done, is_full, None
        return done, is_full, self._call(programs.settled, *essentials(self._search, self._state))

    def _tell_callbacks(self, errors: list[Exception]) -> np.ndarray:
        """Tells of each step not yet told, stops where asked, and returns which places are done."""
        state = self._state
        beams, step, done = jax.tree.map(np.array, (state.beams, state.step, state.done))
        stop = np.zeros(len(done), bool)
        for place in np.flatnonzero(~self._seats.vacant).tolist():
            if job := self._seats.job_at(place):  # A callback may have cancelled it.
                row = int(self._seats.rows[place])
                example = job.name if job.is_shared else row
                stop[place] = job.outcome.tell_callback(
                    row, example, place, (beams, step, done), errors
                )
        if not stop.any():
            return done
        halted = self._call(programs.halt, self._search, state.without_cache(), stop)
        self._state = halted.replace(cache=state.cache)
        return done | stop

    def _settle(self, tokens: Tokens) -> None:
        ids, lengths = np.asarray(tokens.ids), np.asarray(tokens.lengths)
        for job, places in self._seats.by_job(~self._seats.vacant):
            for place, row in zip(places.tolist(), self._seats.rows[places].tolist(), strict=True):
                if lengths[place] > len(job.outcome.settled[row]):
                    job.outcome.settled[row] = ids[place, : lengths[place]].tolist()

    def _collect(self, done: np.ndarray, streams: bool) -> list[tuple[Job, np.ndarray, Result]]:
        streamed = np.zeros(len(done), bool)
        for job, places in self._seats.by_job(done & streams):
            streamed[places] = [bool(job.outcome.settled[row]) for row in self._seats.rows[places]]
        result = self._call(programs.finish, *essentials(self._search, self._state), streamed)
        result, ended = jax.tree.map(np.asarray, result), []
        for job, places in list(self._seats.by_job(done)):
            ended.append(
                (job, self._seats.rows[places], jax.tree.map(lambda x, at=places: x[at], result))
            )
            self._seats.vacate(job, places)
        return ended

    def _call(self, program: Compiled[Any], *args: Any) -> Any:
        with loop_mode(self._loop), self._mesh():
            return program(*args, traces=self._traces)

    def _shapes(self, program: Compiled[Any], *args: Any) -> Any:
        with self._mesh():
            return program.shapes(*args, traces=self._traces)


def _count(examples: Examples) -> int:
    return sum(len(rows) for _, rows in examples)


def _widest(examples: Examples) -> Sizes:
    return Sizes(*map(max, zip(*(job.sizes(rows) for job, rows in examples), strict=True)))


def _pause(max_steps: int, min_active: int) -> np.ndarray:
    return np.array([max_steps, min_active], np.int32)
