"""Lets one computation take a form for GPUs, and another elsewhere.

A CPU pays for each entry that it touches. A GPU pays a few microseconds for each kernel, however
small, and more for each iteration of a loop, whose condition the host must read. So a form that
compares everything with everything, and joins its neighbours' kernel, can be best there.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from jax import lax

Out = TypeVar("Out")


def by_platform(*args: Any, gpu: Callable[..., Out], other: Callable[..., Out]) -> Out:
    """Calls one of two equivalent functions, chosen once it is known what the program runs on."""
    return lax.platform_dependent(*args, cuda=gpu, rocm=gpu, default=other)
