"""Where the pool of pages may not grow, examples take turns, and their results stay the same."""

import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.engine import batch, sizing
from tests.tables import assert_same, row

pytestmark = pytest.mark.slow


@pytest.fixture
def short_of_memory(monkeypatch):
    """Returns a function that forbids growth, and lists each example's starts from then on."""

    def forbid():
        starts, seat = [], batch.Batch._seat

        def counting(self, examples, places):
            starts.extend((job.name, row) for job, rows in examples for row in rows.tolist())
            seat(self, examples, places)

        monkeypatch.setattr(sizing, "most_cache_bytes", lambda: 0)
        monkeypatch.setattr(batch.Batch, "_seat", counting)
        return starts

    return forbid


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_queue_sets_examples_aside(tiny_model, short_of_memory, name):
    rng, events = np.random.default_rng(0), []
    prompts = [rng.integers(2, 260, n).tolist() for n in rng.integers(1, 60, 11)]
    limits = rng.integers(300, 500, 11)

    def search(**keywords):
        settings = {"max_new_tokens": limits, "eos_id": (), "batch_size": 4}
        return jb.greedy(tiny_model(name), prompts, **settings, **keywords)

    expected, starts = search(), short_of_memory()
    result = search()
    assert_same(
        (result.tokens, result.token_log_probs), (expected.tokens, expected.token_log_probs), 1e-4
    )
    assert 11 < len(starts) < 33
    search(callback=lambda event: events.append(event.example))
    assert np.bincount(events).tolist() == limits.tolist()


def test_an_engine_streams_each_token_once(tiny_model, short_of_memory):
    model, settings = tiny_model("gpt2"), {"max_new_tokens": 520, "eos_id": (), "batch_size": 2}
    prompts = np.random.default_rng(1).integers(2, 260, (3, 500)).tolist()
    expected, starts = jb.beam_search(model, prompts, **settings), short_of_memory()
    engine, tokens, results = jb.Engine(model, **settings), [[] for _ in prompts], {}
    for index in range(10_000):
        if index < len(prompts):
            engine.add(prompts[index])
        for update in engine.step():
            tokens[update.request] += update.tokens
            results[update.request] = update.result
    assert len(engine) == 0
    assert len(starts) > len(prompts)
    assert tokens == [outputs[0] for outputs in expected.to_lists()]
    for index, result in results.items():
        assert_same(result.token_log_probs, row(expected, index).token_log_probs, 1e-3)
