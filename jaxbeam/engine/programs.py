"""The loop's parts as compiled programs, between which the host adjusts a paused search."""

import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.tree import Cache
from jaxbeam.core.model import Model
from jaxbeam.core.result import Status
from jaxbeam.engine.compilation import Compiled
from jaxbeam.search import loop, reading, step, trace_back
from jaxbeam.search.state import Search, Sizes, State


def run_loop(
    model: Model, search: Search, state: State, vacant: Array, pause: Array
) -> tuple[State, Array, Array, Array]:
    """`loop.run` on the places that are not `vacant` [B]. `pause` holds its last two arguments.

    Returns:
        The state; which examples are done; whether the cache must grow; and the steps taken.
    """
    state = state.replace(done=state.done | vacant, example=jnp.where(vacant, -1, state.example))
    after = loop.run(model, search, state, pause[0], pause[1])
    return after, after.done, loop.is_full(after), (after.step - state.step).max()


def _blank_cache(model: Model, sizes: Sizes) -> Cache:
    return reading.new_cache(model, 1, None, sizes)


def _halt(search: Search, state: State, examples: Array) -> State:
    return step.halt(search.join(state.settings), state, examples[:, None], Status.CALLBACK)


# A program uses up the state that it is `donate`d, whose buffers become those of the new state.
start = Compiled(loop.start, is_thrifty=True)
blank_cache = Compiled(_blank_cache)
resume = Compiled(reading.resume_prompts)
begin = Compiled(loop.begin)
run = Compiled(run_loop, donate=(2,))
grow = Compiled(loop.grow)
take = Compiled(State.take)
insert = Compiled(State.insert, donate=(0,))
has_room_for = Compiled(Cache.has_room_for)
halt = Compiled(_halt)
settled = Compiled(trace_back.settled)
finish = Compiled(trace_back.finish)
