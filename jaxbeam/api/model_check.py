"""Finds where a model's cached steps part from its full forward pass."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxbeam.api.inputs import read_inputs
from jaxbeam.cache.tree import Cache
from jaxbeam.core import topk
from jaxbeam.core.arrays import as_arrays, repeat
from jaxbeam.core.model import Model, Tokens, checked_model, real_logits
from jaxbeam.engine.call import exact_sizes
from jaxbeam.engine.compilation import Compiled
from jaxbeam.engine.tracing import Traces
from jaxbeam.search import reading
from jaxbeam.search.state import Sizes

_BEAMS = 3
_STEPS_BEFORE_REORDERING = 2


class CacheMismatch(AssertionError):
    """A model's cached steps give other log-probabilities than its full forward pass."""


def check_model(
    model: Model,
    prompt: Any,
    forward: Callable[..., Array],
    *,
    source: Any = None,
    steps: int = 6,
    atol: float = 1e-3,
) -> float:
    """Compares cached steps with a full forward pass, also after beams have changed places.

    Args:
        model: The model as a search would get it.
        prompt: Prompts of one length. Use at least two different ones, to test the batch axes.
        forward: Maps `tokens` [rows, T] to the logits [rows, T, V] that follow each, without a
            cache. For a model with a source it maps `(source, tokens)`.
        source: As in the searches.
        steps: How many random tokens to add. None is the model's `pad_id`.
        atol: The largest difference in log-probability that passes. bfloat16 needs about 0.1.

    Returns:
        The largest difference found.

    Raises:
        CacheMismatch: Says where they first part, and what usually causes that.
    """
    own, source = as_arrays(
        read_inputs(checked_model(model).traits, prompt, None, source, None, steps)
    )
    sequences = [x for x in (own, source) if isinstance(x, Tokens)]
    if any(np.ptp(np.asarray(x.lengths)) for x in sequences):
        raise ValueError("check_model needs prompts of one length, and sources too.")
    by_beam = jax.tree.map(lambda x: repeat(x, _BEAMS), source)
    sources = () if source is None else (by_beam.ids if isinstance(source, Tokens) else by_beam,)

    batch, traces, sizes = len(own.ids), Traces(), exact_sizes(own, source, steps)
    cache = _read(model, own, source, sizes, traces=traces)
    tokens = np.repeat(np.asarray(own.ids), _BEAMS, axis=0)
    parents = np.tile(np.arange(_BEAMS, dtype=np.int32), (batch, 1))
    random, worst = np.random.default_rng(0), 0.0
    for index in range(steps + 1):
        log_probs, cache = _step(model, tokens[:, -1:], cache, parents, traces=traces)
        cached = np.asarray(log_probs)
        # At one length throughout, so that `forward` compiles once. Real tokens follow even the
        # last one, because a model that shifts its input masks each position by the next token.
        width = min(sizes.length + 1, model.traits.max_length or 2**31)
        later = _draw(random, cached.shape[1], model, (len(tokens), width - tokens.shape[1]))
        full = np.asarray(forward(*sources, np.append(tokens, later, 1)), np.float32)
        full = full[:, tokens.shape[1] - 1, : cached.shape[1]]
        with np.errstate(invalid="ignore"):
            full = full - np.logaddexp.reduce(np.float64(full), axis=1, keepdims=True)
            gaps = np.where(cached == full, 0, np.abs(cached - full)).max(1)
        if not (gaps <= atol).all():
            raise CacheMismatch(_explain(gaps, atol, tokens.shape[1] - 1, index))
        worst = max(worst, float(gaps.max()))
        if index >= _STEPS_BEFORE_REORDERING:
            parents = np.tile(np.array([2, 0, 0] if index % 2 else [1, 2, 0], np.int32), (batch, 1))
            tokens = tokens[(parents + _BEAMS * np.arange(batch)[:, None]).ravel()]
        tokens = np.append(tokens, _draw(random, cached.shape[1], model, (len(tokens), 1)), 1)
    return worst


def _draw(random: Any, vocab_size: int, model: Model, shape: tuple[int, int]) -> np.ndarray:
    """Returns random tokens other than `pad_id`, which a full forward pass may mask."""
    tokens = np.arange(vocab_size, dtype=np.int32)
    return random.choice(tokens[tokens != model.traits.pad_id], shape)


@Compiled
def _read(model: Model, prompt: Tokens, source: Any, sizes: Sizes) -> Cache:
    cache = reading.read_prompts(model, prompt, source, sizes).cache
    return cache.expand(_BEAMS, sizes.output + 1).grow_fully()


@Compiled
def _step(model: Model, tokens: Array, cache: Cache, parents: Array) -> tuple[Array, Cache]:
    output, cache = reading.extend(model, tokens, cache.reorder(parents))
    return topk.log_softmax(real_logits(model, output)[:, -1]), cache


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
            "is_causal=True with decode=True), a cache leaf has the wrong batch axis, or forward "
            "shifts its input or is not causal"
        )
    return (
        f"Cached and full log-probabilities differ by {gaps[row]:.3g} at position {position} of "
        f"example {row // _BEAMS}, beam {row % _BEAMS}, {when}. Usually {cause}."
    )
