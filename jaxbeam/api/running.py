"""Runs a call at once or as a stream, and gives each entry point its `.stream`."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, Protocol

from jaxbeam.api.arguments import Arguments
from jaxbeam.core.result import Result
from jaxbeam.engine import traced
from jaxbeam.engine.call import Call
from jaxbeam.engine.compilation import is_transformed
from jaxbeam.engine.scheduler import Scheduler
from jaxbeam.engine.sharding import is_local

Params = ParamSpec("Params")


@dataclasses.dataclass(frozen=True)
class Update:
    """News from a streaming search.

    Attributes:
        tokens: For each example, the tokens that its best result has gained. They are final.
        result: In the last update, what the search returns without streaming.
    """

    tokens: list[list[int]]
    result: Result | None = None


class SearchFunction(Protocol[Params]):
    """The type of an entry point: a plain function, with three more as its attributes."""

    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result: ...

    def stream(self, *args: Params.args, **kwargs: Params.kwargs) -> Iterator[Update]:
        """Takes the same arguments, and yields tokens as they become certain."""

    def prepare(self, *args: Params.args, **kwargs: Params.kwargs) -> None:
        """Takes the same arguments, and compiles all that similar searches will need."""

    def read(self, *args: Params.args, **kwargs: Params.kwargs) -> Call:
        """Takes the same arguments, and only checks them."""


def entry_point(
    reader: Callable[[Arguments], Call],
) -> Callable[[Callable[Params, Result]], SearchFunction[Params]]:
    """Adds `.stream`, `.prepare` and `.read` to a function. `reader` reads its arguments."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)

        def read(*args: Any, **kwargs: Any) -> Call:
            try:
                bound = signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{function.__name__}() {error}") from None
            bound.apply_defaults()
            return reader(bound.arguments)

        def stream(*args: Any, **kwargs: Any) -> Iterator[Update]:
            """Returns an iterator of `Update`s, with tokens as soon as they are certain.

            The search runs at most one step ahead of the reader. The last update holds the result.
            """
            return _stream(read(*args, **kwargs))

        def prepare(*args: Any, **kwargs: Any) -> None:
            """Compiles all that similar searches will need, baked weights too. Returns None.

            It does so by running the search, without its callback.
            """
            run(read(*args, **kwargs).rehearsal())

        prepare.__signature__ = signature.replace(return_annotation=None)  # type: ignore[attr-defined]
        stream.__signature__ = signature.replace(return_annotation=Iterator[Update])  # type: ignore[attr-defined]
        function.read, function.stream, function.prepare = read, stream, prepare
        return function

    return decorate


def run(call: Call) -> Result:
    """Runs a call to its end: from the host where that can step in, and else as one program."""
    if is_transformed() or not is_local(list(vars(call).values())):
        return traced.run(call)
    scheduler = Scheduler(streams=False)
    scheduler.submit(call)
    while not (news := scheduler.step()):
        pass
    assert news[0].result is not None
    return news[0].result


def _stream(call: Call) -> Iterator[Update]:
    if is_transformed():
        raise ValueError("Streaming works only outside jit.")
    scheduler = Scheduler(streams=True)
    scheduler.submit(call)

    def updates() -> Iterator[Update]:
        while len(scheduler):
            yield from (Update(news.tokens, news.result) for news in scheduler.step())

    return updates()
