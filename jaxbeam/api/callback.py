"""Tells a Python function about each new token."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import io_callback

from jaxbeam.core.pytree import static
from jaxbeam.search.state import Monitor, State


@dataclasses.dataclass(frozen=True)
class TokenEvent:
    """A token that a hypothesis has just taken."""

    example: int
    step: int
    hypothesis: int
    """The slot that it now has. In beam search, slots change hands at every step."""
    parent: int
    """The slot that it had one step earlier."""
    token: int
    log_prob: float
    is_last: bool
    """Nothing more will follow this token."""


class Callback(Monitor):
    """Calls `fn` for each new token, and stops the example if it returns true."""

    fn: Callable[[TokenEvent], bool | None] = static()

    def __call__(self, state: State, stepped: Array) -> Array:
        beams = state.beams
        is_new = stepped[:, None] & (beams.length == state.step[:, None])
        is_last = ~beams.live | state.done[:, None]
        fields = (state.example, state.step - 1, beams.parent, beams.token, beams.log_prob, is_last)
        stop = io_callback(
            self._report, jax.ShapeDtypeStruct(stepped.shape, jnp.bool_), is_new, *fields
        )
        return stop[:, None]

    def _report(self, *arrays: Array) -> np.ndarray:
        is_new, example, step, *per_beam = map(np.asarray, arrays)
        stop = np.zeros(len(example), bool)
        for b, k in np.argwhere(is_new).tolist():
            event = TokenEvent(
                example[b].item(), step[b].item(), k, *(x[b, k].item() for x in per_beam)
            )
            stop[b] |= bool(self.fn(event))
        return stop
