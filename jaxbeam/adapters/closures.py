"""Models made from plain functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache.node import PerRow
from jaxbeam.cache.tree import Cache
from jaxbeam.core.arrays import arange, resize
from jaxbeam.core.functions import as_pytree
from jaxbeam.core.model import Model, Output, Tokens, Traits
from jaxbeam.core.pytree import PyTree, static


class Closure(Model):
    """A `tokens_to_scores` function, and its cache before any token."""

    tokens_to_scores: Callable[..., Any]
    cache: Any
    axes: tuple[Any, Any] = static()  # `cache_axes`, flattened so that it can be hashed
    traits: Traits = static()

    def init_cache(self, batch: int, length: int, source: Any) -> Any:
        if not self.traits.regroupable:
            return self.cache
        one = Cache.of(self.cache, self.cache_axes(self.cache), 1)
        return one.take(jnp.zeros(batch, jnp.int32), 1).value

    def extend(self, tokens: Array, cache: Any) -> tuple[Output, Any]:
        returned = self.tokens_to_scores(tokens, cache)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise TypeError(
                "tokens_to_scores must return (scores, cache) or (scores, cache, extras), got "
                f"{type(returned).__name__}."
            )
        scores, cache, *extras = returned
        return _as_output("tokens_to_scores", len(tokens), scores, *extras), cache

    def cache_axes(self, cache: Any) -> Any:
        return jax.tree.unflatten(self.axes[1], self.axes[0])


def for_example(model: Model, example: Array, batch: int) -> Model:
    """Returns `model`, in which each closure has only one `example`'s part of its cache."""

    def narrow(node: Any) -> Any:
        if not isinstance(node, Closure) or node.traits.regroupable:
            return node
        whole = Cache.of(node.cache, node.cache_axes(node.cache), batch)
        return node if batch == 1 else node.replace(cache=whole.take(example[None], batch).value)

    return jax.tree.map(narrow, model, is_leaf=lambda node: isinstance(node, Closure))


class Sequences(PyTree):
    """The cache of a model that keeps none: the tokens so far, and the source."""

    tokens: Tokens
    source: PerRow


class Uncached(Model):
    """A function that reads the whole sequence at every step."""

    fn: Callable[..., Array]
    traits: Traits = static()

    def init_cache(self, batch: int, length: int, source: Any) -> Sequences:
        empty = Tokens(jnp.zeros((batch, length), jnp.int32), jnp.zeros(batch, jnp.int32))
        return Sequences(empty, PerRow(source))

    def prefill(self, prompt: Tokens, cache: Sequences) -> tuple[None, Sequences]:
        ids = resize(jnp.where(prompt.mask, prompt.ids, 0), cache.tokens.ids.shape[1])
        return None, cache.replace(tokens=prompt.replace(ids=ids))

    def extend(self, tokens: Array, cache: Sequences) -> tuple[Output, Sequences]:
        source = () if cache.source.value is None else (cache.source.value,)

        def read(seen: Tokens, token: Array) -> tuple[Tokens, Output]:
            size = seen.ids.shape[1]
            ids = jnp.where(arange(size, 2) == seen.lengths[:, None], token[:, None], seen.ids)
            seen = Tokens(ids, jnp.minimum(seen.lengths + 1, size))
            return seen, _as_output("fn", len(ids), self.fn(seen.ids, seen.lengths, *source))

        if tokens.shape[1] == 1:
            seen, output = read(cache.tokens, tokens[:, 0])
        else:
            seen, by_step = lax.scan(read, cache.tokens, tokens.T)
            output = Output(by_step.logits[:, :, 0].swapaxes(0, 1))
        return output, cache.replace(tokens=seen)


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


def from_closure(
    tokens_to_scores: Callable[..., Any],
    cache: Any,
    cache_axes: Any = 0,
    *,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
    regroupable: bool = False,
) -> Model:
    """Makes a model from a function that reads one token at a time.

    Args:
        tokens_to_scores: Maps `(ids [rows, 1], cache)` to `(scores [rows, V], cache)`, where scores
            are logits or log-probabilities. A third value, a dict of [rows, ...] arrays, comes back
            in `Result.extras`. It is called with B rows for the prompt, then with B × K. In an
            `Engine`, or with `batch_size`, it is called under `vmap` for one example at a time.
        cache: The state of B examples before any token. For an `Engine`, B is 1.
        cache_axes: A prefix tree of the cache: each leaf's batch axis, None where it has none, or
            `SHARED` where an example's beams share it. Scalars need no entry.
        eos_id: The id, or ids, that end an output unless the search says otherwise.
        pad_id: What fills results past their end, unless the search says otherwise.
        vocab_size: The real size of a padded vocabulary. Prompts with larger ids are refused.
        max_length: How many tokens the cache holds. A search that needs more is refused.
        regroupable: The function takes any number of rows in any order, and `cache` is that of one
            example, from which all start. Nearby batch sizes then share a program, and finished
            examples give up their rows.

    Returns:
        The model. Each search traces the function again, and so sees what it captures now. A
        `jax.tree_util.Partial` is traced only for new shapes, as by `jax.jit`.

    Example:
        >>> def count(ids, total):
        ...     total += ids[:, 0]
        ...     return jax.nn.one_hot(total, 9), total
        >>> jb.greedy(jb.from_closure(count, jnp.zeros(1, int)), [[1]], max_new_tokens=4).to_lists()
        [[[1, 2, 4, 8]]]
    """
    traits = Traits(
        eos_id=eos_id,
        pad_id=pad_id,
        vocab_size=vocab_size,
        max_length=max_length,
        regroupable=regroupable,
    )
    leaves, structure = jax.tree.flatten(cache_axes)
    return Closure(as_pytree(tokens_to_scores), cache, (tuple(leaves), structure), traits)


def from_function(
    fn: Callable[..., Array],
    *,
    eos_id: int | Sequence[int] | None = None,
    pad_id: int = 0,
    vocab_size: int | None = None,
    max_length: int | None = None,
    regroupable: bool = False,
    takes_source: bool = False,
) -> Model:
    """Makes a model without a cache, from `fn(tokens [rows, T], lengths [rows]) -> [rows, V]`.

    `tokens` is the prompt and the output so far, padded with zeros on the right, and the logits are
    those of the next token. With `takes_source`, the search's `source` is a third argument, with a
    row for each row. The other keywords are as in `from_closure`.

    Returns:
        The model.

    Example:
        >>> model = jb.from_function(lambda tokens, lengths: jax.nn.one_hot(lengths, 9))
        >>> jb.greedy(model, [[7, 7]], max_new_tokens=3).to_lists()
        [[[2, 3, 4]]]
    """
    traits = Traits(
        eos_id=eos_id,
        pad_id=pad_id,
        vocab_size=vocab_size,
        max_length=max_length,
        regroupable=regroupable,
        takes_source=takes_source,
    )
    return Uncached(as_pytree(fn), traits)
