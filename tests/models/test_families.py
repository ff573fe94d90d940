"""Every family against transformers' outputs, which tests/record.py records."""

import jax
import numpy as np
import pytest

import jaxbeam as jb
from tests import tiny
from tests.tables import recorded

_, RECORDED = recorded("checkpoints")
QUICK = ("gpt2", "t5", "llama3", "bart", "whisper", "gemma2")


def marked(name):
    if name in QUICK:
        return name
    return pytest.param(
        name, marks=pytest.mark.slow if name in tiny.CONFIGS else pytest.mark.download
    )


def source_of(name):
    if "whisper" not in name:
        return {}
    sizes = () if name in tiny.CONFIGS else (80, 3000)
    return {"source": tiny.features(len(RECORDED[name]["prompts"]), *sizes)}


def assert_as_recorded(result, case):
    assert result.to_lists() == case["beams"]
    np.testing.assert_allclose(result.scores, case["scores"], atol=1e-3)


@pytest.mark.parametrize("name", [marked(name) for name in RECORDED])
def test_ragged_batches_equal_transformers(tiny_model, name):
    """The search runs the paged form of a model, and `score` the flat one."""
    case, source = RECORDED[name], source_of(name)
    model = tiny_model(name) if name in tiny.CONFIGS else jb.models.load(name)
    result = jb.beam_search(model, case["prompts"], max_new_tokens=case["limit"], **source)
    assert_as_recorded(result, case)
    scored = jb.score(model, case["prompts"], [beams[0] for beams in case["beams"]], **source)
    for found in map(np.asarray, (result.token_log_probs, scored.token_log_probs)):
        for ours, theirs in zip(found, case["log_probs"], strict=True):
            np.testing.assert_allclose(ours[0, : len(theirs)], theirs, atol=5e-4)


@pytest.mark.parametrize("name", ["gpt2", "t5", marked("google-t5/t5-small")])
def test_greedy_search_equals_transformers(tiny_model, name):
    case = RECORDED[name]
    model = tiny_model(name) if name in tiny.CONFIGS else jb.models.load(name)
    result = jb.greedy(model, case["prompts"], max_new_tokens=case["limit"])
    assert result.to_lists() == case["greedy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "gemma2", "whisper"])
def test_inside_jit_a_search_over_the_flat_cache_equals_transformers(tiny_model, name):
    search = jax.jit(lambda x, y: jb.beam_search(x, tiny.PROMPTS, max_new_tokens=20, **y))
    assert_as_recorded(search(tiny_model(name), source_of(name)), RECORDED[name])


@pytest.mark.parametrize("name", ["gpt2", marked("mistral")])
def test_a_prompt_that_is_partly_read_gives_the_same_bits_as_reading_it_all(tiny_model, name):
    model, rng = tiny_model(name).with_pages(2), np.random.default_rng(0)
    ids, other = rng.integers(2, tiny.VOCAB, (2, 1, 128), np.int32)
    empty = model.init_cache(1, 128, None)
    empty = empty.replace(past=empty.past.reserve(128))
    resume = jax.jit(type(model).resume)

    def read(ids, length, cache=empty, shared=0):
        return resume(model, jb.Tokens(ids, np.int32([length])), cache, np.int32([shared]))

    for shared, length in [(70, 100), (64, 64), (96, 97), (5, 9)]:
        _, earlier = read(np.where(np.arange(128) < shared, ids, other), 110)
        # Whole pieces of 32 before the last token are not read, so their ids do not matter.
        unread = np.where(np.arange(128) < min(shared, length - 1) // 32 * 32, other, ids)
        output, cache = read(unread, length, earlier, shared)
        expected, whole = read(ids, length)
        np.testing.assert_array_equal(output.logits, expected.logits)
        np.testing.assert_array_equal(cache.past.owned, whole.past.owned)
