"""A processor that allows few tokens can list them, and a step then looks at no others."""

import enum
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxbeam.core.arrays import (
    NO_TOKEN,
    Tree,
    always_jit,
    arange,
    gather,
    scatter,
    take,
    while_loop,
)
from jaxbeam.core.checks import Bounds
from jaxbeam.core.pytree import PyTree, static
from jaxbeam.core.topk import Scores
from jaxbeam.processors.base import Context, Regroupable

_ENTRIES_AT_ONCE = 64


class Ending(enum.Enum):
    """How the outputs that a `Lister` allows come to their end."""

    EOS = enum.auto()
    """As any other does. In all other cases the menu says when, and the search has no EOS."""
    TOGETHER = enum.auto()
    """All in the same step."""
    APART = enum.auto()
    """In different steps."""
    NESTED = enum.auto()
    """In different steps, and one output may be the start of another."""


class Entries(NamedTuple):
    """Tokens of a menu. One that neither ends its hypothesis nor lets it go on is not allowed."""

    tokens: Array
    ends: Array
    goes_on: Array


class Menu(PyTree):
    """Each beam's allowed tokens in ascending order, perhaps with gaps between them.

    Attributes:
        sizes: [B, K]. How many entries each beam has, gaps included.
        by_beam: What else a subclass keeps for each beam, with leaves [B, K, ...].
        ending: That of its `Lister`.
        kept: Narrows the menu to the entries that end a hypothesis, or that let it go on.
    """

    sizes: Array
    by_beam: Any
    ending: Ending = static()
    kept: Literal["all", "ends", "goes_on"] = static(default="all", kw_only=True)

    def read(self, places: Array) -> Entries:
        """Returns the entries at `places` [B, K, M]. Those past a beam's size are gaps."""
        raise NotImplementedError

    def find(self, tokens: Array) -> Entries:
        """Returns the entries of `tokens` [B, K, M], and gaps for those that are not listed."""
        raise NotImplementedError

    def of(self, beams: Array) -> Self:
        """Returns the menu of the `beams` [B, M]."""
        return self.replace(sizes=take(self.sizes, beams), by_beam=take(self.by_beam, beams))

    def allowed(self, entries: Entries) -> Array:
        """Returns the tokens of `entries`, with -1 for a gap."""
        kept = entries.ends | entries.goes_on if self.kept == "all" else getattr(entries, self.kept)
        return jnp.where(kept, entries.tokens, NO_TOKEN)

    def fold(self, add: Callable[[Tree, Array, Array], Tree], start: Tree, scores: Scores) -> Tree:
        """Shows `add(so_far, tokens, their_scores)` all entries, some [B, K, M] at a time."""

        def add_next(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
            first, so_far = carry
            places = first + arange(_ENTRIES_AT_ONCE, 3) + jnp.zeros_like(self.sizes)[..., None]
            tokens = self.allowed(self.read(places))
            values = jnp.where(tokens < 0, -jnp.inf, scores.shifted(gather(scores.values, tokens)))
            return first + _ENTRIES_AT_ONCE, add(so_far, tokens, values)

        carry, most = (jnp.int32(0), start), self.sizes.max()
        return while_loop(lambda c: c[0] < most, add_next, carry, like=(scores, self))[1]

    @always_jit
    def mask(self, scores: Scores) -> Array:
        """Returns all `scores` [B, K, V], with -inf for the tokens that are not allowed."""
        return self.fold(scatter, jnp.full_like(scores.values, -jnp.inf), scores)


class Lister(Regroupable):
    """A constraint that bans every token but those of its menu."""

    constrains = True

    ending: Ending = static()

    def menu(self, context: Context) -> Menu:
        """Returns what each beam may take next."""
        raise NotImplementedError

    def for_search(self, bounds: Bounds, minimum: Array, limit: Array) -> Self:
        """Returns the processor as a search with these bounds on its lengths runs it."""
        return self

    def __call__(self, scores: Array, context: Context) -> Array:
        return self.menu(context).mask(Scores(scores))


def ends_outputs(processor: object) -> bool:
    """Says whether `processor` ends hypotheses by itself, with no EOS."""
    return isinstance(processor, Lister) and processor.ending is not Ending.EOS
