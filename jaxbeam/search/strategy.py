"""What a strategy is given at each step, and what it must do."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import always_jit, arange, highest, take, take_together, where
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.pytree import PyTree
from jaxbeam.core.result import Status
from jaxbeam.core.topk import Scores
from jaxbeam.processors.base import Context, Tracker
from jaxbeam.processors.guide import Guided
from jaxbeam.processors.menu import Ending, Entries, Menu
from jaxbeam.search.listed import Listed


class Beams(PyTree):
    """Hypotheses, each known by its last token and the beam that it extends.

    Attributes:
        parent: [B, M], like every field. The index of that beam among those of its step.
        token: The last token.
        log_prob: That token's log-probability.
        total: The sum of all its tokens' log-probabilities.
        score: What ranks it as a result: the total, unless a penalty has been applied.
        length: How many tokens it has generated.
        status: A `Status`. `EMPTY` marks an entry that holds no hypothesis.
    """

    parent: Array
    token: Array
    log_prob: Array
    total: Array
    score: Array
    length: Array
    status: Array

    @classmethod
    def roots(cls, live: Array) -> Self:
        """Returns hypotheses without tokens where `live`, and empty entries elsewhere."""
        zero, nothing = jnp.zeros_like(live, jnp.int32), jnp.zeros_like(live, jnp.float32)
        return cls(zero, zero, nothing, nothing, nothing, zero, zero + int(Status.LIVE)).only(live)

    def has(self, status: Status) -> Array:
        """Returns [B, M], true for the hypotheses with this status."""
        return self.status == int(status)

    @property
    def live(self) -> Array:
        """Returns [B, M], true for the hypotheses that go on."""
        return self.has(Status.LIVE)

    @property
    def ended(self) -> Array:
        """Returns [B, M], true for the hypotheses that have finished properly."""
        failed = self.has(Status.NAN) | self.has(Status.DEAD_END)
        return ~(self.live | self.has(Status.EMPTY) | failed)

    @property
    def live_totals(self) -> Array:
        """Returns the totals of the live hypotheses, and -inf for the others."""
        return jnp.where(self.live, self.total, -jnp.inf)

    @always_jit
    def only(self, mask: Array) -> Self:
        """Returns the hypotheses within `mask`, and empty entries for the others."""
        return self.replace(
            total=jnp.where(mask, self.total, -jnp.inf),
            score=jnp.where(mask, self.score, -jnp.inf),
            length=jnp.where(mask, self.length, 0),
            status=jnp.where(mask, self.status, int(Status.EMPTY)),
        )

    def end(self, mask: Array, status: Status) -> Self:
        """Returns the hypotheses, of which the live ones within `mask` have ended."""
        return self.replace(status=jnp.where(self.live & mask, int(status), self.status))

    @functools.partial(always_jit, static_argnames="n")
    def best(self, n: int, key: Array | None = None) -> Self:
        """Returns the n highest by score, or by `key`. Ties keep their order."""
        key = self.score if key is None else key
        lowest = jnp.finfo(jnp.float32).min
        key = jnp.where(self.has(Status.EMPTY), -jnp.inf, jnp.maximum(key, lowest))
        return self.take(highest(key, n)[1])

    @always_jit
    def take(self, index: Array) -> Self:
        """Returns the hypotheses at `index` [B, N]."""
        fields, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, take_together(fields, index))


class Frontier(PyTree):
    """The beams of one step, and the log-probabilities of their next tokens.

    Attributes:
        beams: [B, K].
        log_probs: [B, K, V], after the processors.
        context: What processors are told. Its `state` is that of the strategy's tracker.
        key: [B]. Each example's random key for this step, if the search has a `prng_key`.
        coverage: [B, K]. The coverage penalty of each beam's children, if there is one.
        num_endings: [B]. How many EOS ids and stop sequences each example has.
        menu: Under `choices(eos=False)`, it says which tokens complete an item.
        guided: Under constraints on the text, it says which tokens complete a stop string.
    """

    beams: Beams
    log_probs: Scores
    context: Context
    key: Array | None
    coverage: Array | None
    num_endings: Array
    menu: Menu | None = None
    guided: Guided | None = None

    @property
    def ending(self) -> Ending:
        return Ending.EOS if self.menu is None else self.menu.ending

    @property
    def at_limit(self) -> Array:
        """Returns [B, 1]: whether this is the example's last step."""
        return (self.context.step + 1 >= self.context.limit)[:, None]

    @always_jit
    def extend(self, parents: Array, tokens: Array, exists: Array | bool = True) -> Beams:
        """Returns the hypotheses that add `tokens` to the beams `parents`, both [B, M].

        One that takes an EOS, or completes a stop or an item that needs no EOS, has ended.
        One whose token is banned, or whose parent is not live, is empty.
        """
        log_prob = self.log_probs.at(parents, tokens)
        parent_total = take(self.beams.live_totals, parents)
        total = parent_total + log_prob
        exists = exists & (tokens >= 0) & (parent_total > -jnp.inf) & (total != -jnp.inf)

        ends = take(self.context.endings, parents) == tokens[..., None]
        is_eos = ends[..., : self.context.eos_ids.shape[1]].any(-1)
        if self.menu is not None:
            ends = self._entries(parents, tokens).ends
        stops = ends.any(-1)
        if self.guided is not None:
            stops |= self.guided.ends(parents, tokens, self.context)
        status = jnp.full_like(tokens, int(Status.LIVE))
        status = jnp.where(stops, int(Status.STOP_SEQUENCE), status)
        status = jnp.where(is_eos, int(Status.EOS), status)
        # A NaN ranks first, as +inf, so that it reaches the loop whatever the strategy.
        status = jnp.where(total < jnp.inf, status, int(Status.NAN))
        total = jnp.where(total < jnp.inf, total, jnp.inf)
        length = jnp.broadcast_to(self.context.step[:, None] + 1, tokens.shape)
        return Beams(parents, tokens, log_prob, total, total, length, status).only(exists)

    def extend_each(self, tokens: Array, exists: Array | bool = True) -> Beams:
        """Returns the hypotheses [B, K × M] that add `tokens` [B, K, M] to their own beams."""
        batch, num_beams, _ = tokens.shape
        parents = jnp.broadcast_to(arange(num_beams)[None, :, None], tokens.shape).reshape(
            batch, -1
        )
        exists = jnp.broadcast_to(exists, tokens.shape).reshape(batch, -1)
        return self.extend(parents, tokens.reshape(batch, -1), exists)

    def ranked(self, beams: Beams, brevity: BrevityPenaltyFn, length: Array) -> Beams:
        """Returns `beams` with the scores that they would have if they finished at `length`."""
        score = jnp.asarray(brevity(length=length, raw_scores=beams.total), jnp.float32)
        if self.coverage is not None:
            score += take(self.coverage, beams.parent)
        return beams.replace(score=where(jnp.isfinite(beams.total), score, beams.total))

    def resumed(self, beams: Beams) -> Beams:
        """Returns `beams`, live again where the item that one has completed starts a longer one."""
        if self.ending is not Ending.NESTED:
            return beams
        goes_on = beams.ended & self._entries(beams.parent, beams.token).goes_on[..., 0]
        return beams.replace(status=jnp.where(goes_on, int(Status.LIVE), beams.status))

    def narrowed(self, scores: Scores, kept: Literal["ends", "goes_on"]) -> Scores:
        """Returns `scores` of just the tokens that complete an item, or that go on to one."""
        assert self.menu is not None
        unmasked = scores.unmasked if isinstance(scores, Listed) else scores
        return Listed.of(unmasked, self.menu.replace(kept=kept))

    def _entries(self, parents: Array, tokens: Array) -> Entries:
        assert self.menu is not None
        return self.menu.of(parents).find(tokens[..., None])


