"""What a search is asked, and how far it has come. All three are pytrees of fixed shape."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.cache.tree import Cache
from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, put_places, take_places, with_batch
from jaxbeam.core.model import Tokens
from jaxbeam.core.pytree import PyTree, map_settings, per_example, static
from jaxbeam.core.result import SearchTree, Status
from jaxbeam.processors.base import Context, Processor, Tracker
from jaxbeam.search.strategy import Beams, Strategy

LEAST_STOPS = (8, 8)
"""A table of stop sequences has room for this many, of this length, if it has any."""


@jax.tree_util.register_static
class Sizes(NamedTuple):
    """The widths that a batch is compiled for. Any example that is no larger fits.

    Attributes:
        prompt: P, the decoder's prompt.
        source: The source if it is `Tokens`, and otherwise 0.
        output: T, the new tokens.
        length: Prompt and new tokens together.
    """

    prompt: int
    source: int
    output: int
    length: int


class Request(PyTree):
    """All that belongs to the examples of a search. Every leaf leads with the batch axis.

    Attributes:
        prompt: The decoder's prompt.
        source: `Tokens`, the caller's own pytree, or None.
        example: Each one's index in the caller's batch, or -1 for a row of padding.
        key: The bits of each one's random key, or None.
        settings: The search's `per_example` fields, from `Search.split`.
    """

    prompt: Tokens
    source: Any
    example: Array
    key: Array | None
    settings: list[Any]


class Monitor(PyTree):
    """Sees each step's outcome, and may end hypotheses with its `status`."""

    status = Status.CALLBACK

    def __call__(self, state: "State", stepped: Array) -> Array:
        """Marks the beams [B, K] to end. `stepped` [B] marks the examples that took the step."""
        raise NotImplementedError


class Search(PyTree):
    """How to decode: a strategy, its processors and their settings.

    Attributes:
        eos_ids: [E], padded with -1.
        stop_sequences: [C, L], padded with -1 on the left.
        prefix_lengths: How many of the first tokens are forced.
        may_fail: A beam may live long and still leave no result, so a stream must hold its tokens
            back until some hypothesis has finished.
        on_logits: The processors before the softmax.
        on_log_probs: Those after it.
        constrained: A result that is cut short by a dead end would break a promise.
        normalize: Whether there is a softmax. axlearn's closures give their scores ready-made.
        key_impl: The kind of random key whose bits are in `Request.key`.
    """

    strategy: Strategy
    max_new_tokens: Array = per_example()
    eos_ids: Array = per_example(1)
    stop_sequences: Array = per_example(2)
    pad_id: Array = per_example()
    prefix_lengths: Any = per_example(default=np.int32(0))
    return_eos: Any = per_example(default=True)
    return_prefix: Any = per_example(default=True)
    may_fail: Any = per_example(default=False)
    coverage_penalty: Array | None = per_example(default=None)
    on_logits: tuple[Processor, ...] = ()
    on_log_probs: tuple[Processor, ...] = ()
    monitor: Monitor | None = None
    constrained: bool = static(default=False)
    normalize: bool = static(default=True)
    return_extras: bool = static(default=True)
    key_impl: Any = static(default=None)

    @property
    def trackers(self) -> tuple[Tracker, ...]:
        """Everything that keeps state per beam, in the order of `State.tracked`."""
        return (*self.on_logits, *self.on_log_probs, self.strategy.tracker)

    def split(self, batch: int) -> tuple[Self, list[Any]]:
        """Returns what all examples share, and the `per_example` fields as rows [B, ...]."""
        settings: list[Any] = []

        def take_out(name: str, value: Any, ndim: int) -> None:
            if value is not None:
                value = with_batch(checks.as_array(value), batch, ndim)
                if value.ndim != ndim + 1 or len(value) != batch:
                    raise ValueError(
                        f"{name} has shape {value.shape}: give one row for each of the {batch} "
                        "examples."
                    )
            settings.append(value)

        return map_settings(take_out, self), settings

    def join(self, settings: list[Any]) -> Self:
        """Undoes `split`, with the settings of whichever examples are now in the batch."""
        values = iter(settings)
        return map_settings(lambda *_: next(values), self)


class State(PyTree):
    """A paused search. Apart from the cache, every leaf leads with the batch axis.

    Attributes:
        example: [B], as in `Request`. So are `key` and `settings`.
        done: [B].
        step: [B]. How many tokens were generated; negative while the prompt is still being fed.
        lengths: [B]. How much of `history` the model has read, counting the token it reads next.
        history: [B, K, length]. The prompt and each beam's tokens.
        beams: [B, K].
        strategy_state: The strategy's own, such as its pool of finished hypotheses.
        tracked: The state of each of `Search.trackers`, with leaves [B, K, ...].
        attention: [B, K, source], summed over the steps, if there is a coverage penalty.
        tree: Every step's beams. It is appended to, and never reordered.
        extras: The model's, [B, T, K, ...], by the beam that it was called on.
    """

    example: Array
    key: Array | None
    settings: list[Any]
    done: Array
    step: Array
    lengths: Array
    history: Array
    beams: Beams
    strategy_state: Any
    tracked: tuple[Any, ...]
    attention: Array | None
    tree: SearchTree
    extras: dict[str, Array]
    cache: Cache
    vocab_size: int = static()

    def context(self, search: Search) -> Context:
        """Returns what processors are told before the next step."""
        eos_ids, forced = search.eos_ids, search.prefix_lengths.astype(jnp.int32)
        eos = jnp.broadcast_to(eos_ids[:, None], (*self.history.shape[:2], eos_ids.shape[1]))
        limit = search.max_new_tokens
        context = Context(
            self.history, self.lengths, self.step, limit, forced, eos_ids, eos, self.example
        )
        stops = context.completions(search.stop_sequences, include_prompt=False)
        free = (self.step >= forced)[:, None, None]
        return context.replace(endings=jnp.where(free, jnp.concatenate([eos, stops], -1), NO_TOKEN))

    def without_cache(self) -> Self:
        """Returns the state with an empty cache, for programs that must not depend on its size."""
        return self.replace(cache=Cache(None, ()))

    def take(self, places: Array) -> Self:
        """Returns a batch of the examples at `places` [M]."""
        batch = len(self.done)
        own = jax.tree.map(
            lambda x: take_places(x, places, batch) if x.ndim else x, self.without_cache()
        )
        return own.replace(cache=self.cache.take(places, batch))

    def insert(self, places: Array, other: Self) -> Self:
        """Returns the batch with the examples of `other` at `places` [M], skipping any past B."""
        batch = len(self.done)
        own = jax.tree.map(
            lambda old, new: put_places(old, places, new, batch) if old.ndim else old,
            self.without_cache(),
            other.without_cache(),
        )
        return own.replace(cache=self.cache.insert(places, other.cache, batch))
