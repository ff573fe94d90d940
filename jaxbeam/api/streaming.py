"""Streaming: the same loop, paused after every step."""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxbeam.api import programs
from jaxbeam.api.compilation import compiled
from jaxbeam.core.model import Model
from jaxbeam.core.result import Result
from jaxbeam.search import loop, trace_back
from jaxbeam.search.state import Search, State


@dataclasses.dataclass(frozen=True)
class Update:
    """News from a streaming search.

    Attributes:
        tokens: For each example, the tokens that its best result has gained. They are final.
        result: In the last update, what the search returns without streaming.
    """

    tokens: list[list[int]]
    result: Result | None = None


def updates(model: Model, search: Search, state: State) -> Iterator[Update]:
    """Takes steps until there is news, and at most one more until that has been asked for."""
    search = jax.device_put(search)  # once, and not in every step
    sent, report = np.zeros(len(state.done), int), _progress(search, state)
    while True:
        # The next step is on its way while the host reads this one. If the search is done or its
        # cache is full, that step does nothing.
        state = programs.run(model, search, state, max_steps=1)
        tokens, lengths, done, full = jax.device_get(report)
        state = programs.grow(state) if full else state
        report = _progress(search, state)
        news = [row[a:b].tolist() for row, a, b in zip(tokens, sent, lengths, strict=True)]
        sent = np.maximum(sent, lengths)
        if done:
            yield Update(news, programs.finish(search, state))
            return
        if any(news):
            yield Update(news)


@compiled
def _progress(search: Search, state: State) -> tuple[Array, Array, Array, Array]:
    return *trace_back.settled(search, state), state.done.all(), loop.is_full(state)
