"""Samples against exact probabilities."""

import itertools

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors
from tests.tables import Table, assert_frequencies, by_step

KEY, DRAWS = jax.random.key(0), 3000
CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


def test_sequences_come_with_their_probabilities_and_equal_prompts_differ():
    table = Table.random(vocab=3)
    result = jb.sample(
        table.model(DRAWS // 3),
        [[2]] * (DRAWS // 3),
        prng_key=KEY,
        num_decodes=3,
        max_new_tokens=3,
        eos_id=0,
    )
    draws = [tuple(tokens) for outputs in result.to_lists() for tokens in outputs]
    assert_frequencies(
        draws, {x: np.exp(total) for x, total in table.everything([2], 3, eos=0).items()}
    )
    assert (np.diff(result.scores) <= 0).all()


@pytest.mark.parametrize(
    ("chain", "weights"),
    [
        ([processors.temperature(0.5)], CHANCES**2),
        ([processors.top_k(2)], CHANCES * (CHANCES >= 0.3)),
        ([processors.top_p(0.8)], CHANCES * (CHANCES >= 0.15)),
        ([processors.min_p(0.2)], CHANCES * (CHANCES >= 0.1)),
        ([processors.temperature(0.5), processors.top_p(0.8)], CHANCES**2 * (CHANCES >= 0.3)),
    ],
)
def test_filters(chain, weights):
    result = jb.sample(
        by_step([CHANCES]),
        [[0]],
        prng_key=KEY,
        num_decodes=DRAWS,
        max_new_tokens=1,
        processors=chain,
    )
    tokens, expected = np.ravel(result.tokens), weights / weights.sum()
    assert_frequencies(tokens.tolist(), dict(enumerate(expected)))
    np.testing.assert_allclose(np.exp(np.ravel(result.scores)), expected[tokens], atol=1e-5)


def test_stochastic_beam_search_samples_without_replacement():
    table = Table.random(vocab=3)
    chances = {x: np.exp(total) for x, total in table.everything([2], 3, eos=0).items()}
    result = jb.sample(
        table.model(DRAWS),
        [[2]] * DRAWS,
        prng_key=KEY,
        num_decodes=2,
        replace=False,
        max_new_tokens=3,
        eos_id=0,
    )
    pairs = {
        (a, b): chances[a] * chances[b] / (1 - chances[a])
        for a, b in itertools.permutations(chances, 2)
    }
    draws = [tuple(map(tuple, outputs)) for outputs in result.to_lists()]
    assert_frequencies(draws, pairs)
    assert_frequencies(
        [second for _, second in draws],
        {x: sum(p for (_, b), p in pairs.items() if b == x) for x in chances},
    )


def test_beam_sampling_draws_two_candidates_per_beam_and_ranks_them():
    result = jb.beam_search(
        by_step([CHANCES]), [[0]] * DRAWS, prng_key=KEY, num_beams=1, max_new_tokens=1
    )
    winners = dict.fromkeys(range(5), 0.0)
    for a, b in itertools.permutations(range(5), 2):
        winners[max(a, b, key=CHANCES.__getitem__)] += CHANCES[a] * CHANCES[b] / (1 - CHANCES[a])
    assert_frequencies(np.ravel(result.tokens).tolist(), winners)


def test_old_style_keys_and_keys_per_example():
    def draw(key):
        return jb.sample(by_step([CHANCES]), [[0], [0]], prng_key=key, max_new_tokens=12).to_lists()

    assert draw(jax.random.PRNGKey(0)) == draw(KEY) != draw(jax.random.key(1))
    first, second = draw(jax.numpy.stack([KEY, KEY]))
    assert first == second
