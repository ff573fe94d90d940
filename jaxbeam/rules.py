"""Rules: which hypotheses finish, what length they have, and when an example stops.

Each gives the results of the system that it is named after.
"""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import arange, concatenate, take
from jaxbeam.core.brevity import BrevityPenaltyFn, PowerPenalty, brevity_penalty_fn
from jaxbeam.core.pytree import per_example
from jaxbeam.core.result import Status
from jaxbeam.processors.base import Context
from jaxbeam.search.rule import Pool, Rule
from jaxbeam.search.strategy import Beams, Frontier

__all__ = ["Rule", "axlearn", "ctranslate2", "flax", "in_beam", "transformers"]


class _BuiltIn(Rule):
    regroupable = True


class _Transformers(_BuiltIn):
    stops_when_full: Array = per_example()
    never_early: Array = per_example()

    def for_one_beam(self) -> Rule:
        return _TransformersGreedy(np.True_, np.False_)  # type: ignore[arg-type]

    def should_stop(
        self, frontier: Frontier, beams: Beams, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        hope = _best_live_score(beams, brevity, frontier.context.step[:, None] + 1)
        at_limit = _best_live_score(beams, brevity, frontier.context.limit[:, None])
        hope = jnp.where(self.never_early, jnp.maximum(hope, at_limit), hope)
        is_hopeless = hope <= pool.hypotheses.score[:, -1]
        return pool.hypotheses.ended[:, -1] & (self.stops_when_full | is_hopeless)


class _TransformersGreedy(_Transformers):
    """With one beam transformers searches greedily, and so processes logits."""

    acts_on_logits = True


class _CTranslate2(_BuiltIn):
    acts_on_logits = True

    patience: Array = per_example()

    def most_results(self, num_beams: int) -> int | None:
        patience = checks.known(self.patience)
        return None if patience is None else int(np.floor(num_beams * patience + np.float32(0.5)))

    def pool_size(self, num_beams: int, num_decodes: int) -> int:
        return num_decodes

    def finishers(self, frontier: Frontier, candidates: Beams) -> Beams:
        context = frontier.context
        first_free = (context.step == context.prefix_lengths) & (context.step > 0)
        may_finish = (arange(candidates.token.shape[1], 2) == 0) | ~first_free[:, None]
        return super().finishers(frontier, candidates.only(may_finish | frontier.at_limit))

    def should_stop(
        self, frontier: Frontier, beams: Beams, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        enough = jnp.floor(beams.token.shape[1] * self.patience + 0.5).astype(jnp.int32)
        if frontier.coverage is not None or not isinstance(brevity, PowerPenalty):
            return pool.finished >= enough
        settled = pool.best_finished & pool.hypotheses.ended[:, -1]
        return jnp.where(brevity.alpha == 0, settled, pool.finished >= enough)


class _UntilHopeless(_BuiltIn):
    """Stops once no live beam could enter the pool, even one token past the limit."""

    def should_stop(
        self, frontier: Frontier, beams: Beams, pool: Pool, brevity: BrevityPenaltyFn
    ) -> Array:
        longest = self.length(frontier.context.limit + 1, frontier.context)
        return pool.hypotheses.score[:, -1] > _best_live_score(beams, brevity, longest)


class _Axlearn(_UntilHopeless):
    keeps_live_apart = True

    def length(self, generated: Array, context: Context) -> Array:
        return (context.lengths - context.step - 1 + generated)[:, None]

    def finishers(self, frontier: Frontier, candidates: Beams) -> Beams:
        if frontier.menu is not None:  # Any token may complete an item. The pool has room for K.
            beams, scores = frontier.beams, frontier.narrowed(frontier.log_probs, "ends")
            totals, parents, tokens = scores.top_k(beams.live_totals, beams.token.shape[1])
            return frontier.extend(parents, tokens, totals > -jnp.inf)
        endings = frontier.context.endings
        earlier = jnp.tri(endings.shape[-1], k=-1, dtype=jnp.bool_)[None, None]
        repeated = ((endings[..., None] == endings[..., None, :]) & earlier).any(-1)
        finishers = frontier.extend_each(endings, ~repeated)
        if frontier.guided is None:
            return finishers
        # Too many tokens may complete a stop string to try them all, so only candidates do.
        is_listed = (take(endings, candidates.parent) == candidates.token[..., None]).any(-1)
        return concatenate(finishers, candidates.only(candidates.ended & ~is_listed))


class _Flax(_UntilHopeless):
    reach = 2

    def brevity(self, alpha: float | None) -> BrevityPenaltyFn:
        return brevity_penalty_fn(alpha=0.6 if alpha is None else alpha, bp_type="t5")

    def finishers(self, frontier: Frontier, candidates: Beams) -> Beams:
        return candidates.only(candidates.ended)

    def with_fallback(
        self, frontier: Frontier, finishers: Beams, beams: Beams, pool: Pool
    ) -> Beams:
        has_none = (pool.finished == 0) & ~finishers.ended.any(1)
        beams = beams.replace(score=beams.total).end(frontier.at_limit, Status.LENGTH)
        return concatenate(finishers, beams.only(beams.ended & has_none[:, None]))


class _InBeam(_BuiltIn):
    has_pool = False
    acts_on_logits = True


def _best_live_score(beams: Beams, brevity: BrevityPenaltyFn, length: Array) -> Array:
    return brevity(length=length, raw_scores=beams.live_totals.max(1, keepdims=True))[:, 0]


def transformers(early_stopping: bool | Literal["never"] = False) -> Rule:
    """Returns the rule in which EOS candidates among the K best finish, into a pool of K.

    Once the pool is full, `early_stopping=True` stops. False stops when the best live beam, scored
    at its present length, is no better than the pool's worst. "never" scores that beam at the
    most favourable length left, and so loses nothing. With one beam, it is greedy search.
    """
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise ValueError(f"early_stopping must be True, False or 'never', got {early_stopping!r}.")
    return _Transformers(early_stopping is True, early_stopping == "never")  # type: ignore[arg-type]


def ctranslate2(patience: float = 1.0) -> Rule:
    """Returns the rule that stops once round(K × patience) hypotheses have finished.

    It can return that many. With no brevity or coverage penalty, it stops instead once a step's
    best candidate has finished and `num_decodes` hypotheses exist.
    """
    checked = checks.positive("patience", patience)
    if checked.ndim:
        raise ValueError(f"patience must be one number, got shape {checked.shape}.")
    return _CTranslate2(checked)


def axlearn() -> Rule:
    """Returns the rule in which every live beam plus EOS finishes at every step.

    Lengths count the prompt. Beams that reach the limit are in `Result.live`.
    """
    return _Axlearn()


def flax() -> Rule:
    """Returns the rule of Flax's WMT example: EOS candidates among the 2K best finish.

    A number α as `brevity_penalty` is its `alpha`: it ranks by total / ((5 + length) / 6)^α, and is
    0.6 by default. Its `max_decode_len` is `max_new_tokens` + 1. Beams that reach the limit are
    results only if nothing has finished, and are then scored by their totals.
    """
    return _Flax()


def in_beam() -> Rule:
    """Returns fastnn's rule: a finished hypothesis stays in the beam while its score allows.

    Lengths leave out the EOS. With `brevity_penalty=0` this is PaddlePaddle's search.
    """
    return _InBeam()
