"""Decodes many examples in a few places, giving each place away as soon as its example is done.

Longest prompts go first: the state then never needs to widen, and the last examples are short.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.api import programs
from jaxbeam.api.compilation import compiled
from jaxbeam.api.prompts import bucket
from jaxbeam.core import checks
from jaxbeam.core.model import Model, Prompt
from jaxbeam.core.result import Result
from jaxbeam.search.state import Request, Search, State

# Enough rows to keep the matrix units busy. More would only make more of them wait.
_ROWS_ON_CPU, _ROWS_ON_ACCELERATOR = 64, 1024
_REFILLS_PER_BATCH = 8


def places(model: Model, search: Search, request: Request, batch_size: int | None) -> int | None:
    """Returns how many examples to decode at a time, or None to take all in one batch."""
    if not model.traits.rebatchable:
        if batch_size is not None:
            raise ValueError(
                "batch_size needs a model whose examples can be regrouped, such as a built-in one."
            )
        return None
    if batch_size is None:
        rows = _ROWS_ON_CPU if jax.default_backend() == "cpu" else _ROWS_ON_ACCELERATOR
        batch_size = max(1, rows // search.strategy.width)
    return batch_size if len(request.example) > checks.size("batch_size", batch_size) else None


def run(model: Model, search: Search, request: Request, size: int) -> Result:
    """Returns the results in the order of `request`."""
    request = request.replace(
        prompt=jax.device_get(request.prompt), source=jax.device_get(request.source)
    )
    waiting = np.argsort(-(request.source or request.prompt).lengths, kind="stable")
    group = max(1, size // _REFILLS_PER_BATCH)
    owner = np.full(size, -1)  # The example in each place.
    state, results = None, None
    while len(waiting) or (owner >= 0).any():
        while len(waiting) and len(free := np.flatnonzero(owner < 0)) >= min(group, len(waiting)):
            examples, waiting = waiting[:group], waiting[group:]
            fresh = programs.start(model, search, _select(request, examples))
            if state is None:
                state = _regroup(fresh, np.zeros(size, np.int32), owner < 0)
            state = _insert(state, jax.tree.leaves(fresh), free[: len(examples)].astype(np.int32))
            owner[free[: len(examples)]] = examples
        assert state is not None

        # With nobody left to come, the batch shrinks instead, in steps that are worth a compile.
        smaller = len(owner) // 4 if len(owner) * search.strategy.width > 16 else 0
        busy = len(owner) - group if len(waiting) else smaller
        state = programs.run_to_end(model, search, state, min_active=busy + 1)
        finished = np.flatnonzero(np.asarray(state.done) & (owner >= 0))
        result = jax.device_get(programs.finish(search, state.replace(cache=None)))
        if results is None:
            results = jax.tree.map(
                lambda x: np.zeros((len(request.example), *x.shape[1:]), x.dtype), result
            )
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(result), strict=True):
            whole[owner[finished]] = part[finished]
        owner[finished] = -1
        if not len(waiting) and (owner >= 0).any():
            kept = np.argsort(owner < 0, kind="stable")[:smaller].astype(np.int32)
            owner = owner[kept]
            state = _regroup(state, kept, owner < 0)
    return jax.device_put(results)


def _select(request: Request, examples: np.ndarray) -> Request:
    def crop(prompt: Prompt) -> Prompt:
        return prompt.replace(tokens=prompt.tokens[:, : bucket(int(prompt.lengths.max()))])

    chosen = jax.tree.map(lambda x: x[examples], request)
    return chosen.replace(prompt=crop(chosen.prompt), source=chosen.source and crop(chosen.source))


@compiled
def _regroup(state: State, rows: Array, empty: Array) -> State:
    state = jax.tree.map(lambda x: x[rows], state)
    return state.replace(done=state.done | empty)


def _overwrite(state: State, fresh: list[Array], rows: Array) -> State:
    def put(old: Array, new: Array) -> Array:
        if old.shape[1:] != new.shape[1:]:
            new = jnp.pad(
                new,
                [(0, 0), *((0, a - b) for a, b in zip(old.shape[1:], new.shape[1:], strict=True))],
            )
        return old.at[rows].set(new)

    leaves, structure = jax.tree.flatten(state)
    return structure.unflatten(list(map(put, leaves, fresh)))


_insert: Any = compiled(_overwrite, donate=(0,))
