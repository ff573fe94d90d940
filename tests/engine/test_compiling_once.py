import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors
from tests.tables import assert_same


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_lengths_limits_and_stop_sequences_share_one_program(tiny_model, compiled, name):
    model, rng = tiny_model(name), np.random.default_rng(0)
    jb.beam_search(model, [[5, 6]], max_new_tokens=3)
    compiled.clear()
    longest = 128 if name == "t5" else 900
    for length, limit, stops in [(1, 256, 0), (17, 1, 1), (65, 40, 8), (longest, 100, 3)]:
        stop_sequences = [rng.integers(2, 260, 1 + i).tolist() for i in range(stops)]
        prompt = [rng.integers(2, 260, length).tolist()]
        jb.beam_search(model, prompt, max_new_tokens=limit, stop_sequences=stop_sequences)
    assert compiled == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", [[64], [65], [500], [1, 130, 33]], ids=str)
def test_prompts_read_in_pieces_give_what_one_pass_gives(tiny_model, name, lengths, window):
    rng, model = np.random.default_rng(0), tiny_model(name, attention_window=window)
    prompts, sources = (
        [rng.integers(2, 260, n).tolist() for n in x] for x in (lengths, lengths[::-1])
    )
    settings = {"max_new_tokens": 4, "source": sources if name == "t5" else None}
    result = jb.greedy(model, prompts, **settings)
    forced = jb.score(model, prompts, [x for (x,) in result.to_lists()], source=settings["source"])
    assert_same(
        (result.token_log_probs, result.extras), (forced.token_log_probs, forced.extras), 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "variants",
    [
        [{"top_k": k} for k in (40, 5, 64, 20)],
        [{"stop": x} for x in (["."], ["a", "bcd"], None, ["!", "?", "\n"])],
        [{"suppress": x} for x in (["ab"], ["x", "yz", "w"])],
        [{"boost": x} for x in (["ab"], ["c", "de", "f"])],
        [{"require": x} for x in (["ab"], ["c", "de"])],
        [{"choices": x} for x in (["yes", "no"], ["red", "green", "blue"], ["a"])],
        [{"forced_prefix": x} for x in ("a", "Once upon")],
    ],
    ids=lambda variants: next(iter(variants[0])),
)
def test_settings_of_similar_size_compile_nothing_new(checkpoint, compiled, variants):
    pipe = jb.Pipeline.load(checkpoint("llama"))
    pipe.prepare("Hello", max_new_tokens=20, **variants[0])
    compiled.clear()
    for index, settings in enumerate(variants):
        pipe("Some words. " * (5 * index + 1), max_new_tokens=30 + 20 * index, **settings)
    assert compiled == []


@pytest.mark.slow
def test_catalogues_of_similar_size_share_a_program(tiny_model, compiled):
    rng = np.random.default_rng(0)
    for index, size in enumerate([300, 320, 310]):
        items = rng.integers(2, 260, (size, 3)).tolist()
        result = jb.greedy(
            tiny_model("gpt2"), [[2]], max_new_tokens=9, processors=[processors.choices(items)]
        )
        assert result.to_lists()[0][0][:-1] in items
        assert not (index and compiled)
        compiled.clear()


@pytest.mark.slow
def test_a_prepared_engine_and_stream_compile_nothing(tiny_model, compiled):
    model, prompts = tiny_model("t5"), [[5] * n for n in range(1, 13)]
    engine = jb.Engine(model, max_new_tokens=15, eos_id=())
    engine.prepare(prompts)
    jb.greedy.prepare(model, [[3]], max_new_tokens=2)
    assert len(engine) == 0
    compiled.clear()
    for index in range(40):
        if index < 10:
            engine.add([9] * (3 * index + 2))
        engine.step()
    assert len(engine) == 0
    assert list(jb.greedy.stream(model, [[4, 5]], max_new_tokens=9))
    assert compiled == []
