"""Scores given continuations instead of searching for them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbeam.core import cache as caches
from jaxbeam.core import topk
from jaxbeam.core.arrays import arange, gather, take, where
from jaxbeam.core.model import Model, Output, Prefill, Prompt, as_arrays, checked_step, real_logits
from jaxbeam.core.result import Result, Status
from jaxbeam.search.state import Request


def join(prompt: Prompt, continuation: Prompt) -> Array:
    """Returns [B, P + T]: each prompt followed at once by its continuation."""
    size = prompt.tokens.shape[1]
    index = arange(size + continuation.tokens.shape[1], 2)
    lengths = prompt.lengths[:, None]
    both = jnp.concatenate([prompt.tokens, continuation.tokens], axis=1)
    return take(both, jnp.where(index < lengths, index, index - lengths + size))


def force(
    model: Model, request: Request, continuation: Prompt, eos_ids: Array, pad_id: Array
) -> tuple[Result, Array]:
    """Returns the result for `continuation`, and an empty array [0, V] that tells V."""
    traits = model.traits
    in_one_pass = traits.parallel_steps and (
        traits.prefill >= Prefill.RAGGED or request.source is not None
    )
    read = _read_at_once if in_one_pass else _read_in_lockstep
    (log_probs, extras), vocabulary = read(model, request, continuation)

    within = continuation.mask
    log_probs, extras = where(
        within, (log_probs, extras), jax.tree.map(jnp.zeros_like, (log_probs, extras))
    )
    total = log_probs.sum(1)
    last = take(continuation.tokens, continuation.lengths[:, None] - 1)
    is_eos = (last == jnp.atleast_2d(eos_ids)).any(1) & (continuation.lengths > 0)
    status = jnp.where(is_eos, int(Status.EOS), int(Status.LENGTH))
    status = jnp.where(jnp.isnan(total), int(Status.NAN), status).astype(jnp.int32)
    total, log_probs = (jnp.where(jnp.isnan(x), -jnp.inf, x) for x in (total, log_probs))
    tokens = jnp.where(within, continuation.tokens, pad_id)
    result = Result(tokens, continuation.lengths, total, log_probs, status, extras)
    return jax.tree.map(lambda x: x[:, None], result), vocabulary


def ready_cache(
    model: Model, cache: Any, batch: int, num_beams: int, steps: int
) -> tuple[Any, Any]:
    """Returns a prefilled cache with room for `steps` steps of `num_beams`, and its axes."""
    cache = as_arrays(cache)
    axes = caches.leaf_axes(cache, model.cache_axes(cache, batch), batch)
    return caches.grow_fully(caches.expand(cache, axes, num_beams, steps)), axes


def _pick(model: Model, output: Output, tokens: Array) -> tuple[Any, Array]:
    logits = real_logits(model, output)
    log_probs = gather(topk.log_softmax(logits), tokens[..., None])[..., 0]
    return (log_probs, output.extras), jnp.zeros((0, logits.shape[-1]), jnp.float32)


def _read_at_once(model: Model, request: Request, continuation: Prompt) -> tuple[Any, Array]:
    prompt, (batch, steps) = request.prompt, continuation.tokens.shape
    before_last = prompt.replace(lengths=prompt.lengths - 1)
    _, cache = model.prefill(before_last, request.source, prompt.tokens.shape[1] + steps)
    inputs = take(join(prompt, continuation), before_last.lengths[:, None] + arange(steps, 2))
    output, _ = model.step(inputs, ready_cache(model, cache, batch, 1, steps)[0])
    return _pick(model, output, continuation.tokens)


def _read_in_lockstep(model: Model, request: Request, continuation: Prompt) -> tuple[Any, Array]:
    prompt, tokens = request.prompt, join(request.prompt, continuation)
    batch, size = tokens.shape
    _, cache = model.prefill(
        prompt.replace(lengths=jnp.zeros_like(prompt.lengths)), request.source, size
    )

    def read(cache: Any, pair: tuple[Array, Array]) -> tuple[Any, Any]:
        output, cache = checked_step(model, pair[0], cache)
        return cache, _pick(model, output, pair[1])

    by_step = tokens.T[..., None]
    cache = ready_cache(model, cache, batch, 1, size)[0]
    _, (picked, vocabulary) = lax.scan(read, cache, (by_step[:-1], by_step[1:]))
    wanted = prompt.lengths[:, None] - 1 + arange(continuation.tokens.shape[1], 2)
    return jax.tree.map(lambda x: take(x[:, :, 0].swapaxes(0, 1), wanted), picked), vocabulary[0]
