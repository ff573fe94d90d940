"""Inside `jit`, memory and work follow the size of a call."""

import dataclasses
import functools
import itertools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxbeam as jb
from jaxbeam.search import loop, teacher_forcing
from tests import kinds, tiny
from tests.tables import assert_same

slow = pytest.mark.slow
PROMPTS = [[2, 3, 4, 5], [3], [4, 2], [5, 5, 2], [2]]


def in_pieces(monkeypatch, kept, per_call):
    monkeypatch.setattr(teacher_forcing, "_TOKENS_KEPT", kept)
    monkeypatch.setattr(teacher_forcing, "_TOKENS_PER_CALL", per_call)
    jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _forget_small_pieces():
    yield
    jax.clear_caches()


def unbounded(model):
    return model.replace(traits=dataclasses.replace(model.traits, max_length=None))


def hypotheses(batch, count, steps):
    """Returns a `Result` of random tokens, with one slot empty."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(2, 6, (batch, count, steps), dtype=np.int32)
    lengths = rng.integers(1, steps + 1, (batch, count), dtype=np.int32)
    status = np.full((batch, count), jb.Status.LENGTH, np.int32)
    lengths[0, 0], status[1, 1] = steps, jb.Status.EMPTY
    return jb.Result(tokens, lengths, None, None, status, {})


@pytest.mark.parametrize(
    "name", ["t5", *(pytest.param(x, marks=slow) for x in ("linen", "explicit", "own", "closure"))]
)
def test_scores_in_pieces_are_those_of_one_pass(tiny_model, monkeypatch, name):
    kind = kinds.kinds(tiny_model)[name]
    model, given, source = kind.model(5), hypotheses(5, 2, 7), kind.source(PROMPTS)

    def scored():
        return jax.jit(lambda: jb.score(model, PROMPTS, given, source=source))()

    expected = scored()
    in_pieces(monkeypatch, kept=50, per_call=12)  # Neither the batch nor the length is a multiple.
    assert_same(scored(), expected, 1e-4)


@slow
def test_so_is_their_gradient(tiny_model, monkeypatch):
    model, shares = tiny_model("gpt2"), np.arange(10.0).reshape(5, 2) - 4

    def risk(model):
        return (jb.score(model, PROMPTS, hypotheses(5, 2, 7)).token_log_probs.sum(2) * shares).sum()

    expected = jax.jit(jax.grad(risk))(model)
    in_pieces(monkeypatch, kept=50, per_call=12)
    assert_same(jax.jit(jax.grad(risk))(model), expected, 1e-3)


@slow
@pytest.mark.parametrize("axes", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_is_scored_where_it_is(tiny_model, monkeypatch, axes):
    model, ids = tiny_model("gpt2"), np.random.default_rng(0).integers(2, 9, (16, 6), np.int32)
    expected, mesh = (
        jb.score(model, ids, ids),
        jax.make_mesh((4,), ("data",), (axes,), devices=jax.devices("cpu")),
    )
    in_pieces(monkeypatch, kept=24, per_call=4)
    rows, whole = PartitionSpec("data"), PartitionSpec()
    model, ids = (
        jax.device_put(model, NamedSharding(mesh, whole)),
        jax.device_put(ids, NamedSharding(mesh, rows)),
    )
    mapped = jax.shard_map(jb.score, mesh=mesh, in_specs=(whole, rows, rows), out_specs=rows)
    for score in jb.score, mapped:
        program = jax.jit(score).lower(model, ids, ids).compile()
        assert_same(program(model, ids, ids), expected, 1e-4)
        assert not re.search("all-gather|all-to-all|collective-permute", program.as_text())


@slow
def test_scoring_more_takes_no_more_memory_and_scoring_longer_in_proportion(tiny_model):
    def scratch(batch, steps):
        shapes = [jax.ShapeDtypeStruct((batch, n), np.int32) for n in (8, steps)]
        program = jax.jit(jb.score).lower(model, *shapes).compile()
        return program.memory_analysis().temp_size_in_bytes

    model = unbounded(tiny_model("llama"))
    assert scratch(3000, 128) < 3000 * 128 * tiny.VOCAB * 4 / 20, "a twentieth of the logits"
    assert scratch(1, 20000) < 11 * scratch(1, 2000)


@pytest.mark.parametrize(
    ("batch", "beams", "prompt", "limit"), [(8, 4, 1024, 1024), (2, 16, 9, 1000)]
)
def test_no_step_pays_for_more_than_three_times_its_keys(
    tiny_model, monkeypatch, batch, beams, prompt, limit
):
    slots = []

    def record(model, search, state):
        slots.append(state.cache.value.past.owned.shape[-1])
        return state

    monkeypatch.setattr(loop, "run", record)
    search = functools.partial(jb.beam_search, num_beams=beams, max_new_tokens=limit)
    jax.eval_shape(search, unbounded(tiny_model("llama")), np.zeros((batch, prompt), np.int32))
    assert slots[-1] == prompt + beams * limit
    # A stage is left only once it is full.
    assert all(old < new <= 3 * old for old, new in itertools.pairwise(slots))
