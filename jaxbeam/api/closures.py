"""Models made from plain functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core import cache as caches
from jaxbeam.core.arrays import arange
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.model import Model, Output, Prefill, Prompt, Traits, as_arrays, feed_in_lockstep
from jaxbeam.core.pytree import static


class Closure(Model):
    """A `tokens_to_scores` function, and its cache before any token."""

    tokens_to_scores: Callable[..., Any]
    cache: Any
    axes: tuple[Any, Any] = static()  # `cache_axes`, flattened so that it can be hashed
    traits: Traits = static()

    def prefill(self, prompt: Prompt, source: Prompt | None, max_length: int) -> tuple[None, Any]:
        cache, batch = as_arrays(self.cache), len(prompt.tokens)
        caches.leaf_axes(cache, self.cache_axes(cache, batch), batch)
        return None, feed_in_lockstep(self, prompt, cache)

    def step(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        returned = self.tokens_to_scores(tokens, cache)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise TypeError(
                "tokens_to_scores must return (scores, cache) or (scores, cache, extras), got "
                f"{type(returned).__name__}."
            )
        scores, cache, *extras = returned
        return _as_output("tokens_to_scores", len(tokens), scores, *extras), cache

    def cache_axes(self, cache: Any, batch: int) -> Any:
        return jax.tree.unflatten(self.axes[1], self.axes[0])


class _Function(Model):
    """Its cache is the tokens themselves."""

    fn: Callable[[Array, Array], Array]
    traits: Traits = static()

    def prefill(
        self, prompt: Prompt, source: Prompt | None, max_length: int
    ) -> tuple[Output, Prompt]:
        tokens = jnp.where(prompt.mask, prompt.tokens, 0)
        padded = prompt.replace(tokens=jnp.pad(tokens, [(0, 0), (0, max_length - tokens.shape[1])]))
        return self._read(padded), padded

    def step(self, tokens: Array, cache: Prompt) -> tuple[Output, Prompt]:
        size = cache.tokens.shape[1]
        written = jnp.where(arange(size, 2) == cache.lengths[:, None], tokens, cache.tokens)
        cache = Prompt(written, jnp.minimum(cache.lengths + 1, size))
        return self._read(cache), cache

    def _read(self, sequences: Prompt) -> Output:
        return _as_output("fn", len(sequences.tokens), self.fn(sequences.tokens, sequences.lengths))


def _as_output(name: str, rows: int, scores: Any, extras: Any = None) -> Output:
    shape = getattr(scores, "shape", type(scores).__name__)
    if getattr(scores, "ndim", 0) != 2 or shape[0] != rows:
        raise ValueError(
            f"{name} must return scores of shape [rows, vocabulary], with rows = {rows} in this "
            f"call, but returned {shape}."
        )
    extras = {} if extras is None else extras
    if not isinstance(extras, dict) or any(jnp.shape(x)[:1] != (rows,) for x in extras.values()):
        raise ValueError(
            f"{name}'s extras must be a dict of arrays of shape [{rows}, ...], one per row."
        )
    return jax.tree.map(lambda x: jnp.asarray(x)[:, None], Output(scores, extras))


def flatten_axes(cache_axes: Any) -> tuple[Any, Any]:
    """Returns `cache_axes` in the form of `Closure.axes`."""
    leaves, structure = jax.tree.flatten(cache_axes)
    return tuple(leaves), structure


def from_closure(
    tokens_to_scores: Callable[..., Any],
    cache: Any,
    cache_axes: Any = 0,
    *,
    eos_id: Any = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
) -> Model:
    """Makes a model from a function that reads one token at a time.

    Args:
        tokens_to_scores: Maps `(ids [rows, 1], cache)` to `(scores [rows, V], cache)`, where scores
            are logits or log-probabilities. A third value, a dict of [rows, ...] arrays, comes back
            in `Result.extras`. It is called with B rows for the prompt, then with B × K. Bind
            weights with `jax.tree_util.Partial`, and new ones will not compile again.
        cache: The state of B examples before any token.
        cache_axes: A prefix tree of the cache: each leaf's batch axis, None where it has none, or
            `SHARED` where an example's beams share it. Scalars need no entry.
        eos_id: The default for searches.
        pad_id: Likewise.
        vocab_size: The real size of a padded vocabulary.
        max_length: How many tokens the cache holds. A search that needs more is refused.
    """
    traits = Traits.of(eos_id=eos_id, pad_id=pad_id, vocab_size=vocab_size, max_length=max_length)
    return Closure(as_pytree(tokens_to_scores), cache, flatten_axes(cache_axes), traits)


def from_function(
    fn: Callable[[Array, Array], Array],
    *,
    eos_id: Any = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
) -> Model:
    """Makes a model without a cache, from `fn(tokens [rows, T], lengths [rows]) -> [rows, V]`.

    `tokens` is the prompt and the output so far, padded with zeros on the right, and the logits are
    those of the next token. The keywords are as in `from_closure`.
    """
    limits = {"vocab_size": vocab_size, "max_length": max_length}
    return _Function(
        as_pytree(fn), Traits.of(eos_id=eos_id, pad_id=pad_id, prefill=Prefill.PREDICTS, **limits)
    )
