"""Tells a Python function about each new token."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import io_callback

from jaxbeam.core.pytree import static
from jaxbeam.search.state import Monitor, State
from jaxbeam.search.strategy import Beams


@dataclasses.dataclass(frozen=True)
class TokenEvent:
    """A token that a hypothesis has just taken.

    Attributes:
        example: The example's index in the caller's batch, or in an `Engine` the request's name.
        step: How many tokens the hypothesis had before this one.
        hypothesis: Its index among the beams. In beam search these change hands at every step.
        parent: The index that it had one step earlier.
        token: The token.
        log_prob: Its log-probability, after the processors.
        is_last: Nothing more will follow this token.
    """

    example: int
    step: int
    hypothesis: int
    parent: int
    token: int
    log_prob: float
    is_last: bool


Listener = Callable[[TokenEvent], bool | None]


def tell(listener: Listener, example: int, row: int, beams: Beams, step: Any, done: Any) -> bool:
    """Tells of the newest tokens in one `row` of a state on the host. Returns whether to stop."""
    stop, is_last = False, ~beams.live[row] | done[row]
    for k in np.flatnonzero(beams.length[row] == step[row]).tolist():
        fields = (x[row, k].item() for x in (beams.parent, beams.token, beams.log_prob))
        event = TokenEvent(example, int(step[row]) - 1, k, *fields, bool(is_last[k]))  # type: ignore[call-arg]
        stop |= bool(listener(event))
    return stop


class Callback(Monitor):
    """Calls the host from inside the loop, for the driver that cannot pause it."""

    first_example: Array  # of this device's part of the batch
    listener: Listener = static()

    @classmethod
    def of(cls, listener: Listener, inputs: Any) -> Self:
        """Returns the monitor for a batch of `inputs`, which may be one part of a `shard_map`'s."""
        mesh, leaves = jax.sharding.get_abstract_mesh(), jax.tree.leaves(inputs)
        if all(mesh.shape[axis] == 1 for axis in mesh.manual_axes):
            return cls(np.int32(0), listener)  # type: ignore[arg-type]
        axes = {axis for x in leaves for axis in _varies_over(x) if mesh.shape[axis] > 1}
        if len(axes) != 1:
            raise ValueError(
                "Under shard_map, a callback needs prompts that are split over exactly one mesh "
                f"axis, and check_vma=True, to number the examples. They vary over {sorted(axes)}."
            )
        return cls(lax.axis_index(axes.pop()) * len(leaves[0]), listener)

    def __call__(self, state: State, stepped: Array) -> Array:
        example = _not_under_vmap(state.beams.total, state.example + self.first_example)
        answer = jax.ShapeDtypeStruct(stepped.shape, jnp.bool_)
        fields = (stepped, example, state.beams, state.step, state.done)
        return io_callback(self._tell, answer, *fields)[:, None]

    def _tell(self, *fields: Any) -> np.ndarray:
        stepped, example, *state = jax.tree.map(np.asarray, fields)
        stop = np.zeros(len(stepped), bool)
        for row in np.flatnonzero(stepped).tolist():
            stop[row] = tell(self.listener, int(example[row]), row, *state)
        return stop


def _varies_over(x: Any) -> frozenset[Any]:
    kind = jax.typeof(x)
    return kind.mat.varying if hasattr(kind, "mat") else kind.vma  # It moved after JAX 0.7.


@jax.custom_batching.custom_vmap
def _not_under_vmap(totals: Array, example: Array) -> Array:
    return example


@_not_under_vmap.def_vmap
def _refuse(*_: Any) -> Any:
    raise ValueError("A search with a callback cannot run under vmap. Give it one larger batch.")
