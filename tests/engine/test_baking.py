import concurrent.futures
import gc
import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam.core import machine
from jaxbeam.engine import baking
from tests import tiny
from tests.tables import assert_same


@pytest.fixture
def baked(monkeypatch):
    """Makes tiny models worth baking. Lists the thread and the program of each baking."""
    bakings, compile_loop = [], baking._compile

    def recording(*args):
        program = compile_loop(*args)
        bakings.append((threading.current_thread(), program.as_text()))
        return program

    monkeypatch.setattr(machine, "packs_constants", lambda: True)
    monkeypatch.setattr(baking, "_LEAST_BYTES", 1)
    monkeypatch.setattr(baking, "_STEADY_STEPS", 30)
    monkeypatch.setattr(baking, "_loops", {})
    monkeypatch.setattr(baking, "_compile", recording)
    yield bakings
    wait()


def wait():
    baking._background.submit(int).result()


def kept():
    return sum(loop.baked is not None for loop in baking._loops.values())


def walker(seed=0, **traits):
    table = jnp.asarray(np.random.default_rng(seed).normal(size=(9, 9)), jnp.float32)
    return Walker(table, jb.Traits(**traits))


class Walker(jb.Model):
    table: jax.Array
    traits: jb.Traits = jb.static()

    def init_cache(self, batch, length, source):
        return ()

    def extend(self, tokens, cache):
        return jb.Output(self.table[tokens]), cache


def search(model, steps=40, search=jb.beam_search, **keywords):
    return search(model, [[2]], max_new_tokens=steps, num_beams=2, **keywords)


def test_a_loop_in_steady_use_is_baked_while_searches_go_on(baked, monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *setting: pytest.fail(f"changed {setting}"))
    model, gate = walker(), threading.Event()
    expected = search(model)
    wait()
    assert not baked, "it had not run for long when it last started"
    baking._background.submit(gate.wait)
    try:
        assert_same(search(model), expected)
    finally:
        gate.set()
    wait()
    ((thread, _),) = baked
    assert not thread.is_alive()
    (loop,) = baking._loops.values()
    steps = loop.steps
    assert_same(search(model), expected)
    assert loop.steps == steps, "the plain program has not run"

    other = walker(seed=1)
    assert_same(search(other), search(walker(seed=1, bake_weights=False)))
    del model, other, loop
    gc.collect()
    assert not baking._loops


def test_asked_for_it_is_done_at_once_and_the_weights_are_no_arguments(
    baked, checkpoint, tiny_model
):
    model = jb.models.load(checkpoint("gpt2"), bake_weights=True)
    result = jb.beam_search(model, tiny.PROMPTS, max_new_tokens=20)
    assert_same(result, jb.beam_search(tiny_model("gpt2"), tiny.PROMPTS, max_new_tokens=20))
    ((thread, text),) = baked
    assert not thread.is_alive(), "JAX keeps a thread's constants while it lives"
    entry, shape = text[text.index("\nENTRY") :], f"f32[{tiny.WIDTH},{tiny.VOCAB}]{{1,0}}"
    assert f"{shape} constant(" in text
    assert f"{shape} parameter(" not in entry


def test_prepare_leaves_nothing_to_compile(baked, compiled):
    model = walker()
    assert search(model, search=jb.beam_search.prepare, callback=pytest.fail) is None
    assert kept() == 1
    compiled.clear()
    for _ in range(3):
        search(model)
    wait()
    assert compiled == []


@pytest.mark.slow
def test_what_may_not_be_baked_is_not(baked, monkeypatch):
    def use(model):
        for _ in range(3):
            search(model)
        wait()

    use(walker(bake_weights=False))
    use(jax.tree.map(np.array, walker()))
    with jax.default_matmul_precision("bfloat16"):
        use(walker())
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1000)
    use(walker())
    assert not baked


@pytest.mark.slow
def test_few_are_kept_and_they_do_not_take_turns(baked, monkeypatch):
    monkeypatch.setattr(baking, "_MOST_LOOPS", 2)
    models = [walker(seed) for seed in range(3)]
    for model in models * 8:
        search(model)
        wait()
    assert (len(baked), kept()) == (3, 2)


@pytest.mark.slow
def test_a_baked_loop_sees_what_a_function_captures_now(baked):
    model, plain, bias, calls = walker(), walker(bake_weights=False), np.zeros(9, np.float32), []

    def biased(scores, context):
        calls.append(threading.current_thread())
        return scores + bias[None, None]

    for token in range(5):
        bias[token] = -np.inf
        assert_same(search(model, processors=[biased]), search(plain, processors=[biased]))
        wait()
    assert kept() == 1
    assert set(calls) == {threading.current_thread()}


@pytest.mark.slow
def test_a_failure_in_the_background_harms_no_search(baked, monkeypatch):
    monkeypatch.setattr(baking, "_compile", lambda *_: baked.append(0) or 1 / 0)
    model = walker()
    expected = search(model)
    for _ in range(3):
        assert_same(search(model), expected)
        wait()
    assert baked == [0]


@pytest.mark.slow
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_baking_does_not_see_what_code_would_do_in_another_thread(baked, is_rewritten):
    local = threading.local()

    class Steered(Walker):
        is_baked: bool = jb.static(default=False)

        def extend(self, tokens, cache):
            return jb.Output(self.table[tokens] * getattr(local, "gain", 1)), cache

        def with_constants(self, constant, rows):
            return self.replace(table=constant(self.table), is_baked=is_rewritten)

    local.gain, model = -3, Steered(walker().table, jb.Traits())
    expected = search(model)
    for _ in range(2):
        assert_same(search(model), expected)
        wait()
    assert kept() == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_baked_int8_weights_are_on_the_side_that_is_packed(baked, checkpoint, name):
    model = jb.models.load(checkpoint(name), "int8", bake_weights=True)
    jb.beam_search(model, [[2]], max_new_tokens=4, batch_size=1)
    assert re.search(rf"= s32\[4,{tiny.VOCAB}\]\S* dot\(", baked[0][1])


@pytest.mark.slow
def test_a_search_goes_on_while_python_is_ending(baked, monkeypatch):
    (ended := concurrent.futures.ThreadPoolExecutor(1)).shutdown()
    model = walker()
    with monkeypatch.context() as patch:
        patch.setattr(baking, "_background", ended)
        assert_same(search(model), search(model))
    assert [loop.is_kept for loop in baking._loops.values()] == [True]
