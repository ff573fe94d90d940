"""Decodes many examples in a few places, giving each place away as soon as its example is done.

Longest prompts go first: the state then never needs to widen, and the last examples are short.
"""

import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.api import programs
from jaxbeam.api.compilation import compiled
from jaxbeam.api.prompts import bucket
from jaxbeam.core import checks
from jaxbeam.core.arrays import arange
from jaxbeam.core.kv_cache import beams_per_pool
from jaxbeam.core.model import Model, Prompt
from jaxbeam.core.result import Result
from jaxbeam.search.state import Request, Search, State

# Enough rows to keep the matrix units busy. With more prompt tokens than this, attention takes most
# of a step, and more rows would only take memory.
_ROWS_AND_TOKENS_ON_CPU, _ROWS_AND_TOKENS_ON_ACCELERATOR = (128, 2**14), (1024, 2**17)
_REFILLS_PER_BATCH = 8
_USUAL_OUTPUT_SLOTS = 128


def is_needed(model: Model, search: Search, request: Request, batch_size: int | None) -> bool:
    """Says whether to queue the examples, and not take all in one batch."""
    if not model.traits.rebatchable:
        if batch_size is not None:
            raise ValueError(
                "batch_size needs a model whose examples can be regrouped, such as a built-in one."
            )
        return False
    examples, longest = request.given.tokens.shape
    # A batch that fits is queued too, if dropping its finished examples would save much.
    return examples > _places(search, longest, batch_size) or (
        examples >= 4 and examples * search.strategy.width > 32
    )


def _places(search: Search, longest_prompt: int, batch_size: int | None) -> int:
    if batch_size is not None:
        return checks.size("batch_size", batch_size)
    on_cpu = jax.default_backend() == "cpu"
    rows, tokens = _ROWS_AND_TOKENS_ON_CPU if on_cpu else _ROWS_AND_TOKENS_ON_ACCELERATOR
    return max(1, min(rows // search.strategy.width, tokens // bucket(longest_prompt)))


def run(model: Model, search: Search, request: Request, batch_size: int | None) -> Result:
    """Returns the results in the order of `request`."""
    on_host = jax.device_get((request.prompt, request.source))
    request = request.replace(prompt=on_host[0], source=on_host[1])
    lengths, layouts = request.given.lengths, _cache_layouts(search, request.prompt)
    order, costs = np.argsort(-lengths, kind="stable"), lengths + _USUAL_OUTPUT_SLOTS
    parts: list[tuple[np.ndarray, Result]] = []
    while len(order):
        # Every place is as wide as the longest prompt, so much shorter ones start afresh.
        similar = (2 * costs[order] > costs[order[0]]) & (layouts[order] == layouts[order[0]])
        size = min(_places(search, int(lengths[order[0]]), batch_size), len(lengths))
        parts += _decode(model, search, request, order[similar], size)
        order = order[~similar]
    back = np.argsort(np.concatenate([examples for examples, _ in parts]))

    def join(*leaves: np.ndarray) -> np.ndarray:
        shape = np.max([x.shape for x in leaves], axis=0)
        padded = [np.pad(x, [(0, 0), *((0, n) for n in (shape - x.shape)[1:])]) for x in leaves]
        return np.concatenate(padded)[back]

    return jax.device_put(jax.tree.map(join, *(result for _, result in parts)))


def _cache_layouts(search: Search, prompt: Prompt) -> np.ndarray:
    """Numbers the examples, so that those with equal numbers can take each other's place."""
    samples = search.strategy.width if search.strategy.independent else 1
    sizes = (min(bucket(length), prompt.tokens.shape[1]) for length in prompt.lengths.tolist())
    return np.array([beams_per_pool(samples, size) for size in sizes])


def _decode(
    model: Model, search: Search, request: Request, waiting: np.ndarray, size: int
) -> Iterator[tuple[np.ndarray, Result]]:
    """Yields examples as they finish, with their results."""

    def smaller(size: int) -> int:
        """Batches shrink in steps that are worth a compile, until the rows cost next to nothing."""
        return size // 4 if size * search.strategy.width > 16 else 0

    while len(waiting) <= smaller(size):
        size = smaller(size)
    queued, state = len(waiting) > size, None
    group = max(1, size // _REFILLS_PER_BATCH) if queued else size
    bake = True
    owner = np.full(size, -1)  # The example in each place.
    while len(waiting) or (owner >= 0).any():
        while len(waiting) and len(free := np.flatnonzero(owner < 0)) >= min(group, len(waiting)):
            examples, waiting = waiting[:group], waiting[group:]
            fresh = programs.start(model, search, _select(request, examples))
            if state is None:
                state = _regroup(fresh, np.zeros(size, np.int32), owner < 0)
                # Some example will need more room, so the first size is not worth a compile.
                state = programs.grow(state) if queued else state
            state = _insert(state, jax.tree.leaves(fresh), free[: len(examples)].astype(np.int32))
            owner[free[: len(examples)]] = examples
        assert state is not None

        pause_at = size - group if len(waiting) else smaller(len(owner))
        state = programs.run_to_end(model, search, state, pause_at + 1, bake)
        finished = np.asarray(state.done) & (owner >= 0)
        result = jax.device_get(programs.finish(search, state))
        yield owner[finished], jax.tree.map(operator.itemgetter(finished), result)
        owner[finished] = -1
        if not len(waiting) and (owner >= 0).any():
            kept = np.argsort(owner < 0, kind="stable")[:pause_at].astype(np.int32)
            owner = owner[kept]
            state = _regroup(state, kept, owner < 0)
            # The few steps that are left would not repay another copy of the weights.
            bake = False


def _select(request: Request, examples: np.ndarray) -> Request:
    def crop(prompt: Prompt) -> Prompt:
        return prompt.replace(tokens=prompt.tokens[:, : bucket(int(prompt.lengths.max()))])

    chosen = jax.tree.map(lambda x: x[examples], request)
    return chosen.replace(prompt=crop(chosen.prompt), source=chosen.source and crop(chosen.source))


def _rows_in(leaf: Array, state: State, places: Array) -> Array:
    """A cache may keep several rows for each place."""
    each = len(leaf) // len(state.done)
    return (places[:, None] * each + arange(each, 2)).reshape(-1)


@compiled
def _regroup(state: State, places: Array, empty: Array) -> State:
    state = jax.tree.map(lambda x: x[_rows_in(x, state, places)], state)
    return state.replace(done=state.done | empty)


def _overwrite(state: State, fresh: list[Array], places: Array) -> State:
    def put(old: Array, new: Array) -> Array:
        rows = _rows_in(old, state, places)
        if old.shape[1:] != new.shape[1:]:  # Cheaper than padding `new` into a large temporary.
            old = old.at[rows].set(jnp.zeros((), old.dtype))
        return old.at[(rows, *map(slice, new.shape[1:]))].set(new)

    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, list(map(put, leaves, fresh)))


_insert: Any = compiled(_overwrite, donate=(0,))
