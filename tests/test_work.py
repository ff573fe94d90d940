"""Guards the speed with counted work and with the compiled program, never with a clock."""

import re

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from jaxbeam.api import programs, queue
from jaxbeam.search import loop
from tests import tiny
from tests.tables import Table

VOCAB = 20000


def first_state(plan):
    return jax.eval_shape(loop.start, plan.model, plan.search, plan.request)


def loop_program(plan):
    state = first_state(plan)
    return state, jax.jit(loop.run, donate_argnums=2).lower(
        plan.model, plan.search, state
    ).compile().as_text()


def shapes(pattern, text):
    return [sorted(map(int, shape.split(","))) for shape in re.findall(pattern, text)]


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_the_loop_never_copies_tiles_or_gathers_keys(tiny_model, name):
    state, text = loop_program(
        jb.beam_search.plan(tiny_model(name), tiny.PROMPTS, num_beams=5, max_new_tokens=100)
    )
    stored = [*state.cache.past.keys, *(source.keys for source in state.cache.sources)]
    assert all(len(x.shape) == 4 and x.shape[0] == len(tiny.PROMPTS) for x in stored)
    moved = shapes(r"= f32\[([\d,]+)\]\S* (?:copy|gather)\(", text)
    assert moved
    assert sorted(state.cache.past.keys[0].shape) not in moved


@pytest.mark.slow
def test_no_feature_sorts_the_vocabulary():
    chain = [
        processors.top_k(5),
        processors.top_p(0.9),
        processors.min_p(0.1),
        processors.choices([[2, 3]]),
        processors.no_repeat_ngram(2),
    ]
    model = jb.from_closure(
        lambda ids, cache: (jax.nn.one_hot(ids[:, 0], VOCAB), cache), {}, eos_id=1
    )
    key = jax.random.key(0)
    for search, keywords in [
        (
            jb.beam_search,
            {"processors": chain, "prng_key": key, "num_groups": 2, "diversity_penalty": 1},
        ),
        (jb.beam_search, {"rule": rules.in_beam()}),
        (jb.beam_search, {"required_phrases": [[[2]]]}),
        (jb.sample, {"prng_key": key, "num_decodes": 2}),
        (jb.alternatives, {}),
    ]:
        text = (
            jax.jit(
                lambda search=search, keywords=keywords: search(
                    model, [[2]], max_new_tokens=4, **keywords
                )
            )
            .lower()
            .as_text()
        )
        ranked = re.findall(
            r"(?:top_k|topk|@sort|@argsort|stablehlo\.sort).*?tensor<(?:\d+x)*(\d+)x[a-z]", text
        )
        assert ranked
        assert max(map(int, ranked)) < VOCAB / 10


def test_the_log_softmax_is_never_written_out():
    table = np.zeros((7, VOCAB), np.float32)
    step = jax.tree_util.Partial(lambda table, ids, cache: (table[ids[:, 0] % 7], cache), table)
    plan = jb.beam_search.plan(jb.from_closure(step, {}, eos_id=1), [[2]] * 2, max_new_tokens=4)
    text = jax.jit(loop.run).lower(plan.model, plan.search, first_state(plan)).as_text()
    assert len(re.findall(rf"subtract .*: tensor<2x4x{VOCAB}xf32>", text)) == 1, "that within exp"


def test_few_rows_leave_int8_weights_on_the_side_that_is_not_repacked(tiny_model):
    plan = jb.beam_search.plan(tiny_model("gpt2", dtype="int8"), [[2]], max_new_tokens=4)
    _, text = loop_program(plan)
    assert re.search(rf"= s32\[{tiny.VOCAB},4\]\S* dot\(", text)


def test_ten_times_the_samples_attend_to_no_more_slots_each(tiny_model):
    def most_slots(samples):
        plan = jb.sample.plan(
            tiny_model("gpt2"),
            [[2]],
            prng_key=jax.random.key(0),
            num_decodes=samples,
            max_new_tokens=100,
        )
        return first_state(plan).cache.past.most_slots

    assert most_slots(160) == most_slots(16)


def test_one_example_compiles_few_cache_sizes(tiny_model):
    plan = jb.beam_search.plan(tiny_model("gpt2"), [[2]], num_beams=16, max_new_tokens=64)
    state = first_state(plan)
    for _ in range(2):
        assert state.cache.past.can_grow()
        state = jax.eval_shape(loop.grow, state)
    assert not state.cache.past.can_grow()


def test_a_generous_limit_allocates_no_more_cache(tiny_model):
    def first_cache(limit):
        plan = jb.beam_search.plan(tiny_model("t5"), tiny.PROMPTS, max_new_tokens=limit)
        return jax.tree.leaves(first_state(plan).cache)

    assert first_cache(512) == first_cache(64)


def test_finished_examples_give_up_their_rows(tiny_model, monkeypatch):
    rows, run = [], programs.run

    def counting(model, search, state, *args):
        before = np.array(state.step)
        state = run(model, search, state, *args)
        rows.append(len(before) * (np.asarray(state.step) - before).max())
        return state

    monkeypatch.setattr(programs, "run", counting)
    limits = np.tile([30, 3, 3, 3], 16)
    jb.greedy(tiny_model("t5"), [[5]] * 64, max_new_tokens=limits, eos_id=(), batch_size=4)
    assert sum(rows) < 1.25 * limits.sum(), "fixed batches would take three times the steps needed"


def test_long_prompts_get_fewer_places_than_short_ones(tiny_model, monkeypatch):
    places, decode = [], queue._decode

    def one_at_a_time(model, search, request, waiting, size):
        places.append(size)
        return decode(model, search, request, waiting, 1)

    monkeypatch.setattr(queue, "_decode", one_at_a_time)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    jb.greedy(tiny_model("gpt2"), [[5] * 1000] + [[5]] * 129, max_new_tokens=1)
    assert places == [16, 128]


def test_a_trie_takes_memory_in_proportion_to_its_tokens():
    seqs = np.random.default_rng(0).integers(2, 50000, (20000, 5)).tolist()
    assert sum(x.nbytes for x in jax.tree.leaves(processors.choices(seqs))) < 18 * 100000


def test_the_search_tree_is_returned_only_when_asked_for():
    assert jb.beam_search(Table.random().model(), [[2]], max_new_tokens=2).tree is None
