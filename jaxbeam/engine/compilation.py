"""`jax.jit` for the loop's parts: it never runs a stale program, and lets old programs go."""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import jax
from jax.extend import core

from jaxbeam.core import machine
from jaxbeam.core.arrays import as_arrays, is_debugging
from jaxbeam.core.functions import Opaque, has_opaque, is_opaque, is_probing
from jaxbeam.engine.tracing import Signature, Trace, Traces

Out = TypeVar("Out")
_Use = tuple[int, Signature]  # Which of the arguments' functions a program calls, and on what.
_Tracer = Callable[[_Use], Trace]

_MOST_FORMS, _MOST_VARIANTS = 32, 8
# Programs reach their callers' functions through this, and so never keep one alive.
_tracer: contextvars.ContextVar[_Tracer] = contextvars.ContextVar("tracer")


class Compiled(Generic[Out]):
    """A function that is compiled for each form of its arguments, keeping the latest few.

    Arguments may hold `Opaque` functions. Those are traced again on each call, unless they are in
    the given `traces`. A program is reused only if they still compute what it was compiled for.
    One that `is_thrifty` takes the least scratch memory, and cannot be called inside `jit`.
    """

    def __init__(
        self, fn: Callable[..., Out], donate: tuple[int, ...] = (), is_thrifty: bool = False
    ) -> None:
        self._fn, self._donate, self._is_thrifty = fn, donate, is_thrifty

        @functools.lru_cache(_MOST_FORMS)
        def variants(form: Hashable) -> collections.deque[Program]:
            return collections.deque(maxlen=_MOST_VARIANTS)

        self._variants = variants

    def __call__(self, *args: Any, traces: Traces | None = None) -> Out:
        if is_debugging():
            return self._fn(*as_arrays(args))
        if is_transformed() and has_opaque(args):
            # What the functions capture may be traced, and must not outlive this call.
            return jax.jit(lambda *args: self._fn(*args))(*args)
        return self.with_program(lambda program, *inputs: program.jitted(*inputs), args, traces)

    def shapes(self, *args: Any, traces: Traces | None = None) -> Out:
        """Traces the call without compiling it, and returns the shapes of its outputs."""
        return self.with_program(Program.shapes, args, traces)

    def with_program(self, action: Callable[..., Out], args: Any, traces: Traces | None) -> Out:
        """Returns `action(program, *inputs)` for the program that suits `args`."""
        arrays, structures = zip(*(jax.tree.flatten(x, is_opaque) for x in args), strict=True)
        leaves = [x for part in arrays for x in part]
        functions = [x.fn for x in leaves if type(x) is Opaque]
        if functions:
            arrays = tuple([None if is_opaque(x) else x for x in part] for part in arrays)
        # Shapes are in the key, because one `jit` would keep a program for each of them for good.
        types: Any = tuple((x.shape, x.dtype) if hasattr(x, "shape") else type(x) for x in leaves)
        variants, known = self._variants((structures, types)), traces or Traces()

        def trace(use: _Use) -> Trace:
            return known.get(functions[use[0]], use[1])

        token = _tracer.set(trace)
        try:
            program = next((program for program in list(variants) if program.fits(trace)), None)
            if program is None:
                options = machine.thrifty_options() if self._is_thrifty else None
                program = Program(self._fn, structures, self._donate, options)
                if functions:
                    program.find_uses(arrays)
                variants.appendleft(program)
            return action(program, program.constants(trace), *arrays)
        finally:
            _tracer.reset(token)


class Program:
    """One `jit`, and the fingerprint of each use that it makes of a function."""

    def __init__(
        self, fn: Callable[..., Any], structures: Any, donate: tuple[int, ...], options: Any
    ) -> None:
        uses: dict[_Use, Hashable] = {}

        def on_leaves(constants: dict[int, list[Any]], *arrays: list[Any]) -> Any:
            def replay(index: int, /, *args: Any, **kwargs: Any) -> Any:
                signature, inputs = Signature.of(args, kwargs)
                trace = _tracer.get()((index, signature))
                if is_probing.get():
                    return trace(trace.constants, inputs)
                uses.setdefault((index, signature), trace.fingerprint)
                number = list(uses).index((index, signature))
                return trace(constants.get(number, trace.constants), inputs)

            stand_ins = (Opaque(functools.partial(replay, index)) for index in range(2**31))
            leaves = [[next(stand_ins) if x is None else x for x in part] for part in arrays]
            return fn(*map(jax.tree.unflatten, structures, leaves))

        on_leaves.__name__ = fn.__name__
        self.donated = [index + 1 for index in donate]
        self.jitted: Any = jax.jit(on_leaves, donate_argnums=self.donated, compiler_options=options)
        self._shapes: Any = None
        self._uses, self._form = uses, (structures, donate, options)

    def like(self, fn: Callable[..., Any]) -> "Program":
        """Returns a program of the same inputs. `fn` must use their functions in the same way."""
        return Program(fn, *self._form)

    def find_uses(self, arrays: Any) -> None:
        """Traces the program, to learn which captured arrays it must be given."""
        self.jitted.trace({}, *arrays)
        if self.constants(_tracer.get()):
            self.jitted.clear_cache()  # That trace has them built in.

    def shapes(self, *inputs: Any) -> Any:
        if self._shapes is None:
            self._shapes = self.jitted.eval_shape(*inputs)
        return self._shapes

    def fits(self, trace: _Tracer) -> bool:
        # In order, because what one function returns may shape the next one's arguments.
        return all(trace(use).fingerprint == known for use, known in list(self._uses.items()))

    def constants(self, trace: _Tracer) -> dict[int, list[Any]]:
        captured = (trace(use).constants for use in list(self._uses))
        return {number: arrays for number, arrays in enumerate(captured) if arrays}


def loop_mode(loop: str) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which searches run as `loop` says."""
    return jax.disable_jit() if loop == "python" else contextlib.nullcontext()


_home: Any = core if hasattr(core, "get_opaque_trace_state") else jax.core  # It moved after 0.7.
with jax.core.eval_context():  # This module may first be imported from inside `jit`.
    _UNTRANSFORMED = _home.get_opaque_trace_state()


def is_transformed() -> bool:
    """Says whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    return _home.get_opaque_trace_state() != _UNTRANSFORMED
