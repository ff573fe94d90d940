"""Requests that come and go."""

import gc
import inspect
import itertools
import sys
import threading

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors
from tests.tables import Table, plain_beam_search

TABLE, PROMPTS = Table.random(), [[2, 3], [4], [5, 6, 2], [3, 3]]


def make(**defaults):
    settings = {"num_beams": 2, "max_new_tokens": 6, "batch_size": 2, "eos_id": 1} | defaults
    return jb.Engine(TABLE.model(), **settings)


def alone(prompt, limit=6, eos=(1,), alpha=1.0):
    ranked = plain_beam_search(TABLE, prompt, num_beams=2, limit=limit, eos=eos, alpha=alpha)
    return [tokens for tokens, _ in ranked]


class Reader:
    """Collects an engine's updates, and checks that they add up."""

    def __init__(self, engine):
        self.engine, self.streamed, self.results = engine, {}, {}

    def take(self, updates):
        for update in updates:
            assert update.request not in self.results
            self.streamed.setdefault(update.request, []).extend(update.tokens)
            if update.result is not None:
                self.results[update.request] = update.result
                assert update.result.to_lists()[0][0] == self.streamed[update.request]

    def drain(self):
        while len(self.engine):
            self.take(self.engine.step())
        return {name: result.to_lists()[0] for name, result in self.results.items()}


def test_each_request_has_its_own_settings_and_they_compile_nothing(compiled):
    engine = make()
    for prompt in PROMPTS:
        engine.add(prompt)
    assert Reader(engine).drain() == dict(enumerate(map(alone, PROMPTS)))
    compiled.clear()
    settings = [(2, 1, 0.0), (5, 4, 2.0), (3, 0, -1.0), (12, 6, 0.5)]
    expected = {
        engine.add(
            prompt, max_new_tokens=limit, eos_id=eos, brevity_penalty=alpha, pad_id=-5
        ): alone(prompt, limit, [eos], alpha)
        for prompt, (limit, eos, alpha) in zip(PROMPTS, settings, strict=True)
    }
    reader = Reader(engine)
    assert reader.drain() == expected
    assert [reader.results[name].tokens.shape for name in expected] == [
        (1, 2, x[0]) for x in settings
    ]
    assert compiled == []
    assert engine.step() == []


def test_a_request_that_joins_late_does_not_wait_for_those_that_run():
    engine = make(eos_id=())
    first = engine.add([2], max_new_tokens=16)
    engine.step()
    late = engine.add([4], max_new_tokens=2)
    ended = [update.request for _ in range(2) for update in engine.step() if update.result]
    assert (ended, len(engine)) == ([late], 1)
    engine.cancel(first)
    engine.cancel(first)
    assert (len(engine), engine.step()) == (0, [])


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "empty"),
        ("text", {}, "prompt"),
        ([[2], [3]], {}, "one example"),
        ([2], {"eos_id": 7}, "eos_id holds id 7"),
        ([2], {"max_new_tokens": 2**31 - 1}, "max_new_tokens is 2147483647"),
        ([2], {"forced_prefix": [9]}, "forced_prefix holds id 9"),
        ([2], {"temperature": 0.5}, "temperature"),
        ([2], {"source": np.ones(3)}, "takes no source"),
        ([2], {"eos_id": 7, "loop": "python"}, "eos_id holds id 7"),
        ([2], {"callback": 3}, "callback"),
        ([2], {"processors": [processors.logit_bias(np.zeros(6))]}, "6 columns"),
        ([2], {"processors": [lambda scores, context: scores[0]]}, "processor returned shape"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(prompt, settings, message):
    engine = make()
    reader, names = Reader(engine), [engine.add(x) for x in PROMPTS[:2]]
    reader.take(engine.step())
    with pytest.raises((ValueError, TypeError), match=message):
        engine.add(prompt, **settings)
    assert reader.drain() == dict(zip(names, map(alone, PROMPTS), strict=False))


def test_a_callback_that_raises_stops_its_own_request():
    def fail(event):
        assert event.example == failing
        if event.step == 1:
            raise ZeroDivisionError

    engine = make(eos_id=())
    reader, other, failing = Reader(engine), engine.add([4]), engine.add([2], callback=fail)
    with pytest.raises(ZeroDivisionError):
        reader.drain()
    assert reader.drain() == {other: alone([4], eos=()), failing: alone([2], 2, eos=())}
    assert (reader.results[failing].status == jb.Status.CALLBACK).all()


def test_a_callback_may_add_and_cancel():
    def replace(event):
        if event.step == 0 and event.hypothesis == 0:
            engine.cancel(first)
            engine.cancel(second)
            added.append(engine.add([5]))

    engine, added = make(), []
    first, second = engine.add([2], callback=replace), engine.add([4])
    assert Reader(engine).drain() == {added[0]: alone([5])}


def test_ctrl_c_at_any_moment_loses_and_repeats_nothing():
    def interrupt_at(moment):
        calls = itertools.count()

        def trace(frame, event, _):
            # Python would drop an error that is raised while it closes a generator.
            is_function = not frame.f_code.co_flags & inspect.CO_GENERATOR
            if is_function and "jaxbeam" in frame.f_code.co_filename and next(calls) == moment:
                raise KeyboardInterrupt

        return trace

    engine, events, interrupts = make(), [], 0
    for moment in range(2, 600, 13):
        reader = Reader(engine)
        names = [engine.add(prompt, callback=events.append) for prompt in PROMPTS]
        for _ in range(moment % 5):
            reader.take(engine.step())
        try:
            sys.settrace(interrupt_at(moment))
            reader.take(engine.step())
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(None)
        assert reader.drain() == dict(zip(names, map(alone, PROMPTS), strict=True))
    assert interrupts > 10
    assert len(set(events)) == len(events)


def test_other_threads_may_add_while_one_steps():
    engine, names = make(), {}

    def add(prompt):
        names.update({engine.add(prompt): prompt for _ in range(5)})

    threads, reader = [threading.Thread(target=add, args=[x]) for x in PROMPTS], Reader(engine)
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        reader.take(engine.step())
    assert reader.drain() == {name: alone(prompt) for name, prompt in names.items()}
    assert len(names) == 20


def test_arrays_are_read_when_a_request_is_added():
    engine, prompt = make(), np.int32(PROMPTS[0])
    first = engine.add(prompt)
    prompt[:] = PROMPTS[3]
    second = engine.add(prompt)
    assert Reader(engine).drain() == {first: alone(PROMPTS[0]), second: alone(PROMPTS[3])}


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_is_level(count):
    engine, rng = make(), np.random.default_rng(0)

    def serve(requests):
        for index in range(requests):
            prompt = rng.integers(7, size=rng.integers(1, 4)).tolist()
            name = engine.add(prompt, max_new_tokens=2, callback=lambda event: None)
            if index % 3 == 0:
                engine.step()
                engine.cancel(name)
            while len(engine) > 3:
                engine.step()
        while len(engine):
            engine.step()
        gc.collect()
        return len(jax.live_arrays()), len(gc.get_objects())

    arrays, objects = serve(100)
    later_arrays, later_objects = serve(count)
    assert later_arrays == arrays
    assert later_objects - objects < 100
