"""What a beam search asks of its rule."""

from typing import ClassVar

from jax import Array

from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.pytree import PyTree
from jaxbeam.core.result import Status
from jaxbeam.processors.base import Context
from jaxbeam.search.strategy import Frontier, Nodes


class Pool(PyTree):
    """What a beam search remembers of its finished hypotheses."""

    nodes: Nodes  # [B, size], best first
    finished: Array  # [B]: how many have finished in all
    best_finished: Array  # [B]: whether a step's best candidate ever has
    stopped: Array  # [B]


class Rule(PyTree):
    """A named way to run beam search. The defaults are what most systems do."""

    acts_on_logits: ClassVar[bool] = False
    """Processors come before the softmax, not after it."""
    keeps_live_apart: ClassVar[bool] = False
    """Beams that reach the limit do not finish, and are reported in `Result.live`."""

    def most_results(self, num_beams: int) -> int | None:
        """How many results the rule can give, or None if that depends on a traced value."""
        return num_beams

    def pool_size(self, num_beams: int, num_decodes: int) -> int:
        """How many finished hypotheses to keep."""
        return num_beams

    def length(self, generated: Array, context: Context) -> Array:
        """The length [B, 1] that the brevity penalty sees after `generated` [B] tokens."""
        return generated[:, None]

    def finishers(self, frontier: Frontier, candidates: Nodes) -> Nodes:
        """The hypotheses that finish in this step, given its K best candidates."""
        candidates = candidates.end(frontier.at_limit, Status.LENGTH)
        return candidates.only(candidates.ended)

    def should_stop(
        self, frontier: Frontier, beams: Nodes, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        """Says which examples [B] stop with these new `beams` and `pool`."""
        raise NotImplementedError
