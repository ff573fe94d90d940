import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from tests.tables import Table, assert_same, by_step, table_step

TABLE, PROMPTS = Table.random(), [[2, 3, 4], [5]]
SETTINGS = {"num_beams": 2, "max_new_tokens": 6, "eos_id": 1}


def full_forward(tokens):
    def step(cache, ids):
        return table_step(TABLE.arrays, ids[:, None], cache)[::-1]

    return jax.lax.scan(step, TABLE.cache([0] * len(tokens)), tokens.T)[1].swapaxes(0, 1)


def stacked_step(ids, cache):
    """The hash lives in one of two stacked layers, beside an index without a batch axis."""
    state, position = cache["layers"]["hash"][1], jnp.broadcast_to(cache["index"][0], len(ids))
    logits, new = table_step(TABLE.arrays, ids, {"state": state, "position": position})
    return logits, {
        "layers": {"hash": jnp.stack([0 * state, new["state"]])},
        "index": cache["index"] + 1,
    }


STACKED = {"layers": {"hash": np.zeros((2, 2), np.int32)}, "index": np.zeros(2, np.int32)}


def test_a_stacked_cache_follows_its_axes_with_layers_equal_to_batch_and_beams():
    without_cache = jb.from_function(
        lambda tokens, lengths: full_forward(tokens)[jnp.arange(len(tokens)), lengths - 1]
    )
    model = jb.from_closure(stacked_step, STACKED, {"layers": 1, "index": None})
    assert_same(
        jb.beam_search(model, PROMPTS, **SETTINGS),
        jb.beam_search(without_cache, PROMPTS, **SETTINGS),
    )
    assert jb.check_model(model, [[2, 3], [4, 5]], full_forward) < 1e-5


def test_the_checker_finds_a_wrong_batch_axis():
    def step(ids, cache):
        logits, new = TABLE.model().tokens_to_scores(
            ids, {"state": cache["a"][:, 0], "position": cache["b"]}
        )
        return logits, {"a": new["state"][:, None], "b": new["position"]}

    # Tiled by hand and then declared to have no batch axis, so that it is never reordered.
    cache = {"a": np.zeros((3, 1), np.int32), "b": np.zeros(3, np.int32)}
    with pytest.raises(jb.CacheMismatch, match=r"after beams were reordered.*batch axis"):
        jb.check_model(jb.from_closure(step, cache, None), [[2]], full_forward)


def test_a_shared_leaf_is_never_tiled_and_each_row_copies_its_own_source():
    def copy(ids, cache):
        assert cache["source"].shape == (2, 3)
        wanted = jnp.repeat(cache["source"][:, cache["step"]], len(ids) // 2)
        return 9 * jax.nn.one_hot(wanted, 8), cache | {"step": cache["step"] + 1}

    cache = {"source": np.int32([[2, 3, 4], [7, 6, 5]]), "step": 0}
    result = jb.beam_search(
        jb.from_closure(copy, cache, jb.SHARED), [[0], [0]], num_beams=3, max_new_tokens=3
    )
    assert result.tokens[:, 0].tolist() == cache["source"].tolist()


def test_the_callers_cache_is_not_used_up_or_changed():
    def in_place(ids, cache):
        cache["count"] += 1
        return jnp.zeros((len(ids), 3)) + cache["table"], cache

    cache = {"count": jnp.zeros(1), "table": jnp.arange(3.0)}
    model = jb.from_closure(in_place, cache, {"count": 0, "table": None})
    assert jb.greedy(model, [[0]], max_new_tokens=2).to_lists() == [[[2, 2]]]
    assert (cache["count"].tolist(), cache["table"].tolist()) == ([0], [0, 1, 2])


def test_padded_logits_are_never_chosen_and_carry_no_mass():
    result = jb.beam_search(by_step([[0.1, 0.3, 0.6]], vocab_size=2), [[0]], max_new_tokens=1)
    assert result.to_lists() == [[[1], [0]]]
    np.testing.assert_allclose(np.exp(result.scores[0, :2]), [0.75, 0.25], rtol=1e-6)


def test_a_shortlist_keeps_the_original_ids_and_the_eos():
    result = jb.beam_search(
        by_step([[0.1, 0.5, 0.3, 0.1]], eos_id=0), [[0]], max_new_tokens=1, shortlist=[2]
    )
    assert result.to_lists() == [[[2], [0]]]
    np.testing.assert_allclose(np.exp(result.scores[0, :2]), [0.75, 0.25], rtol=1e-6)


def test_a_search_imports_only_jax_and_may_first_do_so_inside_jit():
    code = """
import sys, jax, jaxbeam as jb
def search(logits, **keywords):
    return jb.greedy(jb.from_function(lambda *_: logits), [[0]], max_new_tokens=1, **keywords)
logits = jax.numpy.ones((1, 2))
jax.eval_shape(search, logits)
jb.Engine(jb.from_function(lambda *_: logits), search=jb.greedy).add([0], max_new_tokens=1)
print(*sys.modules)
"""
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "jax" in modules
    assert not {
        "flax",
        "safetensors",
        "tokenizers",
        "huggingface_hub",
        "click",
        "matplotlib",
    } & set(modules)
