"""Lets one computation take a form for GPUs, and another elsewhere.

A CPU pays for each entry that it touches. A GPU pays a few microseconds for each kernel, however
small, and more for each iteration of a loop, whose condition the host must read. So a form that
compares everything with everything, and joins its neighbours' kernel, can be best there.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

Out = TypeVar("Out")


def by_platform(*args: Any, gpu: Callable[..., Out], other: Callable[..., Out]) -> Out:
    """Calls one of two equivalent functions, chosen once it is known what the program runs on."""
    return lax.platform_dependent(*args, cuda=gpu, rocm=gpu, default=other)


def computed_now(tree: Out) -> Out:
    """Returns `tree`. A GPU writes it out, so that no later kernel derives it from older values.

    If one did, a loop could not overwrite those values in place, and would copy each in turn.
    """
    keep = functools.partial(jax.tree.map, lax.optimization_barrier)
    return by_platform(tree, gpu=keep, other=lambda tree: tree)
