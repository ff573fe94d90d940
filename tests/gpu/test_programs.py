"""Holds whole models' programs, compiled for H100s, to the bounds that docs/devices.md states."""

import functools
import json

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct
from jax.sharding import NamedSharding, PartitionSpec

import jaxbeam as jb
from tests.gpu import h100, shapes

pytestmark = pytest.mark.gpu_compile

MB, LAYERS, BATCH = 2**20, 2, 8


def inputs(name):
    """Returns a model, its prompts and source, and the search's keywords."""
    if name == "llama":
        prompts = np.full((BATCH, 1024), 2, np.int32)
        return shapes.llama(LAYERS), prompts, None, {"num_beams": 4, "max_new_tokens": 128}
    prompts, features = np.full((BATCH, 4), 2, np.int32), np.zeros((BATCH, 128, 3000), np.float32)
    return shapes.whisper(LAYERS), prompts, features, {"num_beams": 5, "max_new_tokens": 32}


@functools.cache
def on_host(name):
    model, prompts, source, keywords = inputs(name)
    return h100.engine(jb.beam_search, model, prompts, source=source, **keywords)


@functools.cache
def in_jit(name):
    *arguments, keywords = inputs(name)
    return h100.traced(jb.beam_search, *arguments, **keywords)


def assert_moves_no_keys(step):
    """Keys and values are the only arrays of 16 bits that a step writes in place."""
    keys = {x.size for x in step.kernels if x.types[0] == "bf16" and step.is_in_place(x)}
    assert keys
    assert [x.name for size in keys for x in step.copies(size, "bf16")] == []


@pytest.mark.parametrize(("name", "start_mb", "run_mb"), [("llama", 160, 32), ("whisper", 352, 8)])
def test_the_hosts_programs_take_little_scratch_memory(name, start_mb, run_mb):
    start, run = on_host(name)
    assert start().scratch_bytes < start_mb * MB
    assert run().scratch_bytes < run_mb * MB


@pytest.mark.parametrize(("name", "kernels"), [("llama", 88), ("whisper", 96)])
def test_a_step_over_pages(name, kernels):
    step = on_host(name)[1]().step
    assert_moves_no_keys(step)
    assert len(step.kernels) <= kernels
    assert not step.loops


@pytest.mark.parametrize(("name", "kernels", "mb"), [("llama", 64, 1500), ("whisper", 70, 700)])
def test_a_step_inside_jit(name, kernels, mb):
    program = in_jit(name)
    assert program.scratch_bytes < mb * MB
    assert program.steps
    for step in program.steps:
        assert_moves_no_keys(step)
        assert len(step.kernels) <= kernels
        assert not step.loops


@pytest.mark.parametrize("name", ["llama", "whisper"])
def test_four_cards_that_share_a_batch_exchange_only_the_loops_condition(name):
    model, *batch, keywords = inputs(name)
    mesh = h100.mesh(data=4)
    by_example = NamedSharding(mesh, PartitionSpec("data"))
    batch = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=by_example), batch)
    with jax.set_mesh(mesh):
        program = h100.traced(jb.beam_search, model, *batch, **keywords)
    assert program.scratch_bytes < in_jit(name).scratch_bytes / 3
    assert program.steps
    for step in program.steps:
        assert step.collectives.keys() == {"all-reduce"}
        assert sum(step.collectives["all-reduce"]) <= 2
        assert_moves_no_keys(step)


def test_scoring_takes_memory_in_proportion_to_the_length_alone():
    def scratch(batch, steps):
        ids = [ShapeDtypeStruct((batch, size), np.int32) for size in (8, steps)]
        return h100.compiled(jax.jit(jb.score), shapes.llama(LAYERS), *ids).scratch_bytes

    assert scratch(300, 128) < 640 * MB, "its logits are 18,800 MB"
    assert scratch(1, 32768) < 2200 * MB, "its logits are 16,000 MB"


def test_the_shapes_are_those_that_loading_gives(checkpoint):
    folder = checkpoint("llama")
    config = json.loads((folder / "config.json").read_text())
    with h100.as_default():
        loaded = jax.eval_shape(lambda x: x, jb.models.load(folder, "bfloat16"))
    assert jax.tree.flatten(shapes.model(config, "bfloat16")) == jax.tree.flatten(loaded)
