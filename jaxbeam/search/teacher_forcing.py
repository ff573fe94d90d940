"""Scores given continuations instead of searching for them."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.cache.tree import Cache
from jaxbeam.core.arrays import (
    Function,
    arange,
    concatenate,
    gather,
    repeat,
    take,
    varying_like,
    where,
)
from jaxbeam.core.model import Model, Output, Tokens, real_logits
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.reductions import log_sum_exp
from jaxbeam.core.result import Result, Status
from jaxbeam.search import reading
from jaxbeam.search.state import Sizes

# On each device: how many tokens have their keys in the cache, and how many their logits, at once.
_TOKENS_KEPT, _TOKENS_PER_CALL = 8192, 1024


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
    """Scores the continuations a group of examples at a time, if the model may be given groups."""
    (batch, count, _), examples = given.ids.shape, (prompt, source, given)
    mesh = max((jax.typeof(x).sharding.mesh for x in (prompt.ids, given.ids)), key=lambda x: x.size)
    devices = 1 if mesh.manual_axes else max(1, mesh.size)
    longest_source = max((n for x in jax.tree.leaves(source) for n in x.shape[1:]), default=0)
    most = devices * max(1, _TOKENS_KEPT // (longest_source + sizes.prompt + count * sizes.output))
    read = functools.partial(_read, model, sizes, devices * _TOKENS_PER_CALL)
    if batch <= most or not model.traits.regroupable:
        return read(*examples)
    groups = -(-batch // most)
    size = -(-batch // (groups * devices)) * devices

    # A group has examples from all over the batch, and so from every device that shares it.
    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, size * groups - batch)] + [(0, 0)] * (x.ndim - 1), mode="edge")
        return x.reshape(size, groups, *x.shape[1:]).swapaxes(0, 1)

    def join(x: Array) -> Array:
        by_example = x.reshape(groups, size, count, *x.shape[2:]).swapaxes(0, 1)
        return by_example.reshape(size * groups * count, *x.shape[2:])[: batch * count]

    # A loop's slices forget their mesh, and then ranking would gather all devices' rows.
    with jax.sharding.use_abstract_mesh(mesh) if devices > 1 else contextlib.nullcontext():
        scored = lax.map(_forgetful(lambda group: read(*group)), jax.tree.map(split, examples))
    return jax.tree.map(join, scored)


def _read(
    model: Model, sizes: Sizes, most: int, prompt: Tokens, source: Any, given: Continuations
) -> Scored:
    """Reads each prompt once, and then its continuations, with at `most` so many tokens a call."""
    filled = reading.read_prompts(model, prompt, source, sizes, may_loop=False)
    steps = sizes.output + (prompt.ids.shape[1] - 1 if filled.in_lockstep else 0)
    count = given.ids.shape[1]
    cache = filled.cache.expand_apart(count, steps).grow_fully()
    prompt, start = jax.tree.map(lambda x: repeat(x, count), (prompt, filled.read))
    tokens = _joined(prompt, given.rows(), start[:, None] + arange(steps + 1, 2))
    pairs = jnp.stack([tokens[:, :-1], tokens[:, 1:]], axis=-1)
    if not filled.in_lockstep:
        return _in_pieces(model, cache, pairs, max(1, most // max(1, len(pairs))))
    wanted = (prompt.lengths - 1 - start)[:, None] + arange(sizes.output, 2)
    return take(_in_pieces(model, cache, pairs, 1), wanted)


def _in_pieces(model: Model, cache: Cache, pairs: Array, most: int) -> Scored:
    """Scores `pairs` [rows, T, 2] of a token and the next, at `most` so many positions a call."""

    def read(cache: Cache, pairs: Array) -> tuple[Cache, Scored]:
        output, cache = reading.extend(model, pairs[..., 0], cache)
        return cache, _pick(model, output, pairs[..., 1])

    rows, steps, _ = pairs.shape
    if steps <= most:
        return read(cache, pairs)[1]
    # Each size is compiled, so one that leaves nothing over is worth being somewhat smaller.
    size = next((n for n in range(most, most // 2, -1) if steps % n == 0), most)
    whole = steps // size * size
    pieces = pairs[:, :whole].reshape(rows, whole // size, size, 2).swapaxes(0, 1)
    cache, scored = lax.scan(_forgetful(read), varying_like(cache, (cache, pairs)), pieces)
    scored = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows, whole, *x.shape[3:]), scored)
    return scored if whole == steps else concatenate(scored, read(cache, pairs[:, whole:])[1])


def _forgetful(body: Function) -> Function:
    """Has a gradient compute a loop's `body` again, where it would keep every piece's logits."""
    return jax.checkpoint(body, prevent_cse=False)  # type: ignore[return-value]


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
    log_probs = gather(logits, tokens[..., None])[..., 0] - log_sum_exp(logits, empty=0.0)
    return Scored(log_probs, output.extras, logits.shape[-1])
