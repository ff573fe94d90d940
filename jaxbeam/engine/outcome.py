"""What has become of a call's examples, and what its caller has been told of that."""

import mmap
from typing import Any

import jax
import numpy as np

from jaxbeam.core.result import Result
from jaxbeam.engine import callback
from jaxbeam.engine.call import Call, resized
from jaxbeam.search.strategy import Beams

_LARGE_BYTES = 2**22


class Outcome:
    """It lives on the host, and so survives when examples must start again.

    Attributes:
        unfinished: [B]. The examples that have no result yet.
        settled: For each example, the tokens that its best result is sure to start with.
        sent: [B]. How many of those have been passed on.
        told: [B]. Of how many steps the callback has heard.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self.unfinished = np.ones(call.batch, bool)
        self.settled: list[list[int]] = [[] for _ in range(call.batch)]
        self.sent, self.told = np.zeros((2, call.batch), int)
        self._stops_at: dict[int, int] = {}
        self._result: Any = None

    def tell_callback(
        self,
        row: int,
        example: int,
        place: int,
        state: tuple[Beams, Any, Any],
        errors: list[Exception],
    ) -> bool:
        """Tells of the step that `row` has just taken, and returns whether to stop it.

        A row that has started again is not told of twice, but stops where it did before.

        Args:
            row: The example's index in the call.
            example: What the callback knows it as.
            place: Its index in `state`.
            state: A batch's beams, step counters and done flags.
            errors: What the callback raises is added to this, and stops the row.
        """
        listener, step = self._call.callback, int(state[1][place])
        if listener is not None and step > self.told[row]:
            self.told[row] = step
            try:
                stops = callback.tell(listener, example, place, *state)
            except Exception as error:
                stops = True
                errors.append(error)
            if stops:
                self._stops_at[row] = step
        return self._stops_at.get(row) == step

    def store(self, rows: np.ndarray, part: Result, streams: bool) -> None:
        """Keeps the results of `rows`. If the call `streams`, each one's best is now settled."""
        if streams:
            for row, hypotheses in zip(rows.tolist(), part.to_lists(), strict=True):
                self.settled[row] = hypotheses[0] if hypotheses else []
        call = self._call
        part = part if call.return_tree else part.replace(tree=None)
        if self._result is None:
            empty = resized(jax.tree.map(lambda x: x[:0], part), call.sizes)
            self._result = jax.tree.map(
                lambda x: _zeros((call.batch, *x.shape[1:]), x.dtype), empty
            )

        def write(whole: np.ndarray, new: np.ndarray) -> None:
            common: Any = tuple(map(slice, map(min, whole.shape[1:], new.shape[1:])))
            whole[(rows, *common)] = new[(slice(None), *common)]

        # Extras are large, and zero past each hypothesis's end, so that part is left untouched.
        used = int(part.lengths.max())
        extras = {name: x[:, :, :used] for name, x in part.extras.items()}
        jax.tree.map(write, self._result, part.replace(extras=extras))
        self.unfinished[rows] = False

    def result(self) -> Result | None:
        """Returns the call's result, once every example has ended."""
        return None if self.unfinished.any() else jax.device_put(self._result)


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns zeros of which only the pages that are written take memory, even on a CPU device."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    if size < _LARGE_BYTES:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
