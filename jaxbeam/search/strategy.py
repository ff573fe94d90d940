"""What a strategy is given at each step, and what it must do."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import arange, highest, take, where
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.pytree import PyTree
from jaxbeam.core.result import Status
from jaxbeam.core.topk import Scores
from jaxbeam.processors.base import Context, Tracker


class Nodes(PyTree):
    """Hypotheses, each known by its last token and the beam that it extends. Fields are [B, M]."""

    parent: Array  # a slot among the beams of step `length` - 2
    token: Array
    log_prob: Array
    total: Array
    score: Array
    length: Array
    status: Array

    @classmethod
    def roots(cls, live: Array) -> Self:
        """Returns hypotheses without tokens where `live`, and empty slots elsewhere."""
        zero, nothing = jnp.zeros_like(live, jnp.int32), jnp.zeros_like(live, jnp.float32)
        return cls(zero, zero, nothing, nothing, nothing, zero, zero + int(Status.LIVE)).only(live)

    def has(self, status: Status) -> Array:
        """Marks the hypotheses with this status."""
        return self.status == int(status)

    @property
    def live(self) -> Array:
        """Marks the hypotheses that go on."""
        return self.has(Status.LIVE)

    @property
    def ended(self) -> Array:
        """Marks the hypotheses that have finished properly."""
        return ~(self.live | self.has(Status.EMPTY) | self.has(Status.NAN))

    @property
    def live_totals(self) -> Array:
        """The totals of the live hypotheses, and -inf for the others."""
        return jnp.where(self.live, self.total, -jnp.inf)

    def only(self, mask: Array) -> Self:
        """Empties the slots outside `mask`."""
        return self.replace(
            total=jnp.where(mask, self.total, -jnp.inf),
            score=jnp.where(mask, self.score, -jnp.inf),
            length=jnp.where(mask, self.length, 0),
            status=jnp.where(mask, self.status, int(Status.EMPTY)),
        )

    def end(self, mask: Array, status: Status) -> Self:
        """Ends the live hypotheses within `mask`."""
        return self.replace(status=jnp.where(self.live & mask, int(status), self.status))

    def best(self, n: int, key: Array | None = None) -> Self:
        """Returns the n highest by score, or by `key`. Ties keep their order."""
        key = self.score if key is None else key
        lowest = jnp.finfo(jnp.float32).min
        key = jnp.where(self.has(Status.EMPTY), -jnp.inf, jnp.maximum(key, lowest))
        return take(self, highest(key, n)[1])


class Frontier(PyTree):
    """The beams of one step, and the log-probabilities of their next tokens."""

    beams: Nodes  # [B, K]
    log_probs: Scores  # [B, K, V]
    coverage: Array | None  # [B, K]: the coverage penalty of each beam's children
    key: Array | None  # [B]: random keys for this step
    context: Context  # Its `state` is that of the strategy's tracker.

    @property
    def at_limit(self) -> Array:
        """[B, 1]: whether this is the example's last step."""
        return (self.context.step + 1 >= self.context.limit)[:, None]

    def extend(self, parents: Array, tokens: Array, exists: Array | bool = True) -> Nodes:
        """Returns the hypotheses that add `tokens` to the beams `parents`, both [B, M]."""
        batch, _, vocab_size = self.log_probs.values.shape
        index = parents * vocab_size + jnp.maximum(tokens, 0)
        values = take(self.log_probs.values.reshape(batch, -1), index)
        log_prob = self.log_probs.shifted(values[..., None], parents)[..., 0]
        parent_total = take(self.beams.live_totals, parents)
        total = parent_total + log_prob
        exists = exists & (tokens >= 0) & (parent_total > -jnp.inf) & (total != -jnp.inf)

        ends = take(self.context.endings, parents) == tokens[..., None]
        is_eos = ends[..., : self.context.eos_ids.shape[1]].any(-1)
        status = jnp.full_like(tokens, int(Status.LIVE))
        status = jnp.where(ends.any(-1), int(Status.STOP_SEQUENCE), status)
        status = jnp.where(is_eos, int(Status.EOS), status)
        # A NaN ranks first, as +inf, so that it reaches the loop whatever the strategy.
        status = jnp.where(total < jnp.inf, status, int(Status.NAN))
        total = jnp.where(total < jnp.inf, total, jnp.inf)
        length = jnp.broadcast_to(self.context.step[:, None] + 1, tokens.shape)
        return Nodes(parents, tokens, log_prob, total, total, length, status).only(exists)

    def extend_each(self, tokens: Array, exists: Array | bool = True) -> Nodes:
        """Returns the hypotheses [B, K × M] that add `tokens` [B, K, M] to their own beams."""
        batch, width, _ = tokens.shape
        parents = jnp.broadcast_to(arange(width)[None, :, None], tokens.shape).reshape(batch, -1)
        exists = jnp.broadcast_to(exists, tokens.shape).reshape(batch, -1)
        return self.extend(parents, tokens.reshape(batch, -1), exists)

    def ranked(self, nodes: Nodes, brevity: BrevityPenaltyFn, length: Array) -> Nodes:
        """Gives `nodes` the scores that they would have if they finished at `length`."""
        score = jnp.asarray(brevity(length=length, raw_scores=nodes.total), jnp.float32)
        if self.coverage is not None:
            score += take(self.coverage, nodes.parent)
        return nodes.replace(score=where(jnp.isfinite(nodes.total), score, nodes.total))


class Strategy(PyTree):
    """Chooses the beams of each step. Subclasses have `width`, the number of beams K."""

    independent: ClassVar[bool] = False
    """Each beam only ever extends itself, so that nothing needs reordering."""
    searches: ClassVar[bool] = True
    """It ranks candidates of different beams against each other by their totals."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def tracker(self) -> Tracker:
        """What keeps the state that the strategy needs per beam."""
        return Tracker()

    def init(self, batch: int) -> tuple[Nodes, Any]:
        """Returns the first beams [B, K], and the strategy's own memory, with leaves [B, ...]."""
        return Nodes.roots(jnp.broadcast_to(arange(self.width, 2) == 0, (batch, self.width))), None

    def step(self, frontier: Frontier, memory: Any) -> tuple[Nodes, Any]:
        """Returns the next beams and memory."""
        raise NotImplementedError

    def done(self, beams: Nodes, memory: Any) -> Array:
        """Says which examples [B] need no more steps."""
        return ~beams.live.any(1)

    def finish(self, beams: Nodes, memory: Any) -> Nodes:
        """Returns the results [B, N], best first."""
        raise NotImplementedError

    def unfinished(self, beams: Nodes) -> Nodes | None:
        """Returns the beams to report apart from the results, if the strategy has such."""
        return None
