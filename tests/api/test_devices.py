"""Meshes, processes and export. The CPU is split into four devices."""

import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxbeam as jb
from tests.tables import Table, assert_same

pytestmark = pytest.mark.slow

IDS = np.random.default_rng(0).integers(2, 7, (4, 5), dtype=np.int32)
MASK = np.arange(5) < np.array([[5], [1], [3], [4]])
COLLECTIVE = re.compile(
    r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)


def beam_search(model, ids, mask):
    chain = [jb.processors.repetition_penalty(1.2)]
    # Long enough that the cache grows on the way.
    return jb.beam_search(model, ids, prompt_mask=mask, max_new_tokens=60, processors=chain)


def sample(model, ids, mask, num_decodes=2):
    chain = [jb.processors.top_k(20), jb.processors.top_p(0.9)]
    return jb.sample(
        model,
        ids,
        prompt_mask=mask,
        max_new_tokens=4,
        num_decodes=num_decodes,
        prng_key=jax.random.key(0),
        processors=chain,
    )


def sample_in_partitions(model, ids, mask):
    return sample(model, ids, mask, num_decodes=16)


def mesh(kind, **sizes):
    return jax.make_mesh(
        tuple(sizes.values()),
        tuple(sizes),
        axis_types=(kind,) * len(sizes),
        devices=jax.devices("cpu")[: np.prod(list(sizes.values()))],
    )


def shard(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("name", "search"),
    [("gpt2", beam_search), ("t5", beam_search), ("gpt2", sample), ("gpt2", sample_in_partitions)],
)
def test_with_the_batch_sharded_no_cache_or_logits_cross_devices(tiny_model, kind, name, search):
    model, devices = tiny_model(name), mesh(kind, data=4)
    inputs = (shard(model, devices), *shard((IDS, MASK), devices, "data"))
    with jax.set_mesh(devices):
        program = jax.jit(search).lower(*inputs).compile()
        result = program(*inputs)
    assert_same(result, search(model, IDS, MASK), 1e-4)
    assert result.tokens.sharding.shard_shape(result.tokens.shape)[0] == 1
    moved = [
        shape
        for types in COLLECTIVE.findall(program.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", types)
    ]
    assert moved, "the loop's condition is one number that all devices share"
    assert max(np.prod(list(map(int, filter(None, shape.split(","))))) for shape in moved) <= len(
        IDS
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_with_weights_and_vocabulary_sharded_outside_jit(tiny_model, kind):
    model, devices = tiny_model("llama"), mesh(kind, data=2, model=2)
    sharded = jax.tree.map(lambda x: shard(x, devices, *[None, "model"][: x.ndim]), model)
    ids, mask = shard((IDS, MASK), devices, "data")
    expected = beam_search(model, IDS, MASK)
    assert_same(beam_search(sharded, ids, mask), expected, 1e-4)
    assert_same(jb.score(sharded, ids, ids), jb.score(model, IDS, IDS), 1e-4)
    *_, last = jb.greedy.stream(sharded, ids, max_new_tokens=3)
    assert_same(last.result, jb.greedy(model, IDS, max_new_tokens=3), 1e-4)


def test_inside_shard_map(tiny_model):
    def with_closure(tables, ids, mask):
        return beam_search(tables.replace(cache=Table.random().cache([0] * len(ids))), ids, mask)

    for model, search in [
        (tiny_model("gpt2"), beam_search),
        (tiny_model("t5"), sample),
        (Table.random().model(eos_id=1), with_closure),
    ]:
        mapped = jax.shard_map(
            search,
            mesh=mesh(AxisType.Auto, data=2),
            in_specs=(P(), P("data"), P("data")),
            out_specs=P("data"),
        )
        assert_same(jax.jit(mapped)(model, IDS, MASK), search(model, IDS, MASK), 1e-4)


def test_a_callback_under_shard_map_names_the_callers_examples():
    events, table = [], Table.random()

    def search(ids):
        model = table.model(len(ids))
        return jb.greedy(model, ids, max_new_tokens=2, callback=lambda x: events.append(x)).tokens

    specs = {"mesh": mesh(AxisType.Auto, data=2), "in_specs": P("data"), "out_specs": P("data")}
    tokens = jax.jit(jax.shard_map(search, **specs))(IDS).tolist()
    assert sorted((x.example, x.step, x.token) for x in events) == [
        (b, step, tokens[b][0][step]) for b in range(4) for step in range(2)
    ]
    with pytest.raises(ValueError, match="callback needs prompts that are split"):
        jax.jit(jax.shard_map(search, **specs, check_vma=False))(IDS)


def test_the_axlearn_interface_under_explicit_axes():
    def decode(inputs, cache):
        step = Table.random().model().tokens_to_scores
        return jb.beam_search_decode(
            inputs=inputs,
            time_step=0 * inputs[:, 0],
            cache=cache,
            tokens_to_scores=step,
            eos_id=1,
            num_decodes=2,
            max_decode_len=8,
        )

    inputs = (IDS * MASK, Table.random().cache([0, 1, 2, 3]))
    assert_same(decode(*shard(inputs, mesh(AxisType.Explicit, data=4), "data")), decode(*inputs))


def run_as_one_of_two_processes(port, index, folder):
    from jax.experimental import multihost_utils

    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        2,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"127.0.0.1:{port}",
    )
    model, devices = jb.models.load(folder), mesh(AxisType.Auto, data=2)
    sharding, own = NamedSharding(devices, P("data")), slice(2 * index, 2 * index + 2)
    ids, mask = (jax.make_array_from_process_local_data(sharding, x[own]) for x in (IDS, MASK))
    result = multihost_utils.process_allgather(
        beam_search(jax.device_get(model), ids, mask), tiled=True
    )
    assert_same(result, beam_search(model, IDS, MASK), 1e-4)


def test_across_two_processes(checkpoint):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    code = (
        "from tests.api.test_devices import run_as_one_of_two_processes as run; run({}, {}, {!r})"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", code.format(port, index, str(checkpoint("gpt2")))],
            env=environment,
        )
        for index in range(2)
    ]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_an_exported_decoder_runs_after_a_round_trip_to_bytes(tiny_model):
    model = tiny_model("t5")
    decoder = jax.jit(
        lambda params, ids, mask: beam_search(model.replace(params=params), ids, mask)
    )
    stored = jax.export.export(decoder, platforms=["cpu", "cuda", "tpu"])(
        model.params, IDS, MASK
    ).serialize()
    assert_same(
        jax.export.deserialize(stored).call(model.params, IDS, MASK),
        beam_search(model, IDS, MASK),
        1e-4,
    )


