"""The forms that a GPU is given, run on this machine beside the others."""

import jax
import numpy as np
import pytest

from jaxbeam.core import arrays, nucleus, reductions
from tests.tables import with_x64

NO = -np.inf


@pytest.mark.parametrize(("size", "k"), [(1, 1), (9, 1), (8, 8), (20, 5), (128, 64), (129, 3)])
def test_the_highest_are_those_of_a_stable_sort(each_form, size, k):
    x = np.random.default_rng(0).choice(np.float32([NO, -1, 0, 2, np.inf]), (50, size))
    values, index = arrays.highest(x, k)
    np.testing.assert_array_equal(index, np.argsort(-x, axis=1, kind="stable")[:, :k])
    np.testing.assert_array_equal(values, np.take_along_axis(x, np.asarray(index), 1))


def test_setting_skips_what_is_no_token(each_form):
    ids = np.int32([[[3, -1, 0, 4]], [[-1, -1, -1, 2]]])
    written = arrays.scatter(np.zeros((2, 1, 4), np.float32), ids, np.float32([[[5, 6, 7, 8]]]))
    assert written.tolist() == [[[7, 0, 0, 5]], [[0, 0, 8, 0]]]


@pytest.mark.parametrize("size", [3, 1000])
def test_the_normaliser_and_its_gradient(each_form, size):
    x = np.float32(np.random.default_rng(0).normal(size=(6, size)) * 30 + 500)
    x[1, 1:], x[2, :2], x[3], x[4, -1], x[5, 1] = NO, NO, NO, np.nan, np.inf
    expected = [*np.logaddexp.reduce(np.float64(x[:3]), 1), 7, np.nan, np.nan]
    np.testing.assert_allclose(reductions.log_sum_exp(x, empty=7.0), expected, rtol=2e-7)
    gradient = jax.grad(lambda x: reductions.log_sum_exp(x, empty=0.0).sum())(x[:3])
    np.testing.assert_allclose(gradient, jax.nn.softmax(x[:3]), atol=1e-6)


@pytest.mark.parametrize("vocab", [5, 3000])
def test_the_nucleus_is_that_of_a_stable_sort_however_many_tokens_tie(each_form, vocab):
    rng, rows = np.random.default_rng(0), 300
    scores = rng.normal(size=(rows, vocab)) * rng.choice([0, 1e-5, 0.01, 1, 5, 30], (rows, 1))
    scale = 10.0 ** rng.choice([0, 1, 2, 4, 8], (rows, 1))
    scores = np.float32(np.round(scores * scale) / scale)
    scores[:, 1:][rng.random((rows, vocab - 1)) < rng.choice([0, 0.5, 0.999], (rows, 1))] = NO
    shares = np.float32([0, 1e-9, 0.9999999, 0.5] * 10 + list(rng.uniform(0, 1, rows - 40)))
    kept = ~np.asarray(nucleus.outside_nucleus(scores[:, None], shares[:, None, None]))[:, 0]
    for row, is_kept, p in zip(scores, kept, shares, strict=True):
        weights = np.asarray(jax.numpy.exp(row - row.max()), np.float64)  # Rounding makes ties.
        order, size = np.argsort(-weights, kind="stable"), is_kept.sum()
        assert size
        assert is_kept[order[:size]].all()
        before, after = np.append(0, weights[order].cumsum() / weights.sum())[size - 1 :][:2]
        assert before - 2e-6 < p < after + 2e-6


def test_the_nucleus_keeps_a_nan_and_takes_exactly_its_share_of_equals(each_form):
    scores = np.float32([[[0, np.nan, 1, 2], [0, 0, 0, 0]]])
    with with_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        outside = np.asarray(nucleus.outside_nucleus(scores, np.float32([[[0.5]]])))
    assert not outside[0, 0, 1]
    assert outside[0, 1].tolist() == [False, False, True, True]
