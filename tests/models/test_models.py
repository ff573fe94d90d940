import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.engine import sizing
from jaxbeam.models import products
from tests import tiny
from tests.tables import assert_same, recorded, row, with_x64

_, RECORDED = recorded("checkpoints")


def test_attention_is_that_of_teacher_forcing_and_feeds_the_coverage_penalty(tiny_model):
    model = tiny_model("t5")
    result = jb.beam_search(
        model, tiny.PROMPTS, max_new_tokens=6, coverage_penalty=0.3, brevity_penalty=0
    )
    attention = np.asarray(result.extras["attention"])
    assert attention.shape == (3, 4, 6, len(tiny.PROMPTS[0]))
    forced = jb.score(model, tiny.PROMPTS, [outputs[2] for outputs in result.to_lists()])
    np.testing.assert_allclose(attention[:, 2], forced.extras["attention"][:, 0], atol=1e-5)
    for b, prompt in enumerate(tiny.PROMPTS):
        np.testing.assert_allclose(attention[b, ..., : len(prompt)].sum(-1), 1, atol=1e-5)
        covered = np.log(np.minimum(attention[b].sum(1)[:, : len(prompt)], 1)).sum(-1)
        np.testing.assert_allclose(
            result.scores[b], result.token_log_probs[b].sum(-1) + 0.3 * covered, atol=1e-3
        )


@pytest.mark.parametrize(
    ("options", "matrix", "shape"),
    [
        ({"dtype": "float32"}, "kernel", (tiny.WIDTH, 4)),
        ({"dtype": "int8"}, "by_output", (4, tiny.WIDTH)),
        ({"dtype": "int8", "bake_weights": True}, "by_output", (4, tiny.WIDTH)),
    ],
    ids=["float32", "int8", "int8-baked"],
)
def test_a_shortlist_equals_banning_the_rest(tiny_model, options, matrix, shape):
    model, ids = tiny_model("gpt2", **options), [200, 7, 31, 99]
    banned = jb.processors.suppress_tokens(sorted(set(range(tiny.VOCAB)) - {*ids, tiny.EOS}))
    assert_same(
        jb.greedy(model, tiny.PROMPTS, max_new_tokens=5, shortlist=ids),
        jb.greedy(model, tiny.PROMPTS, max_new_tokens=5, processors=[banned]),
        1e-4,
    )
    assert model.with_shortlist(np.int32(ids)).params["head"][matrix].shape == shape


def test_an_attention_window_wraps_around(tiny_model):
    model = tiny_model("llama", attention_window=3)
    result = jb.beam_search(model, tiny.PROMPTS, max_new_tokens=30, eos_id=())
    best = [outputs[0] for outputs in result.to_lists()]
    assert_same(
        jb.score(model, tiny.PROMPTS, best).token_log_probs[:, 0],
        result.token_log_probs[:, 0],
        1e-3,
    )
    # Two layers see five tokens between them, so nothing earlier may count.
    a, b = np.asarray(
        jb.score(model, [[9, 8, 2, 3, 4, 5, 6], [7, 7, 2, 3, 4, 5, 6]], [[7], [7]]).scores
    )
    assert a == pytest.approx(b, abs=1e-5)


@pytest.mark.parametrize(
    "name",
    ["gpt2", "gated-t5", *(pytest.param(x, marks=pytest.mark.slow) for x in ("bart", "whisper"))],
)
@pytest.mark.parametrize(("dtype", "error"), [("bfloat16", 0.05), ("int8", 0.1)])
def test_smaller_dtypes_stay_close(tiny_model, name, dtype, error):
    best = [outputs[0] for outputs in RECORDED[name]["beams"]]
    source = tiny.features(3) if name == "whisper" else None
    exact, rounded = (
        jb.score(tiny_model(name, dtype=x), tiny.PROMPTS, best, source=source).token_log_probs
        for x in ("float32", dtype)
    )
    assert 0 < np.abs(exact - rounded).mean() < error


def test_int8_is_the_same_baked_or_not_and_for_any_number_of_rows(tiny_model):
    x = jax.random.normal(jax.random.key(0), (40, 1, tiny.WIDTH))
    plain = tiny_model("gpt2", dtype="int8").params["head"]
    baked = products.baked(plain, lambda x: x, rows=1)
    assert baked.keys() - plain.keys() == {"baked"}
    project = jax.jit(products.project_logits)
    for rows in (1, 3, 20, 40):
        np.testing.assert_allclose(project(x[:rows], plain), project(x, baked)[:rows], atol=1e-5)


def test_at_one_shape_int8_owes_not_a_bit_to_its_neighbours(tiny_model):
    model, (first, second, third) = tiny_model("gpt2", dtype="int8"), tiny.PROMPTS
    a, b = (jb.greedy(model, x, max_new_tokens=5) for x in ([first, second], [third, first]))
    assert_same(row(a, 0), row(b, 1), atol=0)


