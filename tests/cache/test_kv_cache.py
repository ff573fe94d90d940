import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.cache import attention

BEAMS, STEPS = 3, 40


@pytest.mark.parametrize("window", [None, 4])
def test_the_indirection_table_finds_each_beams_past_and_slots_are_used_again(window):
    @jax.jit
    def step(cache, keys, parents):
        claim, cache = cache.claim(1)
        keys = keys.reshape(BEAMS, 1, 1, 1)
        mean, cache = cache.attend(claim, jnp.zeros_like(keys), keys, keys)
        return mean.ravel(), cache.reorder(parents[None])

    cache = jb.KVCache.create(batch=1, length=1, heads=1, depth=1, window=window).expand(
        BEAMS, STEPS
    )
    assert cache.owned.shape[-1] == (65 if window is None else 1 + BEAMS * window)
    rng, pasts = np.random.default_rng(0), np.zeros((BEAMS, 0))
    for _ in range(STEPS):  # 120 keys in all, so they fit only if slots are reused.
        keys, parents = (
            rng.normal(size=BEAMS).astype(np.float32),
            rng.integers(BEAMS, size=BEAMS, dtype=np.int32),
        )
        mean, cache = step(cache, keys, parents)
        pasts = np.column_stack([pasts, keys])
        np.testing.assert_allclose(mean, pasts[:, -(window or STEPS) :].mean(1), atol=1e-6)
        pasts = pasts[parents]
    table, kept = np.asarray(cache.indirection(STEPS))[0], window or STEPS
    np.testing.assert_array_equal(np.ravel(cache.keys[0])[table[:, -kept:]], pasts[:, -kept:])
    assert (table[:, :-kept] == -1).all()


def test_an_overflow_gives_nan_and_not_a_wrong_result():
    cache, x = jb.KVCache.create(batch=1, length=1, heads=1, depth=1), jnp.ones((1, 1, 1, 1))
    outputs = []
    for _ in range(2):
        claim, cache = cache.claim(1)
        output, cache = cache.attend(claim, x, x, x)
        outputs.append(output.item())
    np.testing.assert_array_equal(outputs, [1, np.nan])


def test_a_long_prompt_attends_in_pieces_with_the_same_result():
    length = 601
    queries, keys, values = jax.random.normal(jax.random.key(0), (3, 2, length, 2, 4))
    visible = jnp.tri(length, dtype=bool)[None, None, None]
    output, _ = jax.jit(attention.attend)(
        queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), visible
    )
    expected = jax.nn.dot_product_attention(queries, keys, values, scale=1.0, is_causal=True)
    np.testing.assert_allclose(output, expected, atol=1e-5)
