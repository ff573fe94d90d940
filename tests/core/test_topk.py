import itertools

import jax
import numpy as np
import pytest

from jaxbeam.core import topk
from tests.tables import assert_frequencies


@pytest.mark.parametrize(("vocab", "k"), [(3, 12), (128, 5), (1000, 7), (257, 300), (3000, 4)])
def test_top_k_equals_a_stable_sort(vocab, k):
    select = jax.jit(topk.Scores.top_k, static_argnums=2)
    for seed in range(10):
        rng = np.random.default_rng(seed)
        # Few distinct values, so that ties abound, within blocks and between them.
        scores = rng.choice(
            np.float32([-np.inf, 1, 2, 3, 4]), (2, 3, vocab), p=[0.3, 0.4, 0.28, 0.015, 0.005]
        )
        offsets = rng.choice(np.float32([-np.inf, 1, 2]), (2, 3))
        shift = rng.choice(np.float32([0, 1, 2]), (2, 3))
        flat = np.pad(
            (scores + (offsets - shift)[..., None]).reshape(2, -1),
            [(0, 0), (0, k)],
            constant_values=-np.inf,
        )
        order = np.argsort(-flat, axis=1, kind="stable")[:, :k]
        values, beams, columns = map(np.asarray, select(topk.Scores(scores, shift), offsets, k))
        np.testing.assert_array_equal(values, np.take_along_axis(flat, order, 1))
        np.testing.assert_array_equal(
            (beams * vocab + columns)[values > -np.inf], order[values > -np.inf]
        )


def test_draws_are_exact_without_replacement_across_blocks_and_beams():
    chances = {(0, 3): 0.4, (0, 5): 0.1, (0, 290): 0.2, (1, 200): 0.25, (1, 255): 0.05}
    offsets, scores = np.float32([-1, -3]), np.full((2, 300), -np.inf, np.float32)
    shift = np.float32([5, -2])
    for (beam, token), p in chances.items():
        scores[beam, token] = np.log(p) - offsets[beam] + shift[beam]
    n = 4000
    keys = jax.random.split(jax.random.key(0), n)
    _, beams, tokens = jax.jit(topk.draw_k, static_argnums=3)(
        keys,
        topk.Scores(np.tile(scores, (n, 1, 1)), np.tile(shift, (n, 1))),
        np.tile(offsets, (n, 1)),
        2,
    )
    draws = [
        tuple(zip(*pair, strict=True)) for pair in zip(beams.tolist(), tokens.tolist(), strict=True)
    ]
    pairs = itertools.permutations(chances, 2)
    assert_frequencies(
        draws, {(a, b): chances[a] * chances[b] / (1 - chances[a]) for a, b in pairs}
    )
