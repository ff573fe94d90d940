"""`automaton`: the output is a word of a token automaton."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbeam.core import checks
from jaxbeam.core.arrays import gather, scatter
from jaxbeam.core.pytree import per_example
from jaxbeam.processors.base import Context, Processor, Regroupable

NEVER = np.iinfo(np.int32).max


class _Automaton(Regroupable):
    """The state [B, K] is the hypothesis's row in the table. The last row is a dead end."""

    constrains = True

    transitions: Array  # [states + 1, V]
    distance: Array  # [states + 1]: the fewest tokens from each to an accepting one
    start: Array = per_example()
    largest_id: Array
    shortest: Array

    def check(self, bounds: checks.Bounds) -> None:
        bounds.check_ids("automaton", self.largest_id)
        bounds.check_rows("automaton's start", self.start)
        bounds.check_fits("automaton, at its shortest,", self.shortest)

    def init(self, context: Context) -> Array:
        return jnp.broadcast_to(self.start.reshape(-1, 1), context.history.shape[:2])

    def update(self, tokens: Array, context: Context) -> Array:
        dead_end = len(self.distance) - 1
        return self.transitions.at[context.state, tokens].get(mode="fill", fill_value=dead_end)

    def __call__(self, scores: Array, context: Context) -> Array:
        vocab_size = scores.shape[-1]
        following = self.transitions.at[context.state, :vocab_size].get(mode="clip")
        distance = self.distance.at[following].get(mode="clip", wrap_negative_indices=False)
        allowed = distance < (context.limit - context.step)[:, None, None]
        allowed = jnp.pad(allowed, [(0, 0), (0, 0), (0, vocab_size - allowed.shape[-1])])
        eos = context.eos_ids[:, None]
        accepting = (self.distance[context.state] == 0)[..., None]
        eos_scores = jnp.where(accepting, gather(scores, eos), -jnp.inf)
        return scatter(jnp.where(allowed, scores, -jnp.inf), eos, eos_scores)


def automaton(transitions: ArrayLike, accepting: ArrayLike, *, start: ArrayLike = 0) -> Processor:
    """Makes the output a path from `start` to an accepting state, followed by EOS.

    A token after which no accepting state can be reached within the length limit is banned too,
    so an output is never cut short. Build it outside `jit`.

    Args:
        transitions: [states, tokens]. The next state, or -1 where the token is not allowed.
            Tokens past the table's width are not allowed, and the EOS column is not used.
        accepting: [states], boolean.
        start: A state, or one per example.

    Returns:
        The processor.
    """
    table = np.asarray(checks.integers("automaton's transitions", transitions, lowest=-1))
    final, first = np.asarray(accepting), np.asarray(checks.integers("automaton's start", start))
    if table.ndim != 2 or final.shape != table.shape[:1] or final.dtype != bool:
        raise ValueError(
            "automaton needs transitions [states, tokens] and boolean accepting [states], got "
            f"{list(table.shape)} and {final.dtype}{list(final.shape)}."
        )
    states = len(table)
    if (highest := max(table.max(initial=0), first.max())) >= states:
        raise ValueError(f"automaton refers to state {highest}, but has only {states} states.")
    largest_id = np.flatnonzero((table >= 0).any(0)).max(initial=0)
    table = np.pad(np.where(table < 0, states, table), [(0, 1), (0, 0)], constant_values=states)
    distance = distances(table, np.flatnonzero(final).tolist())
    if (distance[first] == NEVER).any():
        raise ValueError("automaton accepts nothing: no accepting state can be reached from start.")
    small = (first, np.int32(largest_id), distance[first].max())
    return _Automaton(jnp.asarray(table), jnp.asarray(distance), *small)  # type: ignore[arg-type]


def distances(table: np.ndarray, accepting: list[int]) -> np.ndarray:
    """Returns the fewest steps from each state to an `accepting` one, or `NEVER`."""
    predecessors: list[list[int]] = [[] for _ in table]
    for state, row in enumerate(table):
        for following in np.flatnonzero(np.bincount(row)):
            predecessors[following].append(state)
    distance = np.full(len(table), NEVER, np.int32)
    distance[accepting] = 0
    queue = list(accepting)
    for state in queue:
        unseen = [earlier for earlier in predecessors[state] if distance[earlier] == NEVER]
        distance[unseen] = distance[state] + 1
        queue += unseen
    return distance
