"""The settings and the state of a search. Both are pytrees of fixed shape."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.core.model import Prompt
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.result import SearchTree, Status
from jaxbeam.processors.base import Context, Processor, Tracker, per_example
from jaxbeam.processors.prefix import Prefix
from jaxbeam.search.strategy import Nodes, Strategy


class Request(PyTree):
    """The examples of a search."""

    prompt: Prompt  # the decoder's
    source: Prompt | None  # the encoder's
    example: Array  # [B]: each one's index in the caller's batch
    key: Array | None  # [B]

    @property
    def given(self) -> Prompt:
        """What the caller gave: the source if there is one, or else the prompt."""
        return self.source or self.prompt


class Monitor(PyTree):
    """Sees each step's outcome, and may end hypotheses."""

    status = Status.CALLBACK

    def __call__(self, state: "State", stepped: Array) -> Array:
        """Marks the beams [B, K] to end. `stepped` [B] marks the examples that took the step."""
        raise NotImplementedError


class Search(PyTree):
    """Everything that a call asks for, apart from the model and the examples."""

    strategy: Strategy
    limit: Array  # [] or [B]
    eos_ids: Array  # [E] or [B, E], padded with -1
    stop_sequences: Array  # [C, L], padded with -1 on the left
    pad_id: Array
    max_new_tokens: int = static()
    on_logits: tuple[Processor, ...] = ()
    on_log_probs: tuple[Processor, ...] = ()
    prefix: Prefix | None = None  # It is also among `on_log_probs`.
    coverage_penalty: Array | None = None
    monitor: Monitor | None = None
    normalize: bool = static(default=True)
    return_eos: bool = static(default=True)
    return_prefix: bool = static(default=True)
    return_extras: bool = static(default=True)
    return_tree: bool = static(default=False)

    @property
    def trackers(self) -> tuple[Tracker, ...]:
        """Everything that keeps state per beam, in the order of `State.tracked`."""
        return (*self.on_logits, *self.on_log_probs, self.strategy.tracker)


class State(PyTree):
    """A paused search. Apart from the cache, every leaf leads with the batch axis."""

    example: Array  # [B]
    key: Array | None  # [B]
    done: Array  # [B]
    step: Array  # [B]: tokens generated; negative while the prompt is still being fed
    lengths: Array  # [B]: how much of `history` has been fed or is next to be
    history: Array  # [B, K, P + T]
    beams: Nodes  # [B, K]
    memory: Any  # the strategy's
    tracked: tuple[Any, ...]  # leaves [B, K, ...]
    attention: Array | None  # [B, K, source], summed over the steps
    tree: SearchTree  # appended to, never reordered
    extras: dict[str, Array]  # [B, T, K, ...], by the beam that the model was called on
    cache: Any
    cache_axes: tuple[int | None, ...] = static()
    vocab_size: int = static()

    def context(self, search: Search) -> Context:
        """Returns what processors are told before the next step."""
        eos_ids = per_example(search.eos_ids, self.example, ndim=1)
        forced = jnp.zeros_like(self.step)
        if search.prefix is not None:
            forced = search.prefix.forced_lengths(self.example)
        limit = per_example(search.limit, self.example)
        eos = jnp.broadcast_to(eos_ids[:, None], (*self.history.shape[:2], eos_ids.shape[1]))
        context = Context(
            self.history, self.lengths, self.step, limit, forced, eos_ids, eos, self.example
        )
        stops = context.completions(search.stop_sequences, include_prompt=False)
        free = (self.step >= forced)[:, None, None]
        return context.replace(endings=jnp.where(free, jnp.concatenate([eos, stops], -1), NO_TOKEN))