class Strategy(PyTree):
    """Chooses the beams of each step. `decode` runs one.

    A subclass has `num_beams`, usually as a `static()` field, and defines `step`. At the limit it
    must end its beams: `beams.end(frontier.at_limit, Status.LENGTH)`.
    """

    independent: ClassVar[bool] = False
    """Beam k only ever extends beam k, so that nothing needs reordering."""
    ranks_beams: ClassVar[bool] = True
    """It ranks candidates of different beams against each other by their totals."""
    acts_on_logits: ClassVar[bool] = True
    """Processors come before the softmax, not after it."""
    keeps_live_apart: ClassVar[bool] = False
    """Beams that reach the limit are no results, and are reported in `Result.live`."""
    regroupable: ClassVar[bool] = False
    """It treats all rows alike, but for `per_example()` fields, so the engine may regroup them."""
    takes_nested_choices: ClassVar[bool] = False
    """It can decode items without EOS of which one starts another: see `Frontier.resumed`."""

    if TYPE_CHECKING:

        @property
        def num_beams(self) -> int: ...

    @property
    def tracker(self) -> Tracker:
        """Returns what keeps the state that the strategy needs per beam."""
        return Tracker()

    def init(self, batch: int) -> tuple[Beams, Any]:
        """Returns the first beams [B, K], and the strategy's own state, with leaves [B, ...].

        By default only the first beam is live, unless beams are `independent`.
        """
        live = (arange(self.num_beams, 2) == 0) | self.independent
        return Beams.roots(jnp.broadcast_to(live, (batch, self.num_beams))), None

    def step(self, frontier: Frontier, state: Any) -> tuple[Beams, Any]:
        """Returns the next beams [B, K] and state."""
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def done(self, beams: Beams, state: Any) -> Array:
        """Returns which examples [B] need no more steps. By default, those with no live beam."""
        return ~beams.live.any(1)

    def finish(self, beams: Beams, state: Any) -> Beams:
        """Returns the results [B, N]. By default, the beams themselves, best first."""
        return beams.best(self.num_beams)
