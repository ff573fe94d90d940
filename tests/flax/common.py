import functools
import types

import jax
import numpy as np

import jaxbeam as jb
from tests.tables import assert_ranked, log_softmax, plain_beam_search

VOCAB, WIDTH, HEADS, LENGTH = 11, 8, 2, 16
# As many examples as layers and beams, so that no axis can be told by its size.
PROMPTS = [[3, 4, 5, 6, 7], [8, 2]]
SETTINGS = {"num_beams": 2, "max_new_tokens": 6, "eos_id": 1, "min_new_tokens": 4}


def uncached_logits(forward):
    """A model for `plain_beam_search`. Its calls have one shape, and so compile once."""

    def logits(history):
        tokens = np.int32([history + [0] * (16 - len(history))])
        return np.float64(forward(tokens))[0, len(history) - 1]

    return types.SimpleNamespace(logits=logits)


def assert_searches_like(result, example, forward, prompt):
    oracle = uncached_logits(forward)
    ranked = plain_beam_search(oracle, prompt, num_beams=2, limit=6, eos=[1], alpha=1, minimum=4)
    assert_ranked(result, ranked, example)


def assert_decodes_like(model, forward):
    result = jb.beam_search(model, PROMPTS, **SETTINGS)
    for index, prompt in enumerate(PROMPTS):
        assert_searches_like(result, index, forward, prompt)


def assert_scores_like(result, forward, prompts=PROMPTS):
    oracle, log_probs = uncached_logits(forward), np.asarray(result.token_log_probs)
    for b, outputs in enumerate(result.to_lists()):
        for n, output in enumerate(outputs):
            steps = enumerate(output)
            expected = [log_softmax(oracle.logits(prompts[b] + output[:i]))[x] for i, x in steps]
            np.testing.assert_allclose(log_probs[b, n, : len(output)], expected, atol=1e-4)


def assert_samples_like(model, forward):
    result = jb.sample(
        model, PROMPTS, prng_key=jax.random.key(0), num_decodes=17, max_new_tokens=10
    )
    assert_scores_like(result, forward)
    assert (np.asarray(result.lengths) == 10).all()
    assert len({tuple(tokens) for tokens in result.to_lists()[0]}) > 8


def assert_translates_like(model, forward):
    result = jb.beam_search(model, PROMPTS, **SETTINGS)
    for index, source in enumerate(PROMPTS):
        assert_searches_like(result, index, functools.partial(forward, np.int32([source])), [0])


FASTEST = ("side by side", "shared keys")


def way(model, source=None):
    """How the model reads a prompt, and whether its beams share any keys."""
    cache = jax.eval_shape(lambda model: model.init_cache(2, LENGTH, source), model)
    if not hasattr(cache, "parts"):
        return "no cache"
    shares = any(isinstance(part, jb.KVCache) for part in cache.parts)
    return "side by side" if cache.is_foreseeable else "in turn", ("own", "shared")[
        shares
    ] + " keys"
