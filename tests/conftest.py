import functools
import gc
import os
from importlib import metadata

import pytest

# Tests compile hundreds of tiny programs, so compile time is all that counts.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
flags = "--xla_cpu_parallel_codegen_split_count=1"
if tuple(map(int, metadata.version("jaxlib").split(".")[:2])) <= (0, 10):
    flags += " --xla_cpu_use_fusion_emitters=false"  # Three times as fast. Later XLA refuses it.
os.environ.setdefault("XLA_FLAGS", flags)
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # matters on a GPU
os.environ.setdefault("MPLBACKEND", "Agg")
gc.set_threshold(200_000, 50, 100)  # Tracing makes many objects, and few cycles.

import jax  # noqa: E402

import jaxbeam as jb  # noqa: E402
from tests import tiny  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--gpu-forms", action="store_true", help="run a GPU's forms on any device")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_compile: compiles for H100s, and runs nothing")
    config.addinivalue_line("markers", "cpu_program: describes the program that a CPU is given")
    if config.getoption("--gpu-forms"):
        config.add_cleanup(_choose_forms("cuda").undo)


def pytest_runtest_setup(item):
    is_for_cpu = jax.default_backend() == "cpu" and not item.config.getoption("--gpu-forms")
    if item.get_closest_marker("cpu_program") and not is_for_cpu:
        pytest.skip("another device's program differs")


def _choose_forms(platform):
    """Has code that depends on the platform take the form for this one, whatever it runs on."""

    def choose(*args, default=None, **forms):
        return forms.get(platform, default)(*args)

    patch = pytest.MonkeyPatch()
    patch.setattr(jax.lax, "platform_dependent", choose)
    return patch


@pytest.fixture(params=["cpu", "cuda"])
def each_form(request):
    """Runs a test with the forms for a CPU, and then with those for a GPU."""
    patch = _choose_forms(request.param)
    jax.clear_caches()
    yield request.param
    patch.undo()
    jax.clear_caches()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Returns the folder of a tiny checkpoint, by name."""
    return functools.cache(lambda name: tiny.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tiny_model(checkpoint):
    return functools.cache(lambda name, **options: jb.models.load(checkpoint(name), **options))


@pytest.fixture(scope="session")
def _all_compiled():
    names = []

    def listen(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return names


@pytest.fixture
def compiled(_all_compiled):
    """The names of the programs that XLA compiles from now on."""
    jax.jit(lambda: 0)()
    assert _all_compiled, "compilations are not being seen"
    _all_compiled.clear()
    return _all_compiled


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each program takes memory mappings, of which a process may have only so many."""
    yield
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            if sum(1 for _ in maps) > 30_000:
                jax.clear_caches()
                gc.collect()
