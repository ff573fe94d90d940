"""Compiles weights into the loop. XLA's CPU back end then packs them once, not in every step.

That takes seconds, and copies of the weights. So by default a loop first runs with its weights as
arguments, and is baked in the background once it has run for about as long as that would take.
"""

import concurrent.futures
import contextlib
import contextvars
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core
from jax.interpreters import mlir

from jaxbeam.core import checks, machine
from jaxbeam.core.arrays import is_debugging
from jaxbeam.core.model import Model
from jaxbeam.engine import programs
from jaxbeam.engine.compilation import Program
from jaxbeam.engine.sharding import is_local
from jaxbeam.engine.tracing import ByIdentity, Traces, as_key
from jaxbeam.search.state import Search, State

# Baking takes about as long as packing the weights in this many steps, whatever their size.
_STEADY_STEPS = 320
_STEPS_BETWEEN_LOOKS = 64  # for the baked program, while the plain one runs
_LEAST_BYTES, _MOST_BYTES = 2**24, 2**30  # of one loop's weights; and of all baked loops' together
_MOST_LOOPS, _MOST_LOOPS_ASKED_FOR = 4, 8

_lock = threading.RLock()
_loops: dict[Hashable, "_Loop"] = {}  # those run least lately first
_background = concurrent.futures.ThreadPoolExecutor(1, "jaxbeam-queue")

# Recent JAX turns the large constants of a trace back into arguments, unless a global setting says
# otherwise. It leaves those alone that a primitive makes while it is lowered.
# JAX's caches keep its parameters, so `array` is a weak reference, in a `ByIdentity`.
_embedded = core.Primitive("embedded")
_embedded.def_abstract_eval(
    lambda *, array, dtype: jax.core.ShapedArray(array.value().shape, dtype)
)
mlir.register_lowering(
    _embedded,
    lambda _, *, array, dtype: [mlir.ir_constant(np.asarray(array.value(), dtype))],
    cacheable=False,
)


class _Constant(NamedTuple):
    array: Array
    dtype: np.dtype


_Weights = dict[int, _Constant]  # by their index among the model's leaves


class _Loop:
    """One program of the loop with one set of weights. It is forgotten with either of them."""

    def __init__(self, key: Hashable, parts: list[Any], size: int) -> None:
        self._watches = [weakref.ref(x, lambda _: _loops.pop(key, None)) for x in parts]
        self.size, self.steps, self.steady_steps = size, 0, _STEADY_STEPS
        self.is_kept = False  # It has its share of memory, and is baked or on its way to be.
        self.baked: Callable[..., Any] | None = None

    @property
    def is_due(self) -> bool:
        return not self.is_kept and self.steps >= self.steady_steps

    def drop(self) -> None:
        """Lets the baked program go. It must run far longer to be baked again, so none thrash."""
        self.is_kept, self.baked = False, None
        self.steps, self.steady_steps = 0, 16 * self.steady_steps


class Runner:
    """Runs one batch's loop, with baked weights where they are ready.

    Args:
        model: Its `bake_weights` says whether to bake at once, never, or when that repays.
        traces: As for `Compiled`.
        prepares: The caller is preparing for later searches, so bake now whatever would gain.
    """

    def __init__(self, model: Model, traces: Traces, prepares: bool) -> None:
        self._model, self._traces, self._prepares = model, traces, prepares
        self._may_bake = model.traits.bake_weights is not False and is_local(model)
        self._weights: dict[int, _Weights] = {}  # by the number of rows

    def run(
        self, search: Search, state: State, vacant: np.ndarray, pause: np.ndarray, is_ending: bool
    ) -> Any:
        """Calls `programs.run`. If the batch `is_ending`, its few steps are not worth a wait."""
        args = (self._model, search, state, vacant, pause)
        rows = state.history.shape[0] * state.history.shape[1]
        if rows not in self._weights:
            self._weights[rows] = _constants_of(self._model, rows) if self._may_bake else {}
        weights = self._weights[rows]
        is_asked_for = bool(self._model.traits.bake_weights and weights)
        if is_debugging() or not (is_asked_for or _would_gain(weights, rows)):
            return programs.run(*args, traces=self._traces)

        def run(program: Program, *inputs: Any) -> Any:
            loop = _find(program, weights)
            may_wait = (is_asked_for or self._prepares) and not is_ending
            if loop.baked is None and (may_wait or loop.is_due):
                plain, shapes = program.jitted.trace(*inputs), jax.tree.map(_like, inputs)
                compile_loop = functools.partial(
                    _compile, program, plain, shapes, weights, self._model, rows
                )
                _bake(loop, compile_loop, may_wait, is_asked_for)
            if baked := loop.baked:
                return baked(*inputs)
            pause[0] = min(pause[0], _STEPS_BETWEEN_LOOKS)
            outputs = program.jitted(*inputs)
            loop.steps += 1 if pause[0] == 1 else int(outputs[-1])  # A stream must not wait.
            return outputs

        return programs.run.with_program(run, args, self._traces)


def _find(program: Program, weights: _Weights) -> _Loop:
    parts = [program, *(x.array for x in weights.values())]
    key = (tuple(map(id, parts)), tuple(weights), _settings())
    with _lock:
        known = _loops.pop(key, None)
        loop = _loops[key] = known or _Loop(key, parts, _bytes(weights))
    return loop


