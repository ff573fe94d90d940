"""Scores given continuations instead of searching for them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache.tree import Cache
from jaxbeam.core import topk
from jaxbeam.core.arrays import arange, gather, repeat, take, where
from jaxbeam.core.model import Model, Output, Tokens, real_logits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.result import Result, Status
from jaxbeam.search import reading
from jaxbeam.search.state import Sizes


class Continuations(PyTree):
    """N token sequences for each example.

    Attributes:
        ids: [B, N, T], padded on the right.
        lengths: [B, N]; -1 where there is no sequence.
    """

    ids: Array
    lengths: Array

    def rows(self) -> Tokens:
        return Tokens(self.ids.reshape(self.lengths.size, -1), self.lengths.reshape(-1))


class Scored(PyTree):
    """The log-probabilities [rows, T] of given tokens, and the model's extras [rows, T, ...]."""

    log_probs: Array
    extras: dict[str, Array]
    vocab_size: int = static()


def force(model: Model, prompt: Tokens, source: Any, given: Continuations, sizes: Sizes) -> Scored:
    """Reads each prompt once, and feeds the model each of its continuations."""
    filled = reading.read_prompts(model, prompt, source, sizes, may_loop=False)
    steps = sizes.output + (prompt.ids.shape[1] - 1 if filled.in_lockstep else 0)
    count = given.ids.shape[1]
    cache = filled.cache.expand_apart(count, steps).grow_fully()
    prompt, start = jax.tree.map(lambda x: repeat(x, count), (prompt, filled.read))
    tokens = _joined(prompt, given.rows(), start[:, None] + arange(steps + 1, 2))
    if not filled.in_lockstep:
        return _pick(model, reading.extend(model, tokens[:, :-1], cache)[0], tokens[:, 1:])

    def read(cache: Cache, pair: tuple[Array, Array]) -> tuple[Cache, Scored]:
        output, cache = reading.extend(model, pair[0], cache)
        return cache, _pick(model, output, pair[1])

    by_step = tokens.T[..., None]
    _, scored = lax.scan(read, cache, (by_step[:-1], by_step[1:]))
    wanted = (prompt.lengths - 1 - start)[:, None] + arange(sizes.output, 2)
    return jax.tree.map(lambda x: take(x[:, :, 0].swapaxes(0, 1), wanted), scored)


def as_result(scored: Scored, given: Continuations, eos_ids: Array, pad_id: Array) -> Result:
    """Returns the continuations as a `Result`."""
    rows, steps = given.rows(), (scored.log_probs, scored.extras)
    log_probs, extras = where(rows.mask, steps, jax.tree.map(jnp.zeros_like, steps))
    total = jnp.where(rows.lengths < 0, -jnp.inf, log_probs.sum(1))
    last = take(rows.ids, rows.lengths[:, None] - 1)
    is_eos = (last == repeat(eos_ids, given.ids.shape[1])).any(1) & (rows.lengths > 0)
    status = jnp.where(is_eos, int(Status.EOS), int(Status.LENGTH))
    status = jnp.where(jnp.isnan(total), int(Status.NAN), status)
    status = jnp.where(rows.lengths < 0, int(Status.EMPTY), status).astype(jnp.int32)
    total, log_probs = (jnp.where(jnp.isnan(x), -jnp.inf, x) for x in (total, log_probs))
    tokens = jnp.where(rows.mask, rows.ids, pad_id)
    result = Result(tokens, rows.lengths.clip(min=0), total, log_probs, status, extras)
    return jax.tree.map(lambda x: x.reshape(given.lengths.shape + x.shape[1:]), result)


def _joined(prompt: Tokens, continuation: Tokens, index: Array) -> Array:
    """Reads each prompt, followed at once by its continuation, at `index` [B, M]."""
    size, lengths = prompt.ids.shape[1], prompt.lengths[:, None]
    both = jnp.concatenate([prompt.ids, continuation.ids], axis=1)
    return take(both, jnp.where(index < lengths, index, index - lengths + size))


def _pick(model: Model, output: Output, tokens: Array) -> Scored:
    logits = real_logits(model, output)
    log_probs = gather(topk.log_softmax(logits), tokens[..., None])[..., 0]
    return Scored(log_probs, output.extras, logits.shape[-1])
