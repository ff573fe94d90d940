"""A checked call, and the ways to run it: at once, or as a stream."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbeam.api import programs, queue
from jaxbeam.api.compilation import compiled, is_local, is_tracing, loop_mode, with_automatic_axes
from jaxbeam.core import cache, checks
from jaxbeam.core.model import Model
from jaxbeam.core.result import Result
from jaxbeam.search import loop, trace_back
from jaxbeam.search.state import Request, Search, State


@dataclasses.dataclass(frozen=True)
class Update:
    """News from a streaming search.

    Attributes:
        tokens: For each example, the tokens that its best result has gained. They are final.
        result: In the last update, what the search returns without streaming.
    """

    tokens: list[list[int]]
    result: Result | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """A model, the settings and the examples, ready to run."""

    model: Model
    search: Search
    request: Request
    shortlist: Array | None = None
    batch_size: int | None = None
    loop: str = "lax"

    def __post_init__(self) -> None:
        self._check(self.model.traits.vocab_size)

    def run(self) -> Result:
        """Runs the search to its end."""
        with loop_mode(self.loop):
            model = self._model()
            if not self._is_local():
                if self.batch_size is not None:
                    raise ValueError("batch_size works only outside jit, and on one device.")
                result, vocabulary = _run_whole(model, self.search, self.request)
                self._check(vocabulary.shape[-1])
                return result
            places = queue.places(model, self.search, self.request, self.batch_size)
            if places is not None:
                return queue.run(model, self.search, self.request, places)
            state = programs.run_to_end(model, self.search, self.start(model))
            return programs.finish(self.search, state.replace(cache=None))

    def stream(self) -> Iterator[Update]:
        """Runs the search one step at a time, for as long as the caller asks for updates."""
        if self.batch_size is not None or is_tracing():
            raise ValueError("Streaming works only outside jit, and without batch_size.")
        with loop_mode(self.loop):
            model = self._model()
            state = self.start(model)
        return self._updates(model, state)

    def start(self, model: Model) -> State:
        """Reads the prompts, and checks what could not be checked before the model ran."""
        state = programs.start(model, self.search, self.request)
        if model.traits.vocab_size is None:
            self._check(state.vocab_size)
        return state

    def _updates(self, model: Model, state: State) -> Iterator[Update]:
        sent = np.zeros(len(self.request.example), int)
        while True:
            with loop_mode(self.loop):
                tokens, lengths, done, full = jax.device_get(programs.progress(self.search, state))
                news = [row[a:b].tolist() for row, a, b in zip(tokens, sent, lengths, strict=True)]
                sent = np.maximum(sent, lengths)
                result = programs.finish(self.search, state.replace(cache=None)) if done else None
            if done or any(news):
                yield Update(news, result)
            if done:
                return
            with loop_mode(self.loop):
                state = programs.run(model, self.search, programs.grow(state) if full else state, 1)

    def _is_local(self) -> bool:
        return not is_tracing() and is_local((self.model, self.search, self.request))

    def _model(self) -> Model:
        if self.shortlist is None:
            return self.model
        return _shortlisted(self.model, self.shortlist, self.search.eos_ids)

    def _check(self, vocab_size: int | None) -> None:
        search, batch = self.search, len(self.request.example)
        bounds = checks.Bounds(batch, vocab_size, search.max_new_tokens, bool(search.eos_ids.size))
        bounds.check_rows("eos_id", search.eos_ids, ndim=1)
        bounds.check_ids("eos_id", search.eos_ids)
        bounds.check_ids("stop_sequences", search.stop_sequences)
        if self.shortlist is not None:
            bounds.check_ids("shortlist", self.shortlist)
        for tracker in search.trackers:
            tracker.check(bounds)


@compiled
def _shortlisted(model: Model, ids: Array, eos_ids: Array) -> Model:
    eos = jnp.where(eos_ids < 0, ids[0], eos_ids).reshape(-1)
    return model.with_shortlist(jnp.concatenate([ids, eos]))


@compiled
def _run_whole(model: Model, search: Search, request: Request) -> tuple[Result, Array]:
    """The search as one program. Also returns an empty array [B, 0, V] that tells V."""

    def in_stages(model: Model, search: Search, state: State) -> Result:
        state = loop.run(model, search, state)
        if not cache.can_grow(state.cache):
            return trace_back.finish(search, state)
        # Here every stage is compiled whether it is reached or not, so they are few and large.
        return lax.cond(
            state.done.all(),
            lambda state: trace_back.finish(search, state),
            lambda state: in_stages(model, search, loop.grow(state, 4)),
            state,
        )

    def whole(model: Model, search: Search, request: Request) -> tuple[Result, Array]:
        state = loop.start(model, search, request)
        return in_stages(model, search, state), jnp.zeros((len(state.done), 0, state.vocab_size))

    batch_like = (request.source or request.prompt).tokens
    return with_automatic_axes(whole, model, search, request, batch_like=batch_like)
