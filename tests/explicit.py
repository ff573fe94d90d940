"""A small transformer that takes its cache as an argument, in the forms that real ones have."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

VOCAB, WIDTH, LAYERS, CONTEXT = 7, 4, 2, 40


def parameters(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"tokens": (VOCAB, WIDTH), "positions": (CONTEXT, WIDTH), "head": (WIDTH, VOCAB)}
    shapes |= {"layers": (LAYERS, 3, WIDTH, WIDTH), "cross": (3, WIDTH)}
    return {name: jnp.float32(rng.normal(0, 0.7, shape)) for name, shape in shapes.items()}


def _attend(queries, keys, values, mask):
    return jax.nn.softmax(jnp.where(mask, queries @ keys.mT, -jnp.inf)) @ values


def _run(params, tokens, positions, mask, remember, source, source_mask):
    x = params["tokens"][tokens] + params["positions"].at[positions].get(mode="fill")
    for layer, weights in enumerate(params["layers"]):
        queries, keys, values = (x @ w for w in weights)
        x += jnp.tanh(_attend(queries, *remember(layer, keys, values), mask))
    if source is not None:
        projected = source @ params["cross"]
        x += _attend(x, projected, projected, True if source_mask is None else source_mask[:, None])
    return x @ params["head"]


def forward(params, tokens, source=None):
    """The logits [rows, T, V], without a cache."""
    steps = tokens.shape[1]
    causal = np.tri(steps, dtype=bool)
    return _run(params, tokens, np.arange(steps), causal, lambda _, *new: new, source, None)


def stacked_cache(params, batch, length, source):
    """One array, whose batch axis is its third."""
    return jnp.zeros((LAYERS, 2, batch, length, WIDTH))


def stacked_apply(params, cache, step):
    def remember(layer, *new):
        nonlocal cache
        cache = lax.dynamic_update_slice(cache, jnp.stack(new)[None], (layer, 0, 0, step.index, 0))
        return cache[layer]

    inputs = (step.tokens, step.positions, step.mask, remember, step.source, step.source_mask)
    return _run(params, *inputs), cache


def counting_cache(params, batch, length, source):
    """Each layer counts for every row, but writes all rows at the first one's count."""
    empty = jnp.zeros((batch, length, WIDTH))
    return [{"k": empty, "v": empty, "end": jnp.zeros(batch, jnp.int32)} for _ in range(LAYERS)]


def counting_apply(params, cache, step, mask=None):
    def remember(layer, keys, values):
        own = cache[layer]  # It is changed in place.
        for name, new in (("k", keys), ("v", values)):
            own[name] = lax.dynamic_update_slice_in_dim(own[name], new, own["end"][0], 1)
        own["end"] += keys.shape[1]
        return own["k"], own["v"]

    mask = step.mask if mask is None else mask
    return _run(params, step.tokens, step.positions, mask, remember, None, None), cache


def maskless_apply(params, cache, step):
    """It makes its own causal mask, and so would attend to padding."""
    slots = step.index + jnp.arange(step.tokens.shape[1])
    return counting_apply(params, cache, step, jnp.arange(step.mask.shape[2]) <= slots[:, None])


def encode(params, ids, source_mask):
    embedded = params["tokens"][ids][..., :3]
    return embedded + embedded.mean(1, where=source_mask[..., None], keepdims=True)
