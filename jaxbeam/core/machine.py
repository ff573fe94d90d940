"""Facts about the machine that decide how weights and caches are best kept."""

import functools
import os
import pathlib

import jax

_ASSUMED_MEMORY = 2**33  # where the system does not say


def memory_bytes() -> int:
    """Returns the memory of the default device. For a CPU, a container's limit counts."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    if not hasattr(os, "sysconf"):
        return _ASSUMED_MEMORY
    limits = map(
        _system_file, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
    )
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(x) for x in limits if x.strip().isdigit())])


def packs_constants() -> bool:
    """Says whether products run on XLA's newer CPU kernels, which pack constant weights once."""
    return jax.default_backend() == "cpu" and jax.__version_info__ >= (0, 12)


def multiplies_bfloat16() -> bool:
    """Says whether a bfloat16 product takes about half the time of a float32 one, or less."""
    if jax.default_backend() != "cpu":
        return True
    return packs_constants() and "avx512_bf16" in _system_file("/proc/cpuinfo")


@functools.cache
def thrifty_options() -> dict[str, bool] | None:
    """Returns the compiler options with which a program reuses its scratch memory, if any.

    By default XLA's CPU back end keeps buffers apart so that operations may overlap. Large ones use
    all cores anyway, and then wait for the system to hand out the fresh pages.
    """
    options = {"xla_cpu_enable_concurrency_optimized_scheduler": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go.
        return None
    return options


@functools.cache
def _system_file(path: str) -> str:
    return pathlib.Path(path).read_text() if os.access(path, os.R_OK) else ""
