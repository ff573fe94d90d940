"""What a beam search asks of its rule."""

from typing import ClassVar

from jax import Array

from jaxbeam.core.brevity import BrevityPenaltyFn, brevity_penalty_fn
from jaxbeam.core.pytree import PyTree
from jaxbeam.core.result import Status
from jaxbeam.processors.base import Context
from jaxbeam.search.strategy import Beams, Frontier


class Pool(PyTree):
    """What a beam search remembers of its finished hypotheses.

    Attributes:
        hypotheses: [B, size]. The best of them, best first.
        finished: [B]. How many have finished in all.
        best_finished: [B]. Whether a step's best candidate ever has.
        stopped: [B]. Whether the example has stopped.
    """

    hypotheses: Beams
    finished: Array
    best_finished: Array
    stopped: Array


class Rule(PyTree):
    """A named way to run beam search. A subclass defines `should_stop`.

    The other methods' defaults are what most systems do.
    """

    acts_on_logits: ClassVar[bool] = False
    """Processors come before the softmax, not after it."""
    keeps_live_apart: ClassVar[bool] = False
    """Beams that reach the limit do not finish, and are reported in `Result.live`."""
    has_pool: ClassVar[bool] = True
    """Finished hypotheses leave the beam for a pool. Otherwise they compete in it to the end."""
    regroupable: ClassVar[bool] = False
    """It treats all rows alike, but for `per_example()` fields, so the engine may regroup them."""
    reach: ClassVar[int] = 1
    """`finishers` is given the best `reach` × K candidates."""

    def brevity(self, alpha: float | None) -> BrevityPenaltyFn:
        """Returns what a number means as `brevity_penalty`, or None as its default."""
        return brevity_penalty_fn(alpha=1.0 if alpha is None else alpha, bp_type="hf")

    def for_one_beam(self) -> "Rule":
        """Returns the rule that applies when `num_beams` is 1."""
        return self

    def most_results(self, num_beams: int) -> int | None:
        """Returns how many results the rule can give, or None if that depends on a traced value."""
        return num_beams

    def pool_size(self, num_beams: int, num_decodes: int) -> int:
        """Returns how many finished hypotheses to keep."""
        return num_beams

    def length(self, generated: Array, context: Context) -> Array:
        """Returns the length [B, 1] that the brevity penalty sees after `generated` [B] tokens."""
        return generated[:, None]

    def finishers(self, frontier: Frontier, candidates: Beams) -> Beams:
        """Returns the hypotheses that finish in this step, given its best candidates."""
        candidates = candidates.end(frontier.at_limit, Status.LENGTH)
        return candidates.only(candidates.ended)

    def with_fallback(
        self, frontier: Frontier, finishers: Beams, beams: Beams, pool: Pool
    ) -> Beams:
        """Returns what enters the `pool`: the scored `finishers`, and perhaps some new `beams`."""
        return finishers

    def should_stop(
        self, frontier: Frontier, beams: Beams, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        """Returns which examples [B] stop with these new `beams` and `pool`."""
        raise NotImplementedError(f"{type(self).__name__} must define should_stop.")
