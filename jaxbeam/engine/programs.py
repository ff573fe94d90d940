"""The loop's parts as compiled programs, between which the host adjusts a paused search."""

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.model import Model
from jaxbeam.core.result import Status
from jaxbeam.engine.baking import Baked
from jaxbeam.engine.compilation import Compiled
from jaxbeam.search import loop, step, trace_back
from jaxbeam.search.state import Search, State


def _run(
    model: Model | Baked, search: Search, state: State, vacant: Array, pause: Array
) -> tuple[State, Array, Array]:
    """`loop.run` on the places that are not `vacant` [B]. `pause` holds its last two arguments.

    Returns:
        The state; which examples are done; and whether the cache must grow.
    """
    model = model.embed() if isinstance(model, Baked) else model
    state = state.replace(done=state.done | vacant, example=jnp.where(vacant, -1, state.example))
    state = loop.run(model, search, state, pause[0], pause[1])
    return state, state.done, loop.is_full(state)


def _halt(search: Search, state: State, examples: Array) -> State:
    return step.halt(search.join(state.settings), state, examples[:, None], Status.CALLBACK)


# A program uses up the state that it is `donate`d, whose buffers become those of the new state.
start = Compiled(loop.start)
run = Compiled(_run, donate=(2,))
run_baked = Compiled(_run, donate=(2,), keep=8)  # Each holds a copy of the weights.
grow = Compiled(loop.grow)
take = Compiled(State.take)
insert = Compiled(State.insert, donate=(0,))
halt = Compiled(_halt)
settled = Compiled(trace_back.settled)
finish = Compiled(trace_back.finish)
