"""`PromptCache`: the keys of recent prompts, so that what two of them share is read only once."""

import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbeam.cache.tree import Cache
from jaxbeam.core import checks, machine
from jaxbeam.core.model import Model
from jaxbeam.engine.tracing import ByIdentity


class _Entry(NamedTuple):
    form: Hashable
    ids: np.ndarray
    cache: Cache


class PromptCache:
    """Remembers what a model made of its latest prompts. Give it to a search as `prompt_cache`.

    A prompt that starts as one of them did, like the next turn of a chat, is then read only from
    where they part. Results are the same as without it. It serves built-in language models outside
    `jit`, and any other model that `resumes`; elsewhere prompts are read whole.

    Args:
        prompts: How many to keep. Together they take at most a sixteenth of the device's memory,
            unless the latest alone is larger.

    Attributes:
        reused_tokens: How many tokens of all prompts so far were found here.
    """

    def __init__(self, prompts: int = 8) -> None:
        self._most = checks.size("prompts", prompts)
        self._entries: list[_Entry] = []  # the latest first
        self._lock = threading.Lock()
        self.reused_tokens = 0

    def find(self, form: Hashable, ids: np.ndarray) -> tuple[Cache | None, int]:
        """Returns the cache of this `form` that shares the most first tokens, and how many."""
        with self._lock:
            found = [(x.cache, _shared(x.ids, ids)) for x in self._entries if x.form == form]
            cache, shared = max(found, key=lambda pair: pair[1], default=(None, 0))
            self.reused_tokens += shared
        return cache, shared

    def keep(self, form: Hashable, ids: np.ndarray, cache: Cache) -> None:
        """Remembers a cache that holds `ids`, in place of those that hold only their start."""
        with self._lock:
            others = [
                x for x in self._entries if x.form != form or _shared(x.ids, ids) < len(x.ids)
            ]
            entries = [_Entry(form, ids, cache), *others][: self._most]
            sizes = np.cumsum([sum(x.nbytes for x in jax.tree.leaves(y.cache)) for y in entries])
            self._entries = entries[: max(1, (sizes <= machine.memory_bytes() // 16).sum())]


def form_of(model: Model, *others: Any) -> Hashable:
    """Returns a key that is equal only for the very same weights, and for equal `others`."""
    weights, structure = jax.tree.flatten(model)
    return structure, tuple(map(ByIdentity, weights)), others


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    return int(np.cumprod(first[:size] == second[:size]).sum())
