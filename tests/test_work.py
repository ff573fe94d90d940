"""Guards the speed with counted work and with the compiled program, never with a clock."""

import mmap
import os
import pathlib
import re

import jax
import numpy as np
import pytest

import jaxbeam as jb
from jaxbeam import processors, rules
from jaxbeam.core import nucleus
from jaxbeam.engine import batch, sizing
from jaxbeam.search import listed, loop
from tests import kinds, tiny
from tests.tables import Table

VOCAB = 32000


def first_state(call):
    return jax.eval_shape(loop.start, call.model, *call.split(), call.sizes)


def lowered_loop(call):
    return jax.jit(loop.run, donate_argnums=2).lower(call.model, call.split()[0], first_state(call))


def loop_program(call):
    return first_state(call), lowered_loop(call).compile().as_text()


def shapes(pattern, text):
    return [sorted(map(int, shape.split(","))) for shape in re.findall(pattern, text)]


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@pytest.mark.parametrize("paged", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.cpu_program
def test_the_loop_never_copies_tiles_or_gathers_keys(tiny_model, name, paged):
    model = tiny_model(name).with_pages(5) if paged else tiny_model(name)
    state, text = loop_program(
        jb.beam_search.read(model, tiny.PROMPTS, num_beams=5, max_new_tokens=100)
    )
    cache = state.cache.value
    rows = {len(x) for x in jax.tree.leaves(cache) if x.ndim == 4}
    assert rows <= ({len(tiny.PROMPTS), len(cache.past.keys[0])} if paged else {len(tiny.PROMPTS)})
    moved = shapes(r"= f32\[([\d,]+)\]\S* (?:copy|gather)\(", text)
    assert moved
    assert sorted(cache.past.keys[0].shape) not in moved


@pytest.mark.cpu_program
def test_top_p_passes_over_the_vocabulary_a_few_times(monkeypatch):
    passes, while_loop = [], nucleus.while_loop

    def counting(keep_going, body, *args, **keywords):
        def counted(carry):
            jax.debug.callback(lambda: passes.append(1))
            return body(carry)

        return while_loop(keep_going, counted, *args, **keywords)

    monkeypatch.setattr(nucleus, "while_loop", counting)
    scores = 3 * np.random.default_rng(0).normal(size=(1, 4, VOCAB + 1)).astype(np.float32)
    nucleus.outside_nucleus(scores, np.full((1, 1, 1), 0.9, np.float32))
    jax.effects_barrier()
    assert 0 < len(passes) <= 10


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


@pytest.mark.cpu_program
def test_the_log_softmax_is_never_written_out():
    table = np.zeros((7, VOCAB), np.float32)
    step = jax.tree_util.Partial(lambda table, ids, cache: (table[ids[:, 0] % 7], cache), table)
    call = jb.beam_search.read(jb.from_closure(step, {}, eos_id=1), [[2]] * 2, max_new_tokens=4)
    text = lowered_loop(call).as_text()
    assert len(re.findall(rf"subtract .*: tensor<2x4x{VOCAB}xf32>", text)) == 1, "that within exp"


@pytest.mark.cpu_program
def test_few_rows_leave_int8_weights_on_the_side_that_is_not_repacked(tiny_model):
    call = jb.beam_search.read(tiny_model("gpt2", dtype="int8"), [[2]], max_new_tokens=4)
    _, text = loop_program(call)
    assert re.search(rf"= s32\[{tiny.VOCAB},4\]\S* dot\(", text)


def test_ten_times_the_samples_attend_to_no_more_slots_each(tiny_model):
    def most_slots(samples):
        call = jb.sample.read(
            tiny_model("gpt2"),
            [[2]],
            prng_key=jax.random.key(0),
            num_decodes=samples,
            max_new_tokens=100,
        )
        return first_state(call).cache.value.past.most_slots

    assert most_slots(160) == most_slots(16)
    assert most_slots(257) < 1.2 * most_slots(16), "a prime number is split too"


def test_one_example_compiles_few_cache_sizes(tiny_model):
    call = jb.beam_search.read(tiny_model("gpt2"), [[2]], num_beams=16, max_new_tokens=64)
    state = first_state(call)
    for _ in range(2):
        assert state.cache.value.past.can_grow()
        state = jax.eval_shape(loop.grow, state)
    assert not state.cache.value.past.can_grow()


def test_a_generous_limit_allocates_no_more_cache(tiny_model):
    def first_cache(limit):
        call = jb.beam_search.read(tiny_model("t5"), tiny.PROMPTS, max_new_tokens=limit)
        return jax.tree.leaves(first_state(call).cache)

    assert first_cache(512) == first_cache(64)


@pytest.fixture
def rows_run(monkeypatch):
    """Lists the places of each run of the loop, and how many steps it took."""
    runs, run = [], batch.Batch._run

    def counting(self, *args):
        before = np.array(self._state.step)
        flags = run(self, *args)
        runs.append((len(before), (np.asarray(self._state.step) - before).max()))
        return flags

    monkeypatch.setattr(batch.Batch, "_run", counting)
    return runs


@pytest.mark.parametrize("name", ["t5", "linen", "closure"])
def test_finished_examples_give_up_their_rows(tiny_model, rows_run, name):
    model, limits = kinds.kinds(tiny_model)[name].model(64), np.tile([30, 3, 3, 3], 16)
    result = jb.greedy(model, [[5]] * 64, max_new_tokens=limits, eos_id=(), batch_size=4)
    outputs = [tokens for (tokens,) in result.to_lists()]
    assert outputs == [outputs[0][:limit] for limit in limits]
    rows = sum(places * steps for places, steps in rows_run)
    assert rows < 1.25 * limits.sum(), "fixed batches would take three times the steps needed"


def test_a_batch_shrinks_as_it_empties_and_grows_as_requests_come(
    tiny_model, rows_run, monkeypatch
):
    monkeypatch.setattr(sizing, "_TRIFLING_WORK", 0)
    model = kinds.kinds(tiny_model)["own"].model(1)
    engine = jb.Engine(model, num_beams=16, num_decodes=1, max_new_tokens=2, eos_id=())
    source = {"frames": np.ones((3, 4), np.float32), "gain": np.float32(1)}
    first, results = engine.add([2], source=source, max_new_tokens=6), {}
    engine.step()
    others = [engine.add([2], source=source) for _ in range(3)]
    while len(engine):
        results |= {x.request: x.result.to_lists() for x in engine.step() if x.result}
    assert [places for places, _ in rows_run] == [1, 4, 4, 1, 1, 1]
    engine.add([2], source=source, max_new_tokens=6)
    assert [x.result.to_lists() for _ in range(6) for x in engine.step() if x.result] == [
        results[first]
    ]
    assert results[others[0]] == results[others[2]]


def test_long_prompts_get_fewer_places_than_short_ones(tiny_model, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    places = sizing.Places(tiny_model("gpt2"), num_beams=1, batch_size=None)
    assert (places.most(1000), places.most(1)) == (16, 128)


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="needs Linux's /proc")
def test_one_long_source_gives_short_ones_no_wider_batch_and_no_memory(tiny_model, rows_run):
    def resident_bytes():
        return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    sources, stop = [[5] * 500] + [[6, 7, 8]] * 400, [processors.logit_bias({1: 50.0})]
    before = resident_bytes()
    result = jb.greedy(tiny_model("t5"), sources, max_new_tokens=1024, processors=stop)
    assert result.extras["attention"].shape == (401, 1, 1024, 500)
    assert resident_bytes() - before < result.extras["attention"].nbytes / 2
    assert rows_run[0][0] <= 8


def test_a_trie_takes_memory_in_proportion_to_its_tokens():
    seqs = np.random.default_rng(0).integers(2, 50000, (20000, 5)).tolist()
    assert sum(x.nbytes for x in jax.tree.leaves(processors.choices(seqs))) < 18 * 100000


def test_a_step_in_a_catalogue_ranks_few_more_tokens_than_could_win(monkeypatch):
    ranked, highest = [], listed.highest

    def counting(sums, k):
        jax.debug.callback(lambda: ranked.append(sums.shape[1] - k))
        return highest(sums, k)

    monkeypatch.setattr(listed, "highest", counting)
    # Any two tokens start an item, and one token completes it.
    items = np.pad(np.argwhere(np.ones((256, 256))), [(0, 0), (0, 1)])
    chain = [processors.choices(items, eos=False)]
    model = Table.random(vocab=256).model()
    result = jb.beam_search(model, [[2]], num_beams=250, max_new_tokens=3, processors=chain)
    jax.effects_barrier()
    assert len(result.to_lists()[0]) == 250
    assert ranked[0] == ranked[-1] == 4 * 250
    assert sum(ranked) < 250 * 256 * 0.6, "the beams that have no hope are skipped"


@pytest.mark.slow
@pytest.mark.parametrize("search", [jb.beam_search, jb.greedy])
@pytest.mark.cpu_program
def test_a_catalogue_that_comes_last_never_writes_out_its_mask(search):
    catalogue = processors.choices([[2, 3], [VOCAB - 1, 4]], eos=False)
    model = jb.from_closure(lambda ids, cache: (jax.nn.one_hot(ids[:, 0], VOCAB), cache), {})

    def writes_mask(*chain):
        _, text = loop_program(search.read(model, [[2]], max_new_tokens=2, processors=chain))
        return bool(re.search(rf"= f32\[[\d,]*{VOCAB}\]\S* (scatter|dynamic-update-slice)", text))

    assert writes_mask(catalogue, processors.temperature(2.0))
    assert not writes_mask(processors.temperature(2.0), catalogue)


def test_exclusions_take_no_memory_for_the_other_items():
    catalogue = processors.choices(np.arange(10000)[:, None], eos=False)
    unseen = jax.eval_shape(catalogue.excluding, np.zeros((4, 100), np.int32))
    assert sum(x.size for x in jax.tree.leaves(unseen.subset)) == 4 * 128


def test_the_search_tree_is_returned_only_when_asked_for():
    assert jb.beam_search(Table.random().model(), [[2]], max_new_tokens=2).tree is None
