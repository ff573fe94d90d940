"""The decoding loop: `start` reads the prompts, and `run` takes steps until it must pause."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core import cache as caches
from jaxbeam.core.arrays import NO_TOKEN, count, repeat, take, while_loop
from jaxbeam.core.model import (
    Model,
    Output,
    Prefill,
    as_arrays,
    checked_step,
    is_debugging,
    real_logits,
)
from jaxbeam.core.result import SearchTree
from jaxbeam.search.state import Request, Search, State
from jaxbeam.search.step import advance

NO_PAUSE = 2**31 - 1


def start(model: Model, search: Search, request: Request) -> State:
    """Reads each prompt once. Where that gives the next token's logits, takes the first step."""
    prompt, width, steps = request.prompt, search.strategy.width, search.max_new_tokens
    batch, size = prompt.tokens.shape
    predicts = model.traits.prefill is Prefill.PREDICTS and request.source is None
    read = prompt.lengths if predicts else prompt.lengths - 1
    if model.traits.prefill is Prefill.LOCKSTEP:
        # The loop feeds what is left of each prompt, while shorter ones are already decoding.
        read, steps = jnp.broadcast_to(read.min(), (batch,)), steps + size - 1
    max_length = size + search.max_new_tokens
    output, cache = model.prefill(prompt.replace(lengths=read), request.source, max_length)
    if not predicts:
        return resume(model, search, request, cache, read + 1, steps)
    state = resume(model, search, request, cache, read, steps, output)
    return _advance(model, search, state, jax.tree.map(lambda x: repeat(x, width), output))


def resume(
    model: Model,
    search: Search,
    request: Request,
    cache: Any,
    fed: Array,
    steps: int,
    output: Output | None = None,
) -> State:
    """Returns the state for a `cache` of B rows, whose next input is prompt token `fed` - 1.

    `steps` bounds the model calls to come. `output` shows the form of the model's, if known.
    """
    prompt, width, limit = request.prompt, search.strategy.width, search.max_new_tokens
    batch = len(prompt.tokens)
    cache = as_arrays(cache)
    axes = caches.leaf_axes(cache, model.cache_axes(cache, batch), batch)
    cache = caches.expand(cache, axes, width, steps, apart=search.strategy.independent)
    if output is None:
        output = _output_form(model, repeat(prompt.tokens[:, :1], width), cache)

    history = jnp.where(prompt.mask, prompt.tokens, search.pad_id)
    history = jnp.pad(history, [(0, 0), (0, limit)], constant_values=search.pad_id)
    rows = (batch, limit, width)
    extras = {name: jnp.zeros(rows + x.shape[2:], x.dtype) for name, x in output.extras.items()}
    beams, memory = search.strategy.init(batch)
    state = State(
        example=request.example,
        key=request.key,
        done=jnp.zeros(batch, jnp.bool_),
        step=jnp.zeros(batch, jnp.int32),
        lengths=prompt.lengths,
        history=repeat(history[:, None], width, axis=1),
        beams=beams,
        memory=memory,
        tracked=(),
        attention=None if search.coverage_penalty is None else _no_attention(extras),
        tree=SearchTree(
            jnp.full(rows, NO_TOKEN, jnp.int32),
            jnp.zeros(rows, jnp.int32),
            jnp.zeros(rows, jnp.float32),
        ),
        extras=extras if search.return_extras else {},
        cache=cache,
        cache_axes=axes,
        vocab_size=real_logits(model, output).shape[-1],
    )
    context = state.context(search)
    tracked = as_arrays(tuple(tracker.init(context) for tracker in search.trackers))
    return state.replace(
        done=context.limit <= 0, step=fed - prompt.lengths, lengths=fed, tracked=tracked
    )


def run(
    model: Model,
    search: Search,
    state: State,
    max_steps: Array | int = NO_PAUSE,
    min_active: Array | int = 1,
) -> State:
    """Takes up to `max_steps`, while `min_active` examples need them and the cache has room."""

    def keep_going(carry: tuple[Array, State]) -> Array:
        steps, state = carry
        return (steps < max_steps) & (count(~state.done) >= min_active) & ~is_full(state)

    def step(carry: tuple[Array, State]) -> tuple[Array, State]:
        steps, state = carry
        tokens = take(state.history.swapaxes(1, 2), state.lengths[:, None] - 1).reshape(-1, 1)
        output, cache = checked_step(model, tokens, state.cache)
        return steps + 1, _advance(model, search, state.replace(cache=cache), output)

    like = (state.lengths, state.history, state.cache, search)
    return while_loop(keep_going, step, (jnp.int32(0), state), like=like)[1]


def is_full(state: State) -> Array:
    """Says whether the cache must grow before the next step."""
    full = jnp.zeros_like(state.done)
    for node in caches.nodes(state.cache):
        if node.can_grow():
            full |= jnp.logical_not(node.has_room())
    return (full & ~state.done).any()


def grow(state: State, factor: float = 2) -> State:
    """Gives the cache more room."""
    return state.replace(cache=caches.grow(state.cache, factor))


def _advance(model: Model, search: Search, state: State, output: Output) -> State:
    def by_beam(x: Array) -> Array:
        return x[:, -1].reshape(state.history.shape[:2] + x.shape[2:])

    logits = by_beam(real_logits(model, output))
    return advance(search, state, logits, jax.tree.map(by_beam, output.extras))


def _output_form(model: Model, tokens: Array, cache: Any) -> Output:
    def call(tokens: Array, cache: Any) -> Output:
        return checked_step(model, tokens, cache)[0]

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
