"""Strategies in which a finished hypothesis stays in its slot, and that need no pool."""

import jax
import jax.numpy as jnp

from jaxbeam.core import topk
from jaxbeam.core.arrays import arange, concatenate, take, where
from jaxbeam.core.brevity import BrevityPenaltyFn, PowerPenalty
from jaxbeam.core.pytree import static
from jaxbeam.core.result import Status
from jaxbeam.processors.menu import Ending
from jaxbeam.search.strategy import Beams, Frontier, Strategy


class InSlot(Strategy):
    """The results are the beams themselves."""

    regroupable = True

    num_beams: int = static()


class Greedy(InSlot):
    """Each beam takes its likeliest token."""

    independent = True
    ranks_beams = False
    takes_nested_choices = True  # It stops at the shorter, which is the likelier.

    def choose(self, frontier: Frontier) -> Beams:
        """Returns one child of each beam."""
        return frontier.extend_each(frontier.log_probs.top_k_per_row(1)[1])

    def step(self, frontier: Frontier, state: None) -> tuple[Beams, None]:
        children = self.choose(frontier).end(frontier.at_limit, Status.LENGTH)
        return where(frontier.beams.live, children, frontier.beams), None

    def finish(self, beams: Beams, state: None) -> Beams:
        return beams


class Sample(Greedy):
    """Each beam draws its token."""

    takes_nested_choices = False

    def choose(self, frontier: Frontier) -> Beams:
        assert frontier.key is not None
        keys = jax.vmap(lambda key: jax.random.split(key, self.num_beams))(frontier.key).reshape(-1)
        rows = frontier.log_probs.by_row()
        tokens = topk.draw_k(keys, rows, jnp.zeros((len(keys), 1), jnp.float32), 1)[2]
        return frontier.extend_each(tokens.reshape(-1, self.num_beams, 1))

    def finish(self, beams: Beams, state: None) -> Beams:
        return beams.best(self.num_beams)


class SampleInOrder(Sample):
    """Leaves the samples in the order of their rows."""

    def finish(self, beams: Beams, state: None) -> Beams:
        return beams


class InBeam(InSlot):
    """Finished and live hypotheses compete for the K slots by score."""

    takes_nested_choices = True

    brevity: BrevityPenaltyFn
    num_decodes: int = static()

    @property
    def regroupable(self) -> bool:  # type: ignore[override]
        return isinstance(self.brevity, PowerPenalty)

    def step(self, frontier: Frontier, state: None) -> tuple[Beams, None]:
        beams, num_beams = frontier.beams, self.num_beams
        log_probs, tokens = frontier.log_probs.top_k_per_row(num_beams)
        children = frontier.extend_each(tokens, log_probs > -jnp.inf)
        length = jnp.maximum(1, children.length - children.has(Status.EOS).astype(jnp.int32))
        children = frontier.ranked(children, self.brevity, length)
        # A finished beam offers itself in its first child's place, which keeps the order of ties.
        offers_itself = take(beams.ended, children.parent) & (
            arange(num_beams**2, 2) % num_beams == 0
        )
        offers = where(offers_itself, beams.take(children.parent), children)
        if frontier.ending is Ending.NESTED:
            resumed = frontier.resumed(children)
            offers = concatenate(offers, resumed.only(resumed.live & children.ended))
        return offers.best(num_beams).end(frontier.at_limit, Status.LENGTH), None

    def finish(self, beams: Beams, state: None) -> Beams:
        return beams.best(self.num_decodes)


class Stochastic(InSlot):
    """Stochastic beam search (Kool et al., 2019): K sequences drawn without replacement.

    A score is the total plus Gumbel noise, drawn so that a hypothesis's best child keeps its score.
    """

    ranks_beams = False

    def step(self, frontier: Frontier, state: None) -> tuple[Beams, None]:
        assert frontier.key is not None
        beams = frontier.beams
        noisy, parents, tokens = topk.draw_k(
            frontier.key, frontier.log_probs, beams.live_totals, self.num_beams, beams.score
        )
        children = frontier.extend(parents, tokens).replace(score=noisy).only(noisy > -jnp.inf)
        offers = concatenate(beams.only(beams.ended), children)
        return offers.best(self.num_beams).end(frontier.at_limit, Status.LENGTH), None
