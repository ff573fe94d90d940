"""Compiles weights into the loop. XLA's CPU back end then packs them once, not in every step.

That takes seconds, and copies of the weights. So by default a loop first runs with its weights as
arguments, and is baked in the background once it is in steady use.
"""

import concurrent.futures
import contextvars
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from jaxbeam.core import machine
from jaxbeam.core.arrays import is_debugging
from jaxbeam.core.model import Model
from jaxbeam.engine import programs
from jaxbeam.engine.compilation import Program
from jaxbeam.engine.sharding import is_local
from jaxbeam.engine.tracing import ByIdentity, Traces
from jaxbeam.search.state import Search, State

# A loop is in steady use after this many steps in one batch, or when a later batch comes back to
# it after an eighth of them. A script that decodes one short text never bakes.
_STEADY_STEPS = 256
_LEAST_BYTES, _MOST_BYTES = 2**24, 2**30  # of one loop's weights; and of all baked loops' together
_MOST_LOOPS, _MOST_LOOPS_ASKED_FOR = 4, 8
_MOST_ROWS_IF_NARROW = 64  # With more, products of 8 or 16 bits spend little of their time packing.

_lock = threading.RLock()
_loops: dict[Hashable, "_Loop"] = {}  # those run least lately first
_background = concurrent.futures.ThreadPoolExecutor(1, "jaxbeam-baking")

# Recent JAX turns the large constants of a trace back into arguments, unless a global setting says
# otherwise. It leaves those alone that a primitive makes while it is lowered.
_embedded = core.Primitive("embedded")
_embedded.def_abstract_eval(lambda *, array: jax.typeof(array.value))
mlir.register_lowering(
    _embedded, lambda _, *, array: [mlir.ir_constant(np.asarray(array.value))], cacheable=False
)


class _Loop:
    """One program of the loop with one set of weights. It is forgotten with either of them."""

    def __init__(self, key: Hashable, parts: list[Any], size: int, first_user: object) -> None:
        self._watches = [weakref.ref(x, lambda _: _loops.pop(key, None)) for x in parts]
        self.size, self.first_user = size, first_user
        self.steps, self.steady_steps = 0, _STEADY_STEPS
        self.baking: concurrent.futures.Future[None] | None = None
        self.baked: Callable[..., Any] | None = None

    def is_steady(self, user: object) -> bool:
        return self.steps >= self.steady_steps // (1 if user is self.first_user else 8)

    def drop(self) -> None:
        """Lets the baked program go. It must run far longer to be baked again, so none thrash."""
        self.baking = self.baked = None
        self.steps, self.steady_steps = 0, 16 * self.steady_steps


