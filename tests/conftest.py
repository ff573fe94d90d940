import functools
import os

import pytest

# Tests compile hundreds of tiny programs, so compile time is all that counts.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # matters on a GPU
os.environ.setdefault("MPLBACKEND", "Agg")

os.environ.setdefault("XLA_FLAGS","--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1")
import jax

import jaxbeam as jb
from tests import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns the folder of a tiny checkpoint, by name."""
    return functools.cache(lambda name: tiny.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_model(checkpoint):
    return functools.cache(lambda name, **options: jb.models.load(checkpoint(name), **options))


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each program takes memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
