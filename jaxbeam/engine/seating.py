"""Whose example is in each place of a batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbeam.engine.job import Job

Examples = list[tuple[Job, np.ndarray]]
"""Some rows of each of some jobs."""

_VACANT = -1


class Seating:
    """The host's record of a batch's places. Its length is their number.

    Attributes:
        rows: For each place, its example's row in its job.
        jobs: The jobs that have an example here, by name.
    """

    def __init__(self, size: int) -> None:
        self._owners, self.rows = np.full((2, size), _VACANT)
        self.jobs: dict[int, Job] = {}

    def __len__(self) -> int:
        return len(self._owners)

    @property
    def vacant(self) -> np.ndarray:
        """Marks the places that hold no example."""
        return self._owners == _VACANT

    @property
    def running(self) -> int:
        return int((~self.vacant).sum())

    def job_at(self, place: int) -> Job | None:
        return self.jobs.get(self._owners[place])

    def by_job(self, chosen: np.ndarray) -> Iterator[tuple[Job, np.ndarray]]:
        """Yields each job that is in a `chosen` place, with those of its places."""
        for name in set(self._owners[chosen].tolist()) - {_VACANT}:
            yield self.jobs[name], np.flatnonzero(chosen & (self._owners == name))

    def seat(self, examples: Examples, places: np.ndarray) -> None:
        for job, rows in examples:
            own, places = places[: len(rows)], places[len(rows) :]
            self._owners[own], self.rows[own], self.jobs[job.name] = job.name, rows, job

    def vacate(self, job: Job, places: Any = None) -> None:
        """Frees some `places` of `job`, or all of them."""
        self._owners[self._owners == job.name if places is None else places] = _VACANT
        if job.name not in self._owners:
            self.jobs.pop(job.name, None)

    def resize(self, size: int) -> np.ndarray:
        """Moves the examples to the front of `size` places. Returns where each place was before."""
        kept = np.argsort(self.vacant, kind="stable")[:size]
        places = np.resize(kept, size).astype(np.int32)
        self._owners, self.rows = self._owners[places], self.rows[places]
        self._owners[len(kept) :] = _VACANT
        return places