class Runner:
    """Runs one batch's loop, with baked weights where they are ready.

    Args:
        model: Its `bake_weights` says whether to bake at once, never, or when that repays.
        traces: As for `Compiled`.
        is_ahead: The caller is preparing for later searches, so bake now whatever would gain.
    """

    def __init__(self, model: Model, traces: Traces, is_ahead: bool) -> None:
        self._model, self._traces, self._is_ahead, self._user = model, traces, is_ahead, object()
        self._weights: dict[int, Array] = {}
        if model.traits.bake_weights is not False and is_local(model):
            self._weights = _constants_of(model)
        self._size = sum(x.nbytes for x in self._weights.values())

    def run(
        self, search: Search, state: State, vacant: np.ndarray, pause: np.ndarray, is_ending: bool
    ) -> Any:
        """Calls `programs.run`. If the batch `is_ending`, its few steps are not worth a wait."""
        args = (self._model, search, state, vacant, pause)
        is_asked_for = bool(self._model.traits.bake_weights and self._weights)
        rows = state.history.shape[0] * state.history.shape[1]
        if is_debugging() or not (is_asked_for or self._would_gain(rows)):
            return programs.run(*args, traces=self._traces)

        def run(program: Program, *inputs: Any) -> Any:
            loop = self._find(program)
            if loop.baking is None and is_asked_for and not is_ending:
                self._bake(loop, program, inputs, is_asked_for=True)
            elif loop.baking is None and (self._is_ahead or loop.is_steady(self._user)):
                self._bake(loop, program, inputs, is_asked_for=False)
            if (baking := loop.baking) and self._is_ahead:
                baking.result()
            if baked := loop.baked:
                return baked(*inputs)
            # It comes back now and then, to see whether the baked program is ready.
            pause[0] = min(pause[0], _STEADY_STEPS // 4)
            outputs = program.jitted(*inputs)
            loop.steps += 1 if pause[0] == 1 else int(outputs[-1])  # A stream must not wait.
            return outputs

        return programs.run.with_program(run, args, self._traces)

    def _would_gain(self, rows: int) -> bool:
        if not (machine.packs_constants() and _LEAST_BYTES <= self._size <= _budget()):
            return False
        is_narrow = max(self._weights.values(), key=np.size).itemsize < 4
        return rows <= _MOST_ROWS_IF_NARROW if is_narrow else rows > 1

    def _find(self, program: Program) -> _Loop:
        parts = [program, *self._weights.values()]
        key = (tuple(map(id, parts)), _settings())
        with _lock:
            loop = _loops.pop(key, None) or _Loop(key, parts, self._size, self._user)
            _loops[key] = loop
        return loop

    def _bake(self, loop: _Loop, program: Program, inputs: Any, is_asked_for: bool) -> None:
        shapes = jax.tree.map(_like, inputs)
        compile_loop = functools.partial(_compile, program, shapes, self._weights)
        with _lock:
            _make_room(loop.size, is_asked_for)
            if not is_asked_for:
                # The context holds the traces of the caller's functions, which are not called again.
                task = (_bake_quietly, loop, compile_loop, _settings())
                loop.baking = _background.submit(contextvars.copy_context().run, *task)
                return
        loop.baked, loop.baking = compile_loop(), concurrent.futures.Future()
        loop.baking.set_result(None)


def _constants_of(model: Model) -> dict[int, Array]:
    """Returns the weights that `model` would bake, by their index among its leaves."""
    chosen: set[int] = set()
    model.with_constants(lambda x: chosen.add(id(x)) or x)  # type: ignore[func-returns-value]
    # A NumPy array could be changed afterwards.
    leaves = enumerate(jax.tree.leaves(model))
    return {i: x for i, x in leaves if id(x) in chosen and isinstance(x, jax.Array) and x.ndim > 1}


def _compile(program: Program, shapes: Any, weights: dict[int, Array]) -> Callable[..., Any]:
    def run_baked(model: Model, *args: Any) -> Any:
        leaves = jax.tree.leaves(model)
        arrays = {id(leaves[index]): ByIdentity(x) for index, x in weights.items()}

        def constant(x: Array) -> Array:
            return _embedded.bind(array=arrays[id(x)]) if id(x) in arrays else x

        return programs.run_loop(model.with_constants(constant), *args)

    return program.like(run_baked).jitted.lower(*shapes).compile()


def _bake_quietly(loop: _Loop, compile_loop: Callable[[], Any], settings: Hashable) -> None:
    """Nobody asked for this, so if it cannot be done, the loop goes on as it is."""
    # A setting made by `with` holds in the caller's thread only. And Python waits for this thread.
    if settings != _settings() or not threading.main_thread().is_alive():
        return
    try:
        from jax._src.config import persistent_cache_min_compile_time_secs

        # For this thread alone: the program holds the weights, and must not be stored on disk.
        with persistent_cache_min_compile_time_secs(float("inf")):
            baked = compile_loop()
    except Exception:
        logging.getLogger("jaxbeam").info("The weights could not be baked.", exc_info=True)
        return
    with _lock:
        loop.baked = baked if loop.baking else None


def _make_room(size: int, is_asked_for: bool) -> None:
    """Drops the baked loops that ran least lately, until one more of this `size` fits."""
    kept = [loop for loop in list(_loops.values()) if loop.baking]
    most, budget = (_MOST_LOOPS_ASKED_FOR, np.inf) if is_asked_for else (_MOST_LOOPS, _budget())
    while len(kept) >= most or size + sum(loop.size for loop in kept) > budget:
        kept.pop(0).drop()


def _budget() -> int:
    return min(_MOST_BYTES, machine.memory_bytes() // 16)


def _settings() -> Hashable:
    return repr(list(jax.config.values.values()))


def _like(x: Any) -> jax.ShapeDtypeStruct:
    """Describes an input, which may be gone by the time that its program is compiled."""
    kind = jax.typeof(x)
    sharding = x.sharding if getattr(x, "committed", False) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)
