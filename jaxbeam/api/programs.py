"""The loop's parts as compiled programs, between which the host can adjust a paused search."""

import numpy as np

from jaxbeam.api.compilation import baked, compiled
from jaxbeam.core import cache
from jaxbeam.core.model import Model
from jaxbeam.core.result import Result
from jaxbeam.search import loop, trace_back
from jaxbeam.search.state import Search, State

start = compiled(loop.start)
grow = compiled(loop.grow)
_finish = compiled(trace_back.finish)
_run = compiled(loop.run, donate=(2,))
_run_baked = baked(loop.run, donate=(2,))


def run(
    model: Model,
    search: Search,
    state: State,
    max_steps: int = loop.NO_PAUSE,
    min_active: int = 1,
    may_bake: bool = True,
) -> State:
    """`loop.run`. It uses up `state`, whose buffers become those of the state it returns."""
    program = _run_baked if may_bake and model.traits.bake_weights else _run
    return program(model, search, state, np.int32(max_steps), np.int32(min_active))


def run_to_end(
    model: Model, search: Search, state: State, min_active: int = 1, may_bake: bool = True
) -> State:
    """Runs until fewer than `min_active` examples go on, and grows the cache when it fills."""
    while True:
        state = run(model, search, state, loop.NO_PAUSE, min_active, may_bake)
        if not cache.can_grow(state.cache) or (~np.asarray(state.done)).sum() < min_active:
            return state
        state = grow(state)


def finish(search: Search, state: State) -> Result:
    """Returns the result so far. The cache is left out, so that its size compiles nothing."""
    return _finish(search, state.replace(cache=None))
