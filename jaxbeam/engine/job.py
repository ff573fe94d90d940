"""A call while the scheduler has it: how its examples may be batched, and which still wait."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxbeam.core import checks
from jaxbeam.core.arrays import resize
from jaxbeam.core.functions import has_opaque, is_opaque
from jaxbeam.core.model import Model, Tokens
from jaxbeam.core.result import Result, Status
from jaxbeam.engine import sizing
from jaxbeam.engine.call import Call
from jaxbeam.engine.isolation import InCallersRows, OneAtATime
from jaxbeam.engine.outcome import Outcome
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.engine.sharding import is_local, on_automatic_mesh
from jaxbeam.engine.tracing import ByIdentity, Traces, as_key
from jaxbeam.processors.base import Processor
from jaxbeam.search.state import Request, Search, Sizes

_USUAL_OUTPUT = 128  # Keys that an example has besides its prompt's, for comparing their costs.
_LARGE_SOURCE = 2**16  # With this many numbers, as in speech, one example keeps the encoder busy.


class Job:
    """One call. An example is known by its row in the call's batch.

    Attributes:
        is_shared: Other calls' examples may run beside these, as in an `Engine`.
        is_pinned: All examples run at once, each in its own row, and with no other rows.
        is_exact: Nothing is padded to a rounder size.
        is_isolated: The model sees each example as a batch of its own.
        can_refill: The model's cache lets an example start while others run.
        needs_queue: Examples may have to wait for a place that another has left.
        traces: What the call's functions computed, and captured, when they were first traced.
        waiting: The rows that have no place yet, those with the most tokens first.
        queued_as: The `kind` under which it waits.
    """

    def __init__(self, name: int, call: Call, is_shared: bool, min_output: int = 0) -> None:
        self.name, self.call, self.is_shared, self._min_output = name, call, is_shared, min_output
        self.outcome, self.traces = Outcome(call), Traces()
        if call.loop == "lax" and call.model.with_pages(1).traits.paged:
            call = dataclasses.replace(
                call, search=sizing.with_room_for_stops(call.search, call.batch)
            )
        (self._model, search, request), self.mesh = on_automatic_mesh((call.model, *call.split()))
        self.is_exact = call.loop == "python" or not is_local(request)
        # Copied, because the caller may go on to change its arrays.
        self._request: Request = request if self.is_exact else jax.tree.map(_copied, request)
        self._tokens = np.sum([np.asarray(x.lengths) for x in _sequences(request)], axis=0)
        self.places = sizing.Places(call.model, search.strategy.num_beams, call.batch_size)

        self.needs_queue = is_shared or call.batch > self.capacity(np.arange(call.batch))
        self.is_pinned = self.is_exact or not self._may_regroup(search)
        self.is_isolated = self._needs_own_rows(call.model, call.model.traits.regroupable)
        self.search = search.replace(
            on_logits=tuple(map(self._in_callers_rows, search.on_logits)),
            on_log_probs=tuple(map(self._in_callers_rows, search.on_log_probs)),
        )
        self.can_refill = True
        self.queued_as: Hashable = None
        self.restart()

    @property
    def moves_examples(self) -> bool:
        """Whether its batches may be refilled, or shrink."""
        size = self.places.for_examples(self.call.batch)
        return not self.is_pinned and (self.needs_queue or self.places.fewer(size, False) > 0)

    @property
    def prompt_cache(self) -> PromptCache | None:
        """The call's, where its model can use one."""
        can_use = not self.is_exact and self.call.source is None and self.call.shortlist is None
        cache = self.call.prompt_cache
        return cache if cache is not None and can_use and self.model().traits.resumes else None

    @property
    def starts_alone(self) -> bool:
        """Whether each example is started by itself, so that one program serves any number."""
        source = self._request.source
        size = (
            0
            if isinstance(source, Tokens)
            else sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(source))
        )
        is_large = size >= _LARGE_SOURCE and self.model().traits.paged
        return not self.is_pinned and (is_large or self.prompt_cache is not None)

    def restart(self) -> None:
        """Makes every unfinished example wait for a place."""
        rows = np.flatnonzero(self.outcome.unfinished | self.is_pinned)
        self.waiting = (
            rows if self.is_pinned else rows[np.argsort(-self._tokens[rows], kind="stable")]
        )

    def model(self) -> Model:
        """Returns the model as the job's batches run it."""
        ids = self.call.needed_ids()
        model = self._model if ids is None else self._model.with_shortlist(ids)
        if self.is_isolated:
            return OneAtATime(model, self.call.batch)
        strategy = self.search.strategy
        may_page = not self.is_exact and sizing.suits_pages(strategy) and is_local(model)
        return model.with_pages(strategy.num_beams) if may_page else model

    def kind(self) -> Hashable:
        """Returns a key that is equal for jobs whose examples can share a batch."""
        if self.is_pinned or not self.is_shared:
            return self.name
        leaves, structure = jax.tree.flatten(self.search, is_leaf=is_opaque)
        shared = tuple(ByIdentity(x.fn) if is_opaque(x) else as_key(x) for x in leaves)
        request = self._request
        can_pad = isinstance(request.source, Tokens) and self._model.traits.pads_source
        own, layout = jax.tree.flatten(
            (None if can_pad else request.source, request.key, request.settings)
        )
        types = tuple((x.shape, x.dtype) for x in own)
        captures = self.traces.fingerprint()
        sizes = self.sizes(np.arange(self.call.batch)) if self.is_exact or captures else None
        how = (sizes, captures, self.is_isolated, self.call.batch_size, self.prompt_cache)
        return structure, shared, layout, types, how, as_key(self.call.needed_ids())

    def costs(self, rows: Any) -> Any:
        """Returns about how many keys each of `rows` will attend to."""
        return self._tokens[rows] + _USUAL_OUTPUT

    def capacity(self, rows: np.ndarray) -> int:
        """Returns how many examples like `rows` to decode at a time."""
        return self.places.most(int(self._tokens[rows].max()))

    def sizes(self, rows: np.ndarray) -> Sizes:
        """Returns the sizes of a batch that can hold `rows`."""
        given, traits = self.call.sizes, self._model.traits
        if self.is_exact:
            return given
        prompt, *source = (int(x.lengths[rows].max()) for x in _sequences(self._request))
        needed = given._replace(prompt=prompt, output=max(given.output, self._min_output))
        if source and traits.pads_source:
            needed = needed._replace(source=source[0])
        return sizing.round_sizes(needed, traits)

    def request(self, rows: np.ndarray, sizes: Sizes) -> Request:
        """Returns the examples `rows`, with their prompts and sources as wide as `sizes` says."""
        request = (
            self._request if self.is_pinned else jax.tree.map(lambda x: x[rows], self._request)
        )
        prompt, source = request.prompt, request.source
        if isinstance(source, Tokens):
            source = source.replace(ids=resize(source.ids, sizes.source))
        return request.replace(
            prompt=prompt.replace(ids=resize(prompt.ids, sizes.prompt)),
            source=(request.example, source) if self.is_isolated else source,
        )

    def blames_padding(self, part: Result) -> bool:
        """Says whether these results may be NaN only because the model saw more than it can take.

        A table of positions that is just long enough for the call gives NaN past its end.
        """
        return not self.is_exact and bool(((part.status == Status.NAN) & (part.lengths == 0)).all())

    def stop_padding(self, rows: np.ndarray) -> None:
        """Prepares to run again at exact sizes. The step that `rows` wasted does not count."""
        self.is_exact, self.outcome.told[rows] = True, 0

    def _may_regroup(self, search: Search) -> bool:
        """Processors can always be shown the caller's rows. Other parts must allow regrouping."""
        parts_allow = self.call.model.traits.regroupable and search.strategy.regroupable
        if self.needs_queue:
            return parts_allow or self.is_shared or self.call.batch_size is not None
        return parts_allow and all(x.regroupable for x in (*search.on_logits, *search.on_log_probs))

    def _needs_own_rows(self, part: Any, is_regroupable: bool) -> bool:
        # A request's functions are traced when it is added, for a batch of one. Called on any other
        # shape, they would be traced again, with whatever they have captured by then.
        keeps_captures = self.is_shared and has_opaque(part)
        return not self.is_pinned and (keeps_captures or not is_regroupable)

    def _in_callers_rows(self, processor: Processor) -> Processor:
        if self._needs_own_rows(processor, processor.regroupable):
            return InCallersRows(processor, self.call.batch)
        return processor


def _sequences(request: Request) -> list[Any]:
    return [x for x in (request.prompt, request.source) if isinstance(x, Tokens)]


def _copied(x: Any) -> Any:
    if checks.is_key(x):
        return x
    x = np.asarray(x)
    is_repeated = x.ndim > 1 and x.strides[0] == 0  # A shared setting stays one row in memory.
    return np.broadcast_to(x[0].copy(), x.shape) if is_repeated else x.copy()
