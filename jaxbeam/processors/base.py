"""What a processor is, and what it is told."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import NO_TOKEN, arange, gather
from jaxbeam.core.checks import Bounds
from jaxbeam.core.pytree import PyTree


class Context(PyTree):
    """The search so far, before a token is chosen.

    Attributes:
        history: [B, K, P + T]. The decoder's prompt, then the hypothesis, then padding.
        lengths: [B]. How much of `history` is real.
        step: [B]. How many tokens have been generated.
        limit: [B]. How many may be.
        prefix_lengths: [B]. How many of them are forced.
        eos_ids: [B, E], padded with -1.
        endings: [B, K, E + stop sequences]. The tokens that would end each beam now, or -1.
        example: [B]. Each example's index in the caller's batch.
        state: The processor's own state, with leaves [B, K, ...].
    """

    history: Array
    lengths: Array
    step: Array
    limit: Array
    prefix_lengths: Array
    eos_ids: Array
    endings: Array
    example: Array
    state: Any = None

    def tokens(self, include_prompt: bool = True) -> Array:
        """Returns `history` with -1 in place of padding, and of the prompt unless included."""
        return self._at(arange(self.history.shape[-1], 3), include_prompt)

    def suffix(self, size: int, include_prompt: bool = True) -> Array:
        """Returns the last `size` tokens, [B, K, size], with -1 where there are fewer."""
        return self._at(self.lengths[:, None, None] - size + arange(size, 3), include_prompt)

    def completions(self, sequences: Array, include_prompt: bool = True) -> Array:
        """Returns [B, K, C]: the last token of each sequence that lacks only that one, else -1.

        `sequences` is [C, L], padded with -1 on the left.
        """
        heads = sequences[None, None, :, :-1]
        recent = self.suffix(heads.shape[-1], include_prompt)[:, :, None]
        matches = ((heads == recent) | (heads == NO_TOKEN)).all(-1)
        return jnp.where(matches, sequences[None, None, :, -1], NO_TOKEN)

    def per_example(self, setting: Array, ndim: int = 0) -> Array:
        """Returns a setting as [B, ...], whether shared (`ndim` axes) or given row by row."""
        return per_example(setting, self.example, ndim)

    def _at(self, index: Array, include_prompt: bool) -> Array:
        first = 0 if include_prompt else (self.lengths - self.step)[:, None, None]
        real = (index >= first) & (index < self.lengths[:, None, None])
        return jnp.where(real, gather(self.history, index), NO_TOKEN)


def per_example(setting: Array, example: Array, ndim: int = 0) -> Array:
    """Picks the rows `example` [B] of a setting, or repeats one that has only `ndim` axes."""
    if setting.ndim == ndim:
        return jnp.broadcast_to(setting, (len(example), *setting.shape))
    return jnp.asarray(setting).at[example].get(mode="clip")


class Tracker(PyTree):
    """Keeps state that follows its beam. By default it keeps none."""

    def init(self, context: Context) -> Any:
        """Returns the state before the first new token, with leaves [B, K, ...]."""
        return None

    def update(self, tokens: Array, context: Context) -> Any:
        """Returns the state after `tokens` [B, K]. The context is that of each token's parent."""
        return context.state

    def check(self, bounds: Bounds) -> None:
        """Raises if a setting does not fit the call."""


class Processor(Tracker):
    """Changes the scores of the next token. Subclasses are dataclasses and pytrees.

    A processor without state can also be a plain function of `(scores, context)`.
    """

    constrains: ClassVar[bool] = False
    """It promises something about whole outputs, so nothing else may end them."""
    survives_softmax: ClassVar[bool] = False
    """It compares beams with each other, so beam search never normalises after it."""

    def __call__(self, scores: Array, context: Context) -> Array:
        """Returns new scores [B, K, V]; -inf bans a token."""
        raise NotImplementedError


class Stateless(Processor):
    """A user's function as a processor."""

    fn: Callable[[Array, Context], Array]

    def __call__(self, scores: Array, context: Context) -> Array:
        return self.fn(scores, context)
