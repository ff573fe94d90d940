import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxbeam.cache import pages
from jaxbeam.cache.paged_cache import PagedCache

BEAMS = 3


def empty(batch, window=None, tokens=1):
    sizes = {"heads": 1, "depth": 1, "layers": 1, "dtype": jnp.float32}
    cache = PagedCache.create(batch=batch, num_beams=BEAMS, window=window, **sizes)
    return cache.reserve(tokens).expand(BEAMS, 0)


def attend(cache, keys):
    """Each beam's output is the mean of its past keys, weighted by their softmax."""
    claim, cache = cache.claim(1)
    keys = keys.reshape(-1, 1, 1, 1)
    output, cache = cache.attend(claim, jnp.ones_like(keys), keys, keys)
    return output.reshape(-1, BEAMS), cache


@jax.jit
def step(cache, keys, parents):
    output, cache = attend(cache, keys)
    cache = cache.reorder(parents)
    return output, cache, cache.has_room()


@pytest.mark.parametrize("window", [None, pytest.param(70, marks=pytest.mark.slow)])
def test_examples_come_and_go_and_each_beam_sees_its_own_past(each_form, window):
    rng, cache, pasts = np.random.default_rng(0), empty(4, window), [np.zeros((BEAMS, 0))] * 4
    insert, take = (
        jax.jit(f, static_argnums=n) for f, n in [(PagedCache.insert, 3), (PagedCache.take, 2)]
    )
    grow, release = jax.jit(lambda cache: cache.grow(2)), jax.jit(PagedCache.release)
    for index in range(600):
        keys = rng.normal(size=(4, BEAMS)).astype(np.float32)
        keys[0, 0] = np.nan if index == 100 else keys[0, 0]
        # For a while no branch dies, and the pool must grow.
        parents = (
            rng.integers(BEAMS, size=(4, BEAMS)) if index < 350 else np.tile(range(BEAMS), (4, 1))
        )
        output, cache, has_room = step(cache, keys, parents.astype(np.int32))
        for place, past in enumerate(pasts):
            if past is not None:
                past = np.column_stack([past, keys[place]])[:, -(window or 600) :]
                expected = (past * np.exp(past)).sum(1) / np.exp(past).sum(1)
                np.testing.assert_allclose(np.asarray(output)[place], expected, atol=1e-5)
                pasts[place] = past[parents[place]]
        cache = cache if has_room else grow(cache)
        place = rng.integers(4)
        if index % 45 == 0 and index < 300:
            cache, pasts[place] = release(cache, np.arange(4) == place), None
        elif index % 45 == 15 and index < 350:
            keys = rng.normal(size=(2, BEAMS)).astype(np.float32)
            new = step(empty(2, window), keys, np.zeros((2, BEAMS), np.int32))[1]
            cache = insert(cache, np.int32([4, place]), new, 4)
            pasts[place] = np.full((BEAMS, 1), keys[1, 0])
        elif index % 45 == 30:
            order = rng.permutation(4).astype(np.int32)
            cache, pasts = take(cache, order, 4), [pasts[i] for i in order]
    assert (len(cache.owner) > len(empty(4).owner)) == (window is None)


@pytest.mark.cpu_program
def test_attention_reads_only_the_pages_in_use(monkeypatch):
    read, product = [], pages.product

    def counting(equation, x, stored):
        jax.debug.callback(lambda: read.append(len(stored)))
        return product(equation, x, stored)

    monkeypatch.setattr(pages, "product", counting)
    monkeypatch.setattr(pages, "_attend", pages._attend.__wrapped__)
    cache = empty(1, tokens=800)
    jax.jit(attend)(cache, jnp.ones(BEAMS))
    jax.effects_barrier()
    assert (len(cache.owner), read) == (16, [1, 1]), "one page of keys, and one of values"


def test_an_overflow_gives_nan_and_not_a_wrong_result():
    output, *_ = step(
        empty(2)._resized(1), np.ones((2, BEAMS), np.float32), np.zeros((2, BEAMS), np.int32)
    )
    np.testing.assert_array_equal(output, [[1] * BEAMS, [np.nan] * BEAMS])
