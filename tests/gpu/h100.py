"""Compiles the programs that users get for H100s, on a machine that has none. Nothing is run.

    model = shapes.llama(layers=2)
    start, run = h100.engine(jb.beam_search, model, prompts, max_new_tokens=64)
    whole = h100.traced(jb.beam_search, model, prompts, max_new_tokens=64)
    len(run().step.kernels), start().scratch_bytes, whole.step.collectives

Arguments may be arrays or `jax.ShapeDtypeStruct`s. Those with a sharding on `mesh(...)` keep it,
and the others are repeated on each device of that mesh, or put on one H100 if there is none.

A test that imports this is skipped without jax-cuda12-plugin and nvidia-cuda-nvcc-cu12.
"""

import contextlib
import functools
import math
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbeam.core import machine
from jaxbeam.engine.compilation import Compiled
from jaxbeam.engine.scheduler import Scheduler
from jaxbeam.search import loop
from tests.gpu.hlo import LOOP, Program

pytest.importorskip("jax", minversion="0.12.2")  # Earlier compilers fuse less.
pytest.importorskip("jax_plugins.xla_cuda12")
_COMPILER = pytest.importorskip("nvidia.cuda_nvcc")

MEMORY = 84942979072
# The figures that XLA lists for an H100 SXM.
_CARD = f"""
gpu_device_info {{
  name: "NVIDIA H100 80GB HBM3" device_memory_size: {MEMORY} device_address_bits: 64
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "12.8.0" compile_time_toolkit_version: "12.8.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 8 minor: 9 patch: 4 }}
"""
OPTIONS = {
    "xla_gpu_autotune_level": 0,  # That needs the card.
    "xla_gpu_cuda_data_dir": _COMPILER.__path__[0],
}


@functools.cache
def devices():
    """Returns four H100s, which can be compiled for but hold no data."""
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_CARD, topology="1x1x4"
    ).devices


def mesh(**sizes):
    """Returns a mesh with automatic axes, such as `mesh(data=2, model=2)`."""
    shape = tuple(sizes.values())
    return Mesh(np.reshape(devices()[: math.prod(shape)], shape), tuple(sizes))


@contextlib.contextmanager
def as_default():
    """Has the host choose sizes and layouts as it does beside an H100, with JAX's own settings."""
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(machine, "memory_bytes", return_value=MEMORY * 3 // 4),
        mock.patch.object(loop, "run", jax.named_scope(LOOP)(loop.run)),
        jax.default_matmul_precision(None),
    ):
        yield


def compiled(jitted, *args):
    """Returns the `Program` of a function under `jax.jit`."""
    with as_default():
        return Program(jitted.lower(*_placed(args)).compile(OPTIONS))


def traced(search, model, prompts, source=None, **keywords):
    """Returns the one `Program` that `search`, or `jb.score`, is inside `jit`."""

    def call(model, prompts, source):
        return search(model, prompts, source=source, **keywords)

    return compiled(jax.jit(call), model, prompts, source)


def engine(search, model, prompts, **keywords):
    """Returns functions that compile the two programs with which the host runs a search.

    The first reads the prompts, and the second is the loop. An `Engine` runs the same two.
    """
    lowered, shapes = {}, Compiled.shapes

    def lower(program, *inputs):
        lowered[program.jitted.__name__] = program.jitted.lower(*_placed(inputs))

    def lowering(self, *args, traces=None):
        self.with_program(lower, args, traces)
        return shapes(self, *args, traces=traces)

    # The scheduler traces each call's first programs before it accepts the call.
    with as_default(), mock.patch.object(Compiled, "shapes", lowering):
        Scheduler(streams=True).submit(search.read(model, prompts, **keywords))
    return [
        functools.cache(lambda name=name: Program(lowered[name].compile(OPTIONS)))
        for name in ("start", "run_loop")
    ]


def _placed(tree):
    def mesh_of(x):
        found = getattr(getattr(x, "sharding", None), "mesh", None)
        return found if isinstance(found, Mesh) else None

    shared = next(filter(None, map(mesh_of, jax.tree.leaves(tree))), mesh(alone=1))
    default = NamedSharding(shared, PartitionSpec())

    def place(x):
        form = jax.eval_shape(lambda x: x, x)
        return x if mesh_of(x) else jax.ShapeDtypeStruct(form.shape, form.dtype, sharding=default)

    return jax.tree.map(place, tree)
