import jax
import jax.numpy as jnp
import numpy as np

import jaxbeam as jb
from tests.tables import assert_same

VOCAB, WIDTH, HEADS = 11, 8, 2
# As many examples as layers and beams, so that no axis can be told by its size.
PROMPTS = [[3, 4, 5, 6, 7], [8, 2]]
SETTINGS = {"num_beams": 2, "max_new_tokens": 6, "eos_id": 1, "min_new_tokens": 4}


def without_cache(forward):
    def last_logits(tokens, lengths):
        return forward(tokens)[jnp.arange(len(tokens)), lengths - 1]

    return jb.from_function(last_logits)


def assert_decodes_like(model, forward, atol=1e-4):
    expected = jb.beam_search(without_cache(forward), PROMPTS, **SETTINGS)
    assert_same(jb.beam_search(model, PROMPTS, **SETTINGS), expected, atol)


def assert_samples_like(model, forward):
    settings = {"prng_key": jax.random.key(0), "num_decodes": 16, "max_new_tokens": 10}
    expected = jb.sample(without_cache(forward), PROMPTS, **settings)
    assert_same(jb.sample(model, PROMPTS, **settings), expected, 1e-4)


def assert_translates_like(model, forward):
    result = jb.beam_search(model, PROMPTS, **SETTINGS)
    for index, source in enumerate(PROMPTS):

        def alone(tokens, source=source):
            return forward(jnp.tile(jnp.array([source]), (len(tokens), 1)), tokens)

        expected = jb.beam_search(without_cache(alone), [[0]], **SETTINGS)
        assert result.to_lists()[index] == expected.to_lists()[0]
        np.testing.assert_allclose(result.scores[index], expected.scores[0], atol=1e-4)