def _constants_of(model: Model, rows: int) -> _Weights:
    """Returns the matrices that `model` would bake. NumPy's are left out: they could change."""
    dtypes: dict[int, Any] = {}

    def note(x: Any, dtype: Any = None) -> Any:
        if isinstance(x, jax.Array) and x.ndim > 1 and not (checks.is_key(x) or x.weak_type):
            dtypes[id(x)] = np.dtype(dtype or x.dtype)
        return x

    model.with_constants(note, rows)
    leaves = enumerate(jax.tree.leaves(model))
    return {index: _Constant(x, dtypes[id(x)]) for index, x in leaves if id(x) in dtypes}


def _bytes(weights: _Weights) -> int:
    return sum({id(x.array): x.array.size * x.dtype.itemsize for x in weights.values()}.values())


def _would_gain(weights: _Weights, rows: int) -> bool:
    if not (machine.packs_constants() and _LEAST_BYTES <= _bytes(weights) <= _budget()):
        return False
    # One row of float32 is multiplied without packing.
    return rows > 1 or any(x.dtype != np.float32 for x in weights.values())


def _bake(loop: _Loop, compile_loop: Callable[[], Any], may_wait: bool, is_asked_for: bool) -> None:
    with _lock:
        loop.is_kept = False
        _make_room(loop.size, is_asked_for)
        loop.is_kept = True
    # The context holds the traces of the caller's functions, which are not called again.
    task = functools.partial(
        contextvars.copy_context().run, _bake_quietly, loop, compile_loop, _settings()
    )
    with contextlib.suppress(RuntimeError):  # Python is ending, and starts no more threads.
        if may_wait:
            _in_new_thread(task)
        else:
            _background.submit(_in_new_thread, task)
    if may_wait and is_asked_for and loop.baked is None:
        loop.baked = compile_loop()


def _in_new_thread(task: Callable[[], None]) -> None:
    """JAX keeps the constants that a thread has lowered for as long as that thread lives."""
    with concurrent.futures.ThreadPoolExecutor(1, "jaxbeam-baking") as thread:
        thread.submit(task).result()


def _bake_quietly(loop: _Loop, compile_loop: Callable[[], Any], settings: Hashable) -> None:
    """If this cannot be done, the loop goes on as it is."""
    if settings != _settings():  # One made by `with` holds in the caller's thread only.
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
        loop.baked = baked if loop.is_kept else None


def _compile(
    program: Program, plain: Any, shapes: Any, weights: _Weights, model: Model, rows: int
) -> Callable[..., Any]:
    """Compiles the traced program `plain` with constant weights. It takes the same inputs."""

    def replay(constants: Any, leaves: list[Array], *rest: Any) -> Any:
        leaves = [_embed(weights[i].array) if i in weights else x for i, x in enumerate(leaves)]
        outputs = core.jaxpr_as_fun(plain.jaxpr)(*jax.tree.leaves((constants, leaves, rest)))
        return jax.tree.unflatten(jax.tree.structure(plain.out_info), outputs)

    def rewrite(model: Model, *args: Any) -> Any:
        leaves = jax.tree.leaves(model)
        known = {id(leaves[index]): x for index, x in weights.items()}

        def constant(x: Array, dtype: Any = None) -> Array:
            return _embed(*known[id(x)]) if id(x) in known else x

        return programs.run_loop(model.with_constants(constant, rows), *args)

    # A model that computes differently with constants must be traced again. That is safe only if
    # all the code in the loop still does what it did, in this thread too.
    forms: Any = [
        jax.tree.structure(x) for x in (model, model.with_constants(lambda x, *_: x, rows))
    ]
    if forms[0] != forms[1] or any(x.dtype != x.array.dtype for x in weights.values()):
        again = program.like(programs.run_loop).jitted.trace(*shapes)
        if as_key(again.jaxpr) == as_key(plain.jaxpr):
            return program.like(rewrite).jitted.lower(*shapes).compile()
    return jax.jit(replay, donate_argnums=program.donated).lower(*shapes).compile()


def _embed(array: Array, dtype: Any = None) -> Array:
    return _embedded.bind(array=ByIdentity(weakref.ref(array)), dtype=dtype or array.dtype)


def _make_room(size: int, is_asked_for: bool) -> None:
    """Drops the baked loops that ran least lately, until one more of this `size` fits."""
    kept = [loop for loop in list(_loops.values()) if loop.is_kept]
    most, budget = (_MOST_LOOPS_ASKED_FOR, np.inf) if is_asked_for else (_MOST_LOOPS, _budget())
    while len(kept) >= most or size + sum(loop.size for loop in kept) > budget:
        kept.pop(0).drop()


def _budget() -> int:
    return min(_MOST_BYTES, machine.memory_bytes() // 16)


def _settings() -> Hashable:
    return repr((list(jax.config.values.values()), jax.sharding.get_abstract_mesh()))


def _like(x: Any) -> jax.ShapeDtypeStruct:
    """Describes an input, which may be gone by the time that its program is compiled."""
    kind = jax.typeof(x)
    sharding = x.sharding if getattr(x, "committed", False) else None
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)
