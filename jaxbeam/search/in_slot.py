"""Strategies in which a finished hypothesis stays in its slot, and that need no pool."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxbeam.core import topk
from jaxbeam.core.arrays import arange, concatenate, take, where
from jaxbeam.core.brevity import BrevityPenaltyFn
from jaxbeam.core.pytree import static
from jaxbeam.core.result import Status
from jaxbeam.search.strategy import Frontier, Nodes, Strategy


class InSlot(Strategy):
    """The results are the beams themselves."""

    num_beams: int = static()

    @property
    def width(self) -> int:
        return self.num_beams

    def finish(self, beams: Nodes, memory: Any) -> Nodes:
        return beams


class Greedy(InSlot):
    """Each beam takes its likeliest token."""

    independent = True
    searches = False

    def init(self, batch: int) -> tuple[Nodes, None]:
        return Nodes.roots(jnp.ones((batch, self.width), jnp.bool_)), None

    def choose(self, frontier: Frontier) -> Nodes:
        """Returns one child of each beam."""
        return frontier.extend_each(topk.top_k_per_row(frontier.log_probs, 1)[1])

    def step(self, frontier: Frontier, memory: None) -> tuple[Nodes, None]:
        children = self.choose(frontier).end(frontier.at_limit, Status.LENGTH)
        return where(frontier.beams.live, children, frontier.beams), None


class Sample(Greedy):
    """Each beam draws its token."""

    def choose(self, frontier: Frontier) -> Nodes:
        assert frontier.key is not None
        keys = jax.vmap(lambda key: jax.random.split(key, self.width))(frontier.key).reshape(-1)
        rows = frontier.log_probs.by_row()
        tokens = topk.draw_k(keys, rows, jnp.zeros((len(keys), 1), jnp.float32), 1)[2]
        return frontier.extend_each(tokens.reshape(-1, self.width, 1))

    def finish(self, beams: Nodes, memory: None) -> Nodes:
        return beams.best(self.width)


class SampleInOrder(Sample):
    """Leaves the samples in the order of their rows."""

    def finish(self, beams: Nodes, memory: None) -> Nodes:
        return beams


class InBeam(InSlot):
    """Finished and live hypotheses compete for the K slots by score."""

    brevity: BrevityPenaltyFn
    num_decodes: int = static()

    def step(self, frontier: Frontier, memory: None) -> tuple[Nodes, None]:
        beams, width = frontier.beams, self.width
        log_probs, tokens = topk.top_k_per_row(frontier.log_probs, width)
        children = frontier.extend_each(tokens, log_probs > -jnp.inf)
        length = jnp.maximum(1, children.length - children.has(Status.EOS).astype(jnp.int32))
        children = frontier.ranked(children, self.brevity, length)
        # A finished beam offers itself in its first child's place, which keeps the order of ties.
        offers_itself = take(beams.ended, children.parent) & (arange(width**2, 2) % width == 0)
        offers = where(offers_itself, take(beams, children.parent), children)
        return offers.best(width).end(frontier.at_limit, Status.LENGTH), None

    def finish(self, beams: Nodes, memory: None) -> Nodes:
        return beams.best(self.num_decodes)


class Stochastic(InSlot):
    """Stochastic beam search (Kool et al., 2019): K sequences drawn without replacement.

    A score is the total plus Gumbel noise, drawn so that a hypothesis's best child keeps its score.
    """

    searches = False

    def step(self, frontier: Frontier, memory: None) -> tuple[Nodes, None]:
        assert frontier.key is not None
        beams = frontier.beams
        noisy, parents, tokens = topk.draw_k(
            frontier.key, frontier.log_probs, beams.live_totals, self.width, beams.score
        )
        children = frontier.extend(parents, tokens).replace(score=noisy).only(noisy > -jnp.inf)
        offers = concatenate(beams.only(beams.ended), children)
        return offers.best(self.width).end(frontier.at_limit, Status.LENGTH), None
