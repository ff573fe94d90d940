"""The decoding loop: `start` reads the prompts, and `run` takes steps until it must pause.

Each function takes the part of a `Search` that examples share, as `Search.split` returns it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.cache.node import PerRow
from jaxbeam.cache.tree import Cache
from jaxbeam.core.arrays import (
    NO_TOKEN,
    as_arrays,
    count,
    is_debugging,
    repeat,
    resize,
    take,
    while_loop,
)
from jaxbeam.core.model import Model, Output, real_logits
from jaxbeam.core.result import SearchTree
from jaxbeam.search import reading
from jaxbeam.search.state import Request, Search, Sizes, State
from jaxbeam.search.step import advance

NO_PAUSE = 2**31 - 1


def start(model: Model, search: Search, request: Request, sizes: Sizes) -> State:
    """Reads each prompt once, and begins."""
    filled = reading.read_prompts(model, request.prompt, request.source, sizes, may_predict=True)
    return begin(model, search, request, sizes, filled)


def begin(
    model: Model, search: Search, request: Request, sizes: Sizes, filled: reading.Prefilled
) -> State:
    """Returns the state after the prompts, and after a first step if they gave its logits."""
    state = first_state(model, search, request, sizes, filled)
    if filled.output is None:
        return state
    output = jax.tree.map(lambda x: repeat(x, search.strategy.num_beams), filled.output)
    return _advance(model, search.join(state.settings), state, output)


def first_state(
    model: Model, search: Search, request: Request, sizes: Sizes, filled: reading.Prefilled
) -> State:
    """Returns the state before any new token, with each example's cache given to its K beams."""
    search = search.join(request.settings)
    prompt, strategy, batch = request.prompt, search.strategy, len(request.example)
    # The loop feeds what is left of longer prompts, while the shorter ones are already decoding.
    steps = sizes.output + (sizes.prompt - 1 if filled.in_lockstep else 0)
    expand = filled.cache.expand_apart if strategy.independent else filled.cache.expand
    cache = expand(strategy.num_beams, steps)
    output = filled.output or _example_output(
        model, repeat(prompt.ids[:, :1], strategy.num_beams), cache
    )

    padded = prompt.replace(ids=resize(prompt.ids, sizes.length))
    history = jnp.where(padded.mask, padded.ids, search.pad_id[:, None])
    by_step = (batch, sizes.output, strategy.num_beams)
    extras = {name: jnp.zeros(by_step + x.shape[2:], x.dtype) for name, x in output.extras.items()}
    beams, strategy_state = as_arrays(strategy.init(batch))
    state = State(
        example=request.example,
        key=request.key,
        settings=request.settings,
        done=(search.max_new_tokens <= 0) | (request.example < 0),
        step=jnp.zeros(batch, jnp.int32),
        lengths=prompt.lengths,
        history=repeat(history[:, None], strategy.num_beams, axis=1),
        beams=beams,
        strategy_state=strategy_state,
        tracked=(),
        attention=None if search.coverage_penalty is None else _no_attention(extras),
        tree=SearchTree(
            jnp.full(by_step, NO_TOKEN, jnp.int32),
            jnp.zeros(by_step, jnp.int32),
            jnp.zeros(by_step, jnp.float32),
        ),
        extras=extras if search.return_extras else {},
        cache=cache,
        vocab_size=real_logits(model, output).shape[-1],
    )
    context = state.context(search)
    tracked = as_arrays(tuple(tracker.init(context) for tracker in search.trackers))
    lengths = filled.read + int(filled.output is None)
    return state.replace(step=lengths - prompt.lengths, lengths=lengths, tracked=tracked)


def run(
    model: Model,
    search: Search,
    state: State,
    max_steps: Array | int = NO_PAUSE,
    min_active: Array | int = 1,
) -> State:
    """Takes up to `max_steps`, while `min_active` examples need them and the cache has room."""
    search, state = search.join(state.settings), _released(state)
    first_step = state.step

    # The condition is found within the step, which a GPU is given as a whole.
    def checked(state: State) -> tuple[Array, State]:
        active = count(~state.done & (state.step - first_step < max_steps))
        return (active >= min_active) & ~is_full(state), state

    def step(carry: tuple[Array, State]) -> tuple[Array, State]:
        state = carry[1]
        output, cache = reading.extend(model, _next_tokens(state), state.cache)
        return checked(_released(_advance(model, search, state.replace(cache=cache), output)))

    like = (state.lengths, state.history, state.cache, search)
    inputs = state.cache if _gains_from_rewriting(model, state) else None
    return while_loop(lambda carry: carry[0], step, checked(state), like=like, inputs=inputs)[1]


def is_full(state: State) -> Array:
    """Says whether the cache must grow before the next step."""
    return (jnp.logical_not(state.cache.has_room()) & ~state.done).any()


def grow(state: State, factor: float = 2) -> State:
    """Gives the cache more room."""
    return state.replace(cache=state.cache.grow(factor))


def _gains_from_rewriting(model: Model, state: State) -> bool:
    """Says whether the cache holds inputs, such as an encoder's output, or there is one row."""
    parts = jax.tree.leaves(state.cache, is_leaf=lambda x: isinstance(x, PerRow))
    has_inputs = any(isinstance(x, PerRow) and jax.tree.leaves(x) for x in parts)
    return has_inputs or (state.beams.token.size == 1 and not model.traits.paged)


def _released(state: State) -> State:
    return state.replace(cache=state.cache.release(state.done))


def _next_tokens(state: State) -> Array:
    """Returns [rows, 1]. An idle row rereads its first token, since its padding may be no token."""
    newest = take(state.history.swapaxes(1, 2), state.lengths[:, None] - 1)[:, 0]
    is_real = (state.beams.live & ~state.done[:, None]) | (state.step <= 0)[:, None]
    return jnp.where(is_real, newest, state.history[..., 0]).reshape(-1, 1)


def _advance(model: Model, search: Search, state: State, output: Output) -> State:
    def by_beam(x: Array) -> Array:
        return x[:, -1].reshape(state.history.shape[:2] + x.shape[2:])

    logits = by_beam(real_logits(model, output))
    return advance(search, state, logits, jax.tree.map(by_beam, output.extras))


def _example_output(model: Model, tokens: Array, cache: Cache) -> Output:
    """Returns an output of the shapes that a step gives."""

    def call(tokens: Array, cache: Cache) -> Output:
        return reading.extend(model, tokens, cache)[0]

    if is_debugging():
        return call(tokens, cache)  # A closure that is being debugged may not take tracers.
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(call, tokens, cache))


def _no_attention(extras: dict[str, Array]) -> Array:
    if "attention" not in extras or extras["attention"].ndim != 4:
        raise ValueError(
            'coverage_penalty needs a model that returns {"attention": [rows, source]} among its '
            "extras, such as T5. Return that, or set coverage_penalty=0."
        )
    return jnp.zeros_like(extras["attention"][:, 0], jnp.float32)
