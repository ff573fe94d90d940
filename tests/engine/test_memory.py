"""Where the pool of pages may not grow, examples take turns, and their results stay the same."""

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.engine import sizing
from jaxbeam.engine.seating import Seating
from tests.tables import assert_same

pytestmark = pytest.mark.slow


@pytest.fixture
def short_of_memory(monkeypatch):
    """Returns a function that forbids growth, and lists each example's starts from then on."""

    def forbid():
        starts, seat = [], Seating.seat

        def counting(self, examples, places):
            starts.extend((job.name, row) for job, rows in examples for row in rows.tolist())
            seat(self, examples, places)

        monkeypatch.setattr(sizing, "most_cache_bytes", lambda: 0)
        monkeypatch.setattr(Seating, "seat", counting)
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
    model, prompts = (
        tiny_model("gpt2"),
        np.random.default_rng(1).integers(2, 260, (3, 500)).tolist(),
    )
    settings = {
        "max_new_tokens": 400,
        "eos_id": (),
        "num_decodes": 3,
        "prng_key": jax.random.key(0),
    }
    expected, starts = [jb.sample(model, [x], **settings) for x in prompts], short_of_memory()
    engine = jb.Engine(model, search=jb.sample, batch_size=2, **settings)
    tokens, results = [[] for _ in prompts], {}
    for index in range(10_000):
        if index < len(prompts):
            engine.add(prompts[index])
        for update in engine.step():
            tokens[update.request] += update.tokens
            results[update.request] = update.result
    assert len(engine) == 0
    assert len(starts) > len(prompts)
    assert tokens == [x.to_lists()[0][0] for x in expected]
    for index, result in results.items():
        assert_same(result.token_log_probs, expected[index].token_log_probs, 1e-3)
