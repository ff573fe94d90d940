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


@pytest.mark.parametrize("name", map(marked, RECORDED))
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


@pytest.mark.parametrize("name", map(marked, ["gpt2", "t5", "google-t5/t5-small"]))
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
