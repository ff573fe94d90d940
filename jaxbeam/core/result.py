"""What a search returns."""

import enum
from typing import Any

import jax
import jax.export
import numpy as np
from jax import Array

from jaxbeam.core import checks, display
from jaxbeam.core.pytree import PyTree


class Status(enum.IntEnum):
    """Why a hypothesis ended."""

    EMPTY = 0
    """There is no such hypothesis: fewer exist than were asked for."""
    EOS = 1
    """Its last token is an EOS."""
    STOP_SEQUENCE = 2
    """It ends with one of `stop_sequences`, or is an item of `choices(eos=False)`."""
    LENGTH = 3
    """It reached `max_new_tokens`."""
    NAN = 4
    """The model gave NaN. The tokens are those before it, and the score is -inf."""
    CALLBACK = 5
    """The callback stopped it."""
    LIVE = 6
    """It has not ended. Seen only in a paused search and in `Result.live`."""
    DEAD_END = 7
    """Every next token was banned, and the example has no other result. The score is -inf."""


class SearchTree(PyTree):
    """The beams after each step. Beam k of step t extends beam `parents[b, t, k]` of step t - 1.

    Attributes:
        tokens: [B, T, K]; -1 where there is no beam.
        parents: [B, T, K].
        log_probs: [B, T, K]. Each token's own.
    """

    tokens: Array
    parents: Array
    log_probs: Array


class Result(display.Printable, PyTree):
    """The hypotheses of each example, best first.

    Attributes:
        tokens: [B, N, T]. The output, with its EOS, then `pad_id`.
        lengths: [B, N]. With the EOS; 0 for an empty slot.
        scores: [B, N]. What ranked it; -inf for an empty slot.
        token_log_probs: [B, N, T]. They sum to the total before penalties; 0 past the end.
        status: [B, N]. A `Status`.
        extras: The model's extra outputs, each [B, N, T, ...]; 0 past the end.
        live: Under the axlearn rule, the unfinished beams, scored by their totals.
        tree: With `return_tree=True`, the `SearchTree`.
    """

    tokens: Array
    lengths: Array
    scores: Array
    token_log_probs: Array
    status: Array
    extras: dict[str, Array]
    live: "Result | None" = None
    tree: SearchTree | None = None

    def to_lists(self) -> list[list[list[int]]]:
        """Returns each example's hypotheses as lists of ids, without padding or empty slots."""
        examples = zip(*jax.device_get((self.tokens, self.lengths, self.status)), strict=True)
        return [
            [ids[:n].tolist() for ids, n, why in zip(*example, strict=True) if why != Status.EMPTY]
            for example in examples
        ]

    def __repr__(self) -> str:
        return super().__repr__() if self.rows() else f"Result(tokens={self.tokens!r}, ...)"

    def rows(self) -> list[dict[str, Any]]:
        """Returns a row per hypothesis, or none if the fields are traced or hold other things."""
        fields = [self.tokens, self.lengths, self.scores, self.status]
        arrays = [checks.known(field) for field in fields]
        tokens, lengths, scores, status = (np.zeros(()) if x is None else x for x in arrays)
        if tokens.ndim != 3 or not np.isin(status, list(Status)).all():
            return []
        return [
            {
                "example": b,
                "rank": n,
                "score": f"{scores[b, n]:.4f}",
                "status": Status(int(status[b, n])).name.lower(),
                "tokens": tokens[b, n, : lengths[b, n]].tolist(),
            }
            for b, n in np.ndindex(tokens.shape[:2])
        ]


for _record in (Result, SearchTree):
    jax.export.register_pytree_node_serialization(
        _record,
        serialized_name=f"jaxbeam.{_record.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )
