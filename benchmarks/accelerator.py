"""Runs the tests and then the side-by-side benchmark on the device that JAX finds.

The weights are random, and nothing is downloaded. Other arguments go to `python -m benchmarks`.
"""

import argparse
import os
import pathlib
import shlex
import subprocess
import sys

_FIND_DEVICE = "import jax; x = jax.devices(); print(x[0].platform, len(x), x[0].device_kind)"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Some tests start a second process.
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",  # The tests would otherwise not run what users do.
}


def python(*arguments, **options):
    """Runs Python in the checkout. This process never imports JAX, which would take the device."""
    root, environment = pathlib.Path(__file__).parents[1], os.environ | _ENVIRONMENT
    return subprocess.run([sys.executable, *arguments], cwd=root, env=environment, **options)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.accelerator", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--pytest", default="", help='more for pytest, as in --pytest="tests/core"')
    arguments, for_benchmark = parser.parse_known_args()

    found = python("-c", _FIND_DEVICE, stdout=subprocess.PIPE, text=True)
    if found.returncode:
        sys.exit("JAX could not open a device.")
    platform, count, kind = found.stdout.splitlines()[-1].split(maxsplit=2)
    device = f"{count} × {kind}" if platform != "cpu" else "the CPU, as JAX finds no accelerator"
    print(f"Running on {device}.", flush=True)

    # A TPU serves one process at a time. Later arguments override these.
    chosen = ["-m", "not download and not gpu_compile", *["-n0"] * (platform == "tpu")]
    dtype = "float32" if platform == "cpu" else "bfloat16"
    parts = {
        "tests": ["pytest", *chosen, *shlex.split(arguments.pytest)],
        "benchmark": ["benchmarks", "--random-weights", "--dtype", dtype, *for_benchmark],
    }
    # A failed test does not cancel the benchmark, since time on such a machine is scarce.
    codes = {name: python("-m", *command).returncode for name, command in parts.items()}
    outcomes = (f"the {name} {'FAILED' if code else 'succeeded'}" for name, code in codes.items())
    print(f"On {device}: {', and '.join(outcomes)}.")
    sys.exit(any(codes.values()))


if __name__ == "__main__":
    main()
