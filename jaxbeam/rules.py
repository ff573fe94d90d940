"""Rules: which hypotheses finish, what length they have, and when an example stops.

Each gives the results of the system that it is named after.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import arange
from jaxbeam.core.brevity import BrevityPenaltyFn, PowerPenalty
from jaxbeam.core.pytree import static
from jaxbeam.processors.base import Context
from jaxbeam.search.rule import Pool, Rule
from jaxbeam.search.strategy import Frontier, Nodes

__all__ = ["Rule", "axlearn", "ctranslate2", "in_beam", "transformers"]


class _Transformers(Rule):
    early_stopping: bool | str = static()

    def should_stop(
        self, frontier: Frontier, beams: Nodes, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        full = pool.nodes.ended[:, -1]
        if self.early_stopping is True:
            return full
        hope = _best_live_score(beams, brevity, frontier.context.step[:, None] + 1)
        if self.early_stopping == "never":
            at_limit = _best_live_score(beams, brevity, frontier.context.limit[:, None])
            hope = jnp.maximum(hope, at_limit)
        return full & (hope <= pool.nodes.score[:, -1])


class _CTranslate2(Rule):
    acts_on_logits = True

    patience: Array

    def most_results(self, num_beams: int) -> int | None:
        patience = checks.known(self.patience)
        return None if patience is None else int(np.floor(num_beams * patience + np.float32(0.5)))

    def pool_size(self, num_beams: int, num_decodes: int) -> int:
        return num_decodes

    def finishers(self, frontier: Frontier, candidates: Nodes) -> Nodes:
        context = frontier.context
        first_free = (context.step == context.prefix_lengths) & (context.step > 0)
        may_finish = (arange(candidates.token.shape[1], 2) == 0) | ~first_free[:, None]
        return super().finishers(frontier, candidates.only(may_finish | frontier.at_limit))

    def should_stop(
        self, frontier: Frontier, beams: Nodes, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        enough = jnp.floor(beams.token.shape[1] * self.patience + 0.5).astype(jnp.int32)
        if frontier.coverage is not None or not isinstance(brevity, PowerPenalty):
            return pool.finished >= enough
        settled = pool.best_finished & pool.nodes.ended[:, -1]
        return jnp.where(brevity.alpha == 0, settled, pool.finished >= enough)


class _Axlearn(Rule):
    keeps_live_apart = True

    def length(self, generated: Array, context: Context) -> Array:
        return (context.lengths - context.step - 1 + generated)[:, None]

    def finishers(self, frontier: Frontier, candidates: Nodes) -> Nodes:
        endings = frontier.context.endings
        earlier = jnp.tri(endings.shape[-1], k=-1, dtype=jnp.bool_)[None, None]
        repeated = ((endings[..., None] == endings[..., None, :]) & earlier).any(-1)
        return frontier.extend_each(endings, ~repeated)

    def should_stop(
        self, frontier: Frontier, beams: Nodes, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        longest = self.length(frontier.context.limit + 1, frontier.context)
        return pool.nodes.score[:, -1] > _best_live_score(beams, brevity, longest)


class InBeamRule(Rule):
    """Has no pool: it selects the `InBeam` strategy."""

    acts_on_logits = True


def _best_live_score(beams: Nodes, brevity: BrevityPenaltyFn, length: Array) -> Array:
    return brevity(length=length, raw_scores=beams.live_totals.max(1, keepdims=True))[:, 0]


def transformers(early_stopping: bool | Literal["never"] = False) -> Rule:
    """EOS candidates among the K best finish, into a pool that keeps the K best.

    Once the pool is full, `early_stopping=True` stops. False stops when the best live beam, scored
    at its present length, is no better than the pool's worst. "never" scores that beam at the
    most favourable length left, and so loses nothing.
    """
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise ValueError(f"early_stopping must be True, False or 'never', got {early_stopping!r}.")
    return _Transformers(early_stopping)


def ctranslate2(patience: float = 1.0) -> Rule:
    """Stops once round(K × patience) hypotheses have finished, and can return that many.

    With no brevity or coverage penalty, it stops instead once a step's best candidate has finished
    and `num_decodes` hypotheses exist.
    """
    return _CTranslate2(checks.positive("patience", patience))


def axlearn() -> Rule:
    """Every live beam plus EOS finishes at every step, and lengths count the prompt.

    Beams that reach the limit are in `Result.live`.
    """
    return _Axlearn()


def in_beam() -> Rule:
    """A finished hypothesis keeps its slot while its score holds it there, as in fastnn.

    Lengths leave out the EOS. With `brevity_penalty=0` this is PaddlePaddle's search.
    """
    return InBeamRule()
