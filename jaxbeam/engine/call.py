"""A call of a search, with its arguments read. Either driver can run it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import array_module, resize
from jaxbeam.core.model import Model, Tokens
from jaxbeam.core.result import Result, SearchTree
from jaxbeam.engine.callback import TokenEvent
from jaxbeam.engine.prompt_cache import PromptCache
from jaxbeam.search.state import Request, Search, Sizes


@dataclasses.dataclass(frozen=True)
class Call:
    """A model, how to search, and the examples. From `shortlist` on, the caller's keywords.

    A call that `prepares` is run only so that later ones find their programs ready.
    """

    model: Model
    search: Search
    prompt: Tokens
    source: Any
    key: Array | None
    output_length: int
    shortlist: Array | None = None
    callback: Callable[[TokenEvent], bool | None] | None = None
    return_tree: bool = False
    batch_size: int | None = None
    prompt_cache: PromptCache | None = None
    loop: str = "lax"
    prepares: bool = False

    @property
    def batch(self) -> int:
        return len(self.prompt.ids)

    @property
    def sizes(self) -> Sizes:
        """The widths of the arguments as they were given."""
        return exact_sizes(self.prompt, self.source, self.output_length)

    def split(self) -> tuple[Search, Request]:
        """Returns what the examples share, and what each of them carries."""
        shared, settings = self.search.split(self.batch)
        examples: Any = np.arange(self.batch, dtype=np.int32)
        return shared, Request(self.prompt, self.source, examples, self.key, settings)

    def rehearsal(self) -> "Call":
        """Returns a call that needs the same programs, and that nobody hears of."""
        return dataclasses.replace(self, callback=None, prepares=True)

    def needed_ids(self) -> Array | None:
        """Returns the shortlist and every EOS id: the only logits that the model must get right."""
        if self.shortlist is None:
            return None
        xp, eos = array_module(self.shortlist, self.search.eos_ids), self.search.eos_ids.reshape(-1)
        eos = xp.unique(eos) if xp is np else eos
        return xp.concatenate([self.shortlist, xp.where(eos < 0, self.shortlist[0], eos)])

    def check(self, vocab_size: int | None) -> None:
        """Refuses settings that do not fit the examples, or the vocabulary once it is known."""
        search, bounds = self.search, checks.Bounds(self.batch, vocab_size, self.output_length)
        bounds.check_rows("eos_id", search.eos_ids, ndim=1)
        bounds.check_ids("eos_id", search.eos_ids)
        bounds.check_ids("stop_sequences", search.stop_sequences)
        for tracker in search.trackers:
            tracker.check(bounds)


def exact_sizes(prompt: Tokens, source: Any, output_length: int) -> Sizes:
    """Returns the sizes that hold these arrays and no more."""
    width, source_width = (
        prompt.ids.shape[1],
        source.ids.shape[1] if isinstance(source, Tokens) else 0,
    )
    return Sizes(width, source_width, output_length, width + output_length)


def resized(result: Result, sizes: Sizes) -> Result:
    """Returns `result` with `sizes.output` steps, and a column of attention per source token."""

    def by_step(x: Any, axis: int = 2) -> Any:
        return resize(x, sizes.output, axis)

    extras = {name: by_step(x) for name, x in result.extras.items()}
    if sizes.source and "attention" in extras:
        extras["attention"] = resize(extras["attention"], sizes.source)
    tree = result.tree
    return result.replace(
        tokens=by_step(result.tokens),
        token_log_probs=by_step(result.token_log_probs),
        extras=extras,
        live=result.live and resized(result.live, sizes),
        tree=tree
        and SearchTree(*(by_step(x, 1) for x in (tree.tokens, tree.parents, tree.log_probs))),
    )
