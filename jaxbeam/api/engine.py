"""`Engine`: requests that arrive while others run."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbeam.api.options import AnyKeywords
from jaxbeam.api.running import SearchFunction
from jaxbeam.api.searches import beam_search
from jaxbeam.core import checks
from jaxbeam.core.model import Model, checked_model
from jaxbeam.core.result import Result
from jaxbeam.engine.call import Call
from jaxbeam.engine.compilation import is_transformed
from jaxbeam.engine.scheduler import Scheduler


@dataclasses.dataclass(frozen=True)
class EngineUpdate:
    """News of one request.

    Attributes:
        request: The name that `Engine.add` gave it.
        tokens: The tokens that its best result has gained. They are final.
        result: None until the request ends, and then its `Result`, with B = 1.
    """

    request: int
    tokens: list[int]
    result: Result | None = None


class Engine:
    """Decodes requests that come and go, many at a time.

    A request gets the result that its search would give it alone, whenever it joins and whatever
    runs beside it. Any thread may call any method.

    Args:
        model: As for the searches.
        search: `beam_search`, `greedy`, `sample`, `alternatives` or `decode`.
        **defaults: That search's keywords. A request may override any of them.

    Example:
        >>> model = jb.from_function(lambda tokens, lengths: jax.nn.one_hot(lengths, 9))
        >>> engine = jb.Engine(model, num_beams=1, max_new_tokens=2)
        >>> first = engine.add([7])
        >>> [(update.request, update.tokens) for update in engine.step()]
        [(0, [1])]
        >>> second = engine.add([7, 7, 7], max_new_tokens=1)
        >>> [(update.request, update.result.to_lists()) for update in engine.step()]
        [(0, [[[1, 2]]]), (1, [[[3]]])]
        >>> len(engine)
        0
    """

    def __init__(
        self,
        model: Model,
        *,
        search: SearchFunction[...] = beam_search,
        **defaults: Unpack[AnyKeywords],
    ) -> None:
        if not hasattr(search, "read"):
            raise TypeError(f"search must be one of jaxbeam's, such as jb.greedy; got {search!r}.")
        for name in defaults.keys() - inspect.signature(search).parameters.keys():
            raise TypeError(f"{search.__name__}() has no keyword {name!r}.")  # type: ignore[attr-defined]
        self._model, self._search, self._defaults = checked_model(model), search, defaults
        # Requests with lower limits then run in the same batches and programs as the others.
        limit = checks.integers("max_new_tokens", defaults.get("max_new_tokens", 1), lowest=1)
        self._usual_limit = int(limit.max())
        self._scheduler = Scheduler(streams=True)

    def add(self, prompt: Sequence[int] | ArrayLike, **settings: Unpack[AnyKeywords]) -> int:
        """Queues one example. A bad one is refused here, and harms no other.

        Args:
            prompt: Its token ids. Then `source`, the masks, `forced_prefix` and `required_phrases`
                have no batch axis either. With a batch of one, as in `[ids]`, they all have one.
            **settings: The search's keywords, for this request alone.

        Returns:
            The request's name, which no other request of this engine gets.
        """
        return self._submit(self._scheduler, self._read(prompt, settings))

    def prepare(self, prompts: Sequence[Sequence[int]], **settings: Unpack[AnyKeywords]) -> None:
        """Compiles what as many requests like these will need, baked weights too. Returns None.

        It decodes them apart from all others: arriving together, one per step, and the first alone.
        """
        calls = [self._read(prompt, settings).rehearsal() for prompt in prompts]
        for arrivals in [calls], [[call] for call in calls], [calls[:1]]:
            scheduler = Scheduler(streams=True)
            for group in arrivals:
                for call in group:
                    self._submit(scheduler, call)
                scheduler.step()
            while len(scheduler):
                scheduler.step()

    def step(self) -> list[EngineUpdate]:
        """Starts the requests that there is room for, and takes one step of all that run.

        If a callback raises, its request stops with status `CALLBACK` and the error is raised here.
        After that, or after Ctrl-C, the next call goes on, and no update is lost or repeated.

        Returns:
            An update for each request that has new tokens or has ended. There may be none.
        """
        return [EngineUpdate(x.name, x.tokens[0], x.result) for x in self._scheduler.step()]

    def cancel(self, request: int) -> None:
        """Drops a request, which gets no more updates. It may have ended already. Returns None."""
        self._scheduler.cancel(request)

    def __len__(self) -> int:
        """Returns how many requests have not had their last update, nor been cancelled."""
        return len(self._scheduler)

    def _read(self, prompt: Sequence[int] | ArrayLike, settings: AnyKeywords) -> Call:
        if is_transformed():
            raise ValueError("An Engine works only outside jit.")
        keywords: dict[str, Any] = {**self._defaults, **settings, "prompt": prompt}
        call = self._search.read(self._model, **_as_batch(keywords))
        if call.batch != 1:
            raise ValueError(f"add takes one example, got {call.batch} prompts. Add each in turn.")
        return call

    def _submit(self, scheduler: Scheduler, call: Call) -> int:
        return scheduler.submit(call, is_shared=True, min_output=self._usual_limit)


def _as_batch(keywords: dict[str, Any]) -> dict[str, Any]:
    """Gives one example's arguments the batch axis that a search expects, where they lack it."""
    changes = {}
    for name, depth in {"prompt": 1, "forced_prefix": 1, "required_phrases": 2}.items():
        value = keywords.get(name)
        if value is not None and _depth(value) <= depth:
            changes[name] = _with_axis(value)
    if "prompt" in changes:
        for name in ("source", "prompt_mask", "source_mask"):
            if keywords.get(name) is not None:
                changes[name] = _with_axis(keywords[name])
    return keywords | changes


def _depth(ids: Any) -> int:
    if not isinstance(ids, list | tuple):
        return np.ndim(ids)
    if ids and isinstance(ids[0], list | tuple) and not ids[0]:
        return 3  # No phrase is empty, so this empty list stands for a whole example.
    return 1 + (_depth(ids[0]) if ids else 0)


def _with_axis(value: Any) -> Any:
    """Lists of ids stay lists. Any other list of numbers, in a source too, becomes an array."""
    if isinstance(value, list | tuple | str) and all(
        np.ndim(x) == 0 and not isinstance(x, float) for x in jax.tree.leaves(value)
    ):
        return [value]
    return jax.tree.map(
        lambda x: checks.as_array(x)[None],
        value,
        is_leaf=lambda x: isinstance(x, list) and not any(map(np.ndim, jax.tree.leaves(x))),
    )