@pytest.mark.parametrize("name", ["llama3", "t5"])
@pytest.mark.slow
def test_with_x64_and_strict_promotion(tiny_model, name):
    model = tiny_model(name)
    with with_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jb.beam_search(model, tiny.PROMPTS, max_new_tokens=20)
        jb.score(model, tiny.PROMPTS, tiny.PROMPTS)
        queued = jb.greedy(
            model,
            tiny.PROMPTS,
            max_new_tokens=20,
            batch_size=2,
            processors=[jb.processors.top_p(0.5)],
        )
    assert queued.to_lists() == RECORDED[name]["greedy"]
    assert result.to_lists() == RECORDED[name]["beams"]


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.slow
def test_a_queue_gives_the_results_of_one_batch_in_order(tiny_model, name):
    rng, model = np.random.default_rng(0), tiny_model(name)
    prompts = [rng.integers(2, 260, n).tolist() for n in [*rng.integers(1, 30, 20), 200]]
    settings = {
        "max_new_tokens": rng.integers(1, 12, 21),
        "processors": [jb.processors.temperature(rng.uniform(0.5, 2, 21))],
        "prng_key": jax.random.key(0),
    }
    assert_same(
        jb.beam_search(model, prompts, batch_size=8, **settings),
        jax.jit(lambda model: jb.beam_search(model, prompts, **settings))(model),
        1e-4,
    )


@pytest.mark.slow
def test_samples_fill_the_cache_which_grows_in_and_outside_jit(tiny_model, monkeypatch):
    def draw(model):
        return jb.sample(
            model,
            tiny.PROMPTS[:1],
            prng_key=jax.random.key(0),
            num_decodes=8,
            max_new_tokens=120,
            eos_id=(),
        )

    model = tiny_model("gpt2")
    paged = draw(model)
    monkeypatch.setattr(sizing, "suits_pages", lambda strategy: False)
    result = draw(model)
    assert_same(jax.jit(draw)(model), result, 1e-4)
    # Pages add in another order, and float32 spaces these totals 6e-5 apart. `score` checks them.
    assert_same(paged.replace(scores=None), result.replace(scores=None), 1e-4)
    forced = jb.score(model, tiny.PROMPTS[:1] * 8, result.to_lists()[0])
    for found in (result, paged):
        np.testing.assert_allclose(forced.scores[:, 0], row(found, 0).scores[0], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_many_samples_split_into_partitions_and_still_share_a_queue(tiny_model, name):
    rng, model = np.random.default_rng(0), tiny_model(name)
    prompts = [rng.integers(2, 260, n).tolist() for n in (100, 150, 90, 110, 97)]
    settings = {"prng_key": jax.random.key(0), "num_decodes": 24, "eos_id": ()}
    limits = np.int32([3, 5, 14, 2, 6])
    result = jb.sample(model, prompts, max_new_tokens=limits, batch_size=2, **settings)
    outputs = [output for example in result.to_lists() for output in example]
    forced = jb.score(model, [prompt for prompt in prompts for _ in range(24)], outputs)
    np.testing.assert_allclose(forced.scores.reshape(5, 24), result.scores, atol=1e-3)


@pytest.mark.slow
def test_int8_with_x64_and_strict_promotion(tiny_model):
    model = tiny_model("gpt2", dtype="int8")
    expected = jb.greedy(model, tiny.PROMPTS, max_new_tokens=4)
    with with_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert jb.greedy(model, tiny.PROMPTS, max_new_tokens=4).to_lists() == expected.to_lists()


def test_prompts_that_do_not_fit_are_refused(tiny_model):
    with pytest.raises(ValueError, match="1025 positions"):
        jb.greedy(tiny_model("gpt2"), [[2] * 1000], max_new_tokens=25)
    with pytest.raises(ValueError, match="prompt holds id 260"):
        jb.greedy(tiny_model("t5"), [[260]], max_new_tokens=2)
    with pytest.raises(ValueError, match=r"prompt\[1\] has 65 tokens.* at most 64"):
        jb.greedy(tiny_model("bart"), [[5], [5] * 65], max_new_tokens=2)


@pytest.mark.parametrize("source", [tiny.features(1, frames=500), tiny.features(1).mT, [[5, 6]]])
def test_features_of_another_shape_are_refused(tiny_model, source):
    with pytest.raises(ValueError, match=r"log-mel features, floats \[B, 6, 600\]"):
        jb.greedy(tiny_model("whisper"), [[2]], source=source, max_new_tokens=2)


@pytest.mark.slow
def test_features_go_through_the_engine(tiny_model):
    engine = jb.Engine(tiny_model("whisper"), num_beams=4, max_new_tokens=20, batch_size=2)
    names = [engine.add(x, source=y) for x, y in zip(tiny.PROMPTS, tiny.features(3), strict=True)]
    results = {}
    while len(engine):
        results |= {x.request: x.result.to_lists()[0] for x in engine.step() if x.result}
    assert [results[name] for name in names] == RECORDED["whisper"]["beams"]


def test_a_source_takes_memory_linear_in_its_length(tiny_model):
    def scratch(length):
        source = jb.Tokens(np.zeros((1, length), np.int32), np.int32([length]))
        encode = jax.jit(lambda model, source: model.init_cache(1, 1, source))
        program = encode.lower(tiny_model("t5"), source).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(10240) < 12 * scratch(1024)
