"""The driver for where the host cannot step in: inside `jit`, and on a mesh. It is one program."""

from jax import lax

from jaxbeam.core.mesh import with_automatic_axes
from jaxbeam.core.model import Model
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.result import Result
from jaxbeam.engine.call import Call
from jaxbeam.engine.callback import Callback
from jaxbeam.engine.compilation import Compiled, loop_mode
from jaxbeam.search import loop, trace_back
from jaxbeam.search.state import Request, Search, Sizes, State


class Finished(PyTree):
    """A result, and the size of the vocabulary, which only tracing the model may have told."""

    result: Result
    vocab_size: int = static()


def run(call: Call) -> Result:
    """Runs a call to its end."""
    if call.batch_size is not None:
        raise ValueError("batch_size works only outside jit, and on one device.")
    (search, request), ids = call.split(), call.needed_ids()
    if call.callback is not None:
        search = search.replace(monitor=Callback.of(call.callback, (call.prompt, call.source)))
    model = call.model if ids is None else call.model.with_shortlist(ids)
    with loop_mode(call.loop):
        finished = _whole(model, search, request, call.sizes)
    call.check(finished.vocab_size)
    return finished.result if call.return_tree else finished.result.replace(tree=None)


def run_to_end(model: Model, search: Search, state: State) -> Finished:
    """Runs the loop, and again with a larger cache for as long as that fills."""
    state = loop.run(model, search, state)

    def finish(state: State) -> Finished:
        return Finished(trace_back.finish(*trace_back.essentials(search, state)), state.vocab_size)

    if not state.cache.can_grow():
        return finish(state)
    # Every stage is compiled, reached or not. But a step attends over all the slots that there are,
    # so stages further apart would make it pay for several times its keys.
    return lax.cond(
        state.done.all(), finish, lambda state: run_to_end(model, search, loop.grow(state)), state
    )


@Compiled
def _whole(model: Model, search: Search, request: Request, sizes: Sizes) -> Finished:
    def whole(model: Model, search: Search, request: Request) -> Finished:
        return run_to_end(model, search, loop.grow(loop.start(model, search, request, sizes), 1.2))

    return with_automatic_axes(
        whole, model, search, request, batch_like=(request.source, request.prompt)
    )