def axlearn_arguments(ids):
    model = Table.random().model(4)
    return {
        "inputs": ids,
        "time_step": 0 * ids[:, 0],
        "cache": model.cache,
        "tokens_to_scores": model.tokens_to_scores,
        "num_decodes": 2,
    }


@pytest.mark.parametrize(
    "entry_point",
    [
        lambda model, ids: beam_search(model, ids, ids > 2),
        lambda model, ids: sample(model, ids, ids > 2),
        lambda model, ids: jb.score(model, ids, ids),
        lambda model, ids: jb.beam_step(
            ids, 1.0 * ids, ids[..., None] * np.ones(3), num_beams=2, eos_id=0
        ),
        lambda model, ids: jb.backtrack(ids[None], ids[None] % 5),
        lambda model, ids: jb.beam_search_decode(**axlearn_arguments(ids), eos_id=1),
        lambda model, ids: jb.sample_decode(
            **axlearn_arguments(ids),
            prng_key=jax.random.key(0),
            stop_decoding_condition=jb.axlearn.decoding.StopOnSubsequence(1),
        ),
    ],
)
def test_lowers_for_accelerators(tiny_model, entry_point):
    model = tiny_model("llama", dtype="int8")
    exported = jax.export.export(
        jax.jit(lambda ids: jax.tree.leaves(entry_point(model, ids))), platforms=["cuda", "tpu"]
    )(IDS)
    assert "callback" not in exported.mlir_module()
