"""Finds where a model's cached steps part from its full forward pass."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxbeam.api.options import checked_model
from jaxbeam.api.prompts import as_request
from jaxbeam.core import cache as caches
from jaxbeam.core import topk
from jaxbeam.core.model import Model, as_arrays, checked_step, real_logits
from jaxbeam.search.teacher_forcing import ready_cache

_BEAMS = 3
_STEPS_BEFORE_REORDERING = 2


class CacheMismatch(AssertionError):
    """A model's cached steps give other log-probabilities than its full forward pass."""


def check_model(
    model: Model, prompt: Any, forward: Callable[..., Array], *, steps: int = 6, atol: float = 1e-3
) -> float:
    """Compares cached steps with a full forward pass, also after beams have changed places.

    Args:
        model: The model as a search would get it.
        prompt: Prompts of one length. Use at least two different ones, to test the batch axes.
        forward: Maps `tokens` [rows, T] to causal logits [rows, T, V], without a cache. For an
            encoder-decoder model it maps `(source, tokens)`.
        steps: How many random tokens to add.
        atol: The largest difference in log-probability that passes. bfloat16 needs about 0.1.

    Returns:
        The largest difference found.

    Raises:
        CacheMismatch: Says where they first part, and what usually causes that.
    """
    request = as_arrays(as_request(checked_model(model).traits, prompt, None, steps))
    own, source = request.prompt, request.source
    lengths = np.asarray(request.given.lengths)
    if lengths.min() != lengths.max():
        raise ValueError("check_model needs prompts of one length.")
    batch, size = len(lengths), int(own.lengths[0])
    sources = () if source is None else (np.repeat(source.tokens[:, : lengths[0]], _BEAMS, axis=0),)

    _, cache = model.prefill(
        own.replace(lengths=own.lengths - 1), source, own.tokens.shape[1] + steps
    )
    cache, axes = ready_cache(model, cache, batch, _BEAMS, steps + 1)
    step = jax.jit(checked_step)
    tokens = np.repeat(np.asarray(own.tokens[:, :size]), _BEAMS, axis=0)
    random, worst = np.random.default_rng(0), 0.0
    for index in range(steps + 1):
        output, cache = step(model, tokens[:, -1:], cache)
        cached = np.asarray(topk.log_softmax(real_logits(model, output)[:, -1]))
        full = np.asarray(forward(*sources, tokens), np.float32)[:, -1, : cached.shape[1]]
        full = np.asarray(topk.log_softmax(jax.numpy.asarray(full)))
        with np.errstate(invalid="ignore"):
            gaps = np.where(cached == full, 0, np.abs(cached - full)).max(1)
        if not (gaps <= atol).all():
            raise CacheMismatch(_explain(gaps, atol, tokens.shape[1] - 1, index))
        worst = max(worst, float(gaps.max()))
        if index >= _STEPS_BEFORE_REORDERING:
            parents = np.tile(np.array([2, 0, 0] if index % 2 else [1, 2, 0], np.int32), (batch, 1))
            cache = caches.reorder(cache, axes, parents)  # type: ignore[arg-type]
            tokens = tokens[(parents + _BEAMS * np.arange(batch)[:, None]).ravel()]
        tokens = np.append(
            tokens, random.integers(cached.shape[1], size=(len(tokens), 1), dtype=np.int32), 1
        )
    return worst


def _explain(gaps: np.ndarray, atol: float, position: int, step: int) -> str:
    row = int(np.argmin(gaps <= atol))
    if step > _STEPS_BEFORE_REORDERING:
        when = "after beams were reordered"
        cause = (
            "a cache leaf has the wrong batch axis in cache_axes, or state lives outside the cache"
        )
    else:
        when = "before any reordering"
        cause = (
            "positions do not advance with the cache, a mask is wrong when decoding (in NNX, "
            "is_causal=True with decode=True), or a cache leaf has the wrong batch axis"
        )
    return (
        f"Cached and full log-probabilities differ by {gaps[row]:.3g} at position {position} of "
        f"example {row // _BEAMS}, beam {row % _BEAMS}, {when}. Usually {cause}."
    )
