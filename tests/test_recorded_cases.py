"""Outputs recorded from axlearn, transformers, CTranslate2, Flax, fastnn and PaddlePaddle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxbeam as jb
from tests.tables import recorded, table_step


def cases(*names):
    return [
        pytest.param(table, case, id=f"{name}-{index}")
        for name in names
        for table, listed in [recorded(name)]
        for index, case in enumerate(listed)
    ]


def attending_uniformly(tables, ids, cache):
    return *table_step(tables, ids, cache), {
        "attention": jnp.full((len(ids), 6), 1 / 6, jnp.float32)
    }


def keywords_for(options):
    # Settings that do nothing stand in for absent ones, so that more cases share a program.
    idle = {"repetition_penalty": 1.0, "no_repeat_ngram": 99, "forced_prefix": []}
    options = idle | {"suppress_sequences": [[0, 0]] * 4} | options
    options["eos_id"] = np.int32([[*options["eos_id"], -1, -1][:2]])
    makers = ("repetition_penalty", "no_repeat_ngram", "suppress_sequences")
    processors = [getattr(jb.processors, name)(options.pop(name)) for name in makers]
    options["forced_prefix"] = [options["forced_prefix"]]
    assert options.pop("source_length", 6) == 6
    name = options.pop("rule")
    if name != "alternatives":
        settings = {
            key: options.pop(key) for key in ("patience", "early_stopping") if key in options
        }
        options |= {
            "rule": getattr(jb.rules, name)(**settings),
            "brevity_penalty": options.pop("alpha"),
        }
    return options | {"processors": processors}


@pytest.mark.parametrize(("table", "case"), cases("transformers", "ctranslate2", "flax", "in_beam"))
def test_searches(table, case):
    search = jb.alternatives if case["options"]["rule"] == "alternatives" else jb.beam_search
    model = jb.from_closure(
        Partial(attending_uniformly, table.arrays), table.cache([case["context"]])
    )
    result = search(model, [case["prompt"]], **keywords_for(case["options"]))
    assert result.to_lists() == [case["tokens"]]
    if "scores" in case:
        scores = np.asarray(result.scores)[0, : len(case["scores"])]
        np.testing.assert_allclose(scores, case["scores"], atol=1e-4)


def test_the_flax_rule_has_its_examples_brevity_penalty_by_default():
    table, (case, *_) = recorded("flax")
    keywords = keywords_for(case["options"])
    assert keywords.pop("brevity_penalty") == 0.6
    model = jb.from_closure(
        Partial(attending_uniformly, table.arrays), table.cache([case["context"]])
    )
    result = jb.beam_search(model, [case["prompt"]], **keywords)
    np.testing.assert_allclose(result.scores[0], case["scores"], atol=1e-4)


def normalised(tables, ids, cache):
    logits, cache = table_step(tables, ids, cache)
    return jax.nn.log_softmax(logits), cache


@pytest.mark.parametrize(("table", "case"), cases("axlearn"))
def test_axlearn(table, case):
    options = dict(case["options"])
    read = [tokens[:step] for tokens, step in zip(case["inputs"], case["time_step"], strict=True)]
    states = list(map(table.state, read, case["contexts"]))
    outputs = jb.beam_search_decode(
        inputs=np.int32(case["inputs"]),
        time_step=np.int32(case["time_step"]),
        cache={"state": np.int32(states), "position": np.int32(case["time_step"])},
        tokens_to_scores=Partial(normalised, table.arrays),
        brevity_penalty=jb.brevity_penalty_fn(
            alpha=options.pop("alpha"), bp_type=options.pop("bp_type")
        ),
        **options,
    )
    for name in ("sequences", "live_sequences", "scores", "live_scores"):
        np.testing.assert_allclose(getattr(outputs, name), case[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(("table", "case"), cases("beam_step"))
def test_paddle(table, case):
    sources = case["sources"]

    def padded(name, fill, shape):
        array = np.full((len(sources), *shape), fill)
        for slot, source in zip(array, sources, strict=True):
            slot[tuple(map(slice, np.shape(source[name])))] = source[name]
        return array

    shape = np.max([np.shape(source["scores"]) for source in sources], axis=0)
    step = jb.beam_step(
        padded("pre_ids", 1, shape[:1]),
        padded("pre_scores", -np.inf, shape[:1]),
        padded("scores", -np.inf if case["options"]["accumulated"] else 0.0, shape),
        ids=padded("ids", 1, shape) if sources[0].get("ids") else None,
        **case["options"],
    )
    tokens, scores, parents, done = jax.device_get(
        (step.tokens, step.scores, step.parents, step.done)
    )
    for b, source in enumerate(sources):
        selected, n = source["selected"], len(source["selected"])
        assert done[b] == (n == 0)
        if n:
            assert tokens[b, :n].tolist() == [entry["token"] for entry in selected]
            assert parents[b, :n].tolist() == [entry["parent"] for entry in selected]
            np.testing.assert_allclose(
                scores[b, :n], [entry["score"] for entry in selected], atol=1e-4
            )
            assert (scores[b, n:] == -np.inf).all()
