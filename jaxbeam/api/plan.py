"""A checked call, and the ways to run it: at once, or as a stream."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.api import programs, queue
from jaxbeam.api.compilation import (
    compiled,
    is_local,
    is_tracing,
    loop_mode,
    on_automatic_mesh,
    with_automatic_axes,
)
from jaxbeam.api.prompts import fit_attention
from jaxbeam.api.streaming import Update, updates
from jaxbeam.core import cache, checks
from jaxbeam.core.model import Model
from jaxbeam.core.result import Result
from jaxbeam.search import loop, trace_back
from jaxbeam.search.state import Request, Search, State


@dataclasses.dataclass(frozen=True)
class Plan:
    """A model, the settings and the examples, ready to run. `prompt` is as the caller gave it."""

    model: Model
    search: Search
    request: Request
    prompt: Any
    shortlist: Array | None = None
    batch_size: int | None = None
    loop: str = "lax"

    def __post_init__(self) -> None:
        self._check(self.model.traits.vocab_size)

    def run(self) -> Result:
        """Runs the search to its end."""
        with loop_mode(self.loop):
            return fit_attention(self._run(self._model()), self.model.traits, self.prompt)

    def stream(self) -> Iterator[Update]:
        """Runs the search one step at a time, for as long as the caller asks for updates."""
        if self.batch_size is not None or is_tracing():
            raise ValueError("Streaming works only outside jit, and without batch_size.")
        (model, search, request), mesh = on_automatic_mesh(
            (self._model(), self.search, self.request)
        )
        with loop_mode(self.loop), mesh():
            inner = updates(model, search, self._start(model, search, request))

        def next_update() -> Update | None:
            # Entered anew each time, because the caller's code runs between updates.
            with loop_mode(self.loop), mesh():
                update = next(inner, None)
                if update is None or update.result is None:
                    return update
                return Update(
                    update.tokens, fit_attention(update.result, model.traits, self.prompt)
                )

        return (update for update in iter(next_update, None))

    def _run(self, model: Model) -> Result:
        search, request = self.search, self.request
        if is_tracing() or not is_local((model, search, request)):
            if self.batch_size is not None:
                raise ValueError("batch_size works only outside jit, and on one device.")
            result, vocabulary = _run_whole(model, search, request)
            self._check(vocabulary.shape[-1])
            return result
        if queue.is_needed(model, search, request, self.batch_size):
            return queue.run(model, search, request, self.batch_size)
        state = self._start(model, search, request)
        return programs.finish(search, programs.run_to_end(model, search, state))

    def _start(self, model: Model, search: Search, request: Request) -> State:
        """Reads the prompts, and checks what could not be checked before the model ran."""
        state = programs.start(model, search, request)
        if model.traits.vocab_size is None:
            self._check(state.vocab_size)
        return state

    def _model(self) -> Model:
        if self.shortlist is None:
            return self.model
        eos = jnp.where(self.search.eos_ids < 0, self.shortlist[0], self.search.eos_ids)
        # Not compiled: a program would return a copy of every weight.
        return self.model.with_shortlist(jnp.concatenate([self.shortlist, eos.reshape(-1)]))

    def _check(self, vocab_size: int | None) -> None:
        search, batch = self.search, len(self.request.example)
        bounds = checks.Bounds(batch, vocab_size, search.max_new_tokens)
        bounds.check_rows("eos_id", search.eos_ids, ndim=1)
        bounds.check_ids("eos_id", search.eos_ids)
        bounds.check_ids("stop_sequences", search.stop_sequences)
        if self.shortlist is not None:
            bounds.check_ids("shortlist", self.shortlist)
        for tracker in search.trackers:
            tracker.check(bounds)


@compiled
def _run_whole(model: Model, search: Search, request: Request) -> tuple[Result, Array]:
    """The search as one program. Also returns an empty array [B, 0, V] that tells V."""

    def in_stages(model: Model, search: Search, state: State) -> Result:
        state = loop.run(model, search, state)
        if not cache.can_grow(state.cache):
            return trace_back.finish(search, state)
        return lax.cond(
            state.done.all(),
            lambda state: trace_back.finish(search, state),
            lambda state: in_stages(model, search, loop.grow(state, 4)),
            state,
        )

    def whole(model: Model, search: Search, request: Request) -> tuple[Result, Array]:
        # Every stage is compiled and allocated, reached or not, so they are fewer and larger.
        state = loop.grow(loop.start(model, search, request), 1.2)
        return in_stages(model, search, state), jnp.zeros((len(state.done), 0, state.vocab_size))

    return with_automatic_axes(whole, model, search, request, batch_like=request.given.tokens)
