"""Processors that follow an automaton whose table has a column for each class of tokens.

Tokens of one class act alike in every state, so a table is far smaller than states × V. The text
layer makes them from automata over bytes.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbeam.core import checks
from jaxbeam.core.arrays import NO_TOKEN, arange, gather, resize, scatter, take
from jaxbeam.core.pytree import PyTree, per_example, static
from jaxbeam.core.topk import Scores
from jaxbeam.processors.base import Context, Regroupable

CONTROL = 0
"""The class of control tokens. They change no state, and a `Guide` allows them only as endings."""

_NO_DEADLINE = np.iinfo(np.int32).max


class Lookup(PyTree):
    """A flat table, padded so that its size rarely makes a new program."""

    values: Array

    @staticmethod
    def of(values: np.ndarray, room: int) -> "Lookup":
        """If `values` fit the `room`, each example carries its own, and so can join any batch."""
        flat = values.reshape(-1)
        if len(flat) <= room:
            return _Carried(np.pad(flat, (0, room - len(flat)), "edge"))  # type: ignore[arg-type]
        missing = (1 << (len(flat) - 1).bit_length()) - len(flat)
        return Lookup(jax.device_put(np.pad(flat, (0, missing), "edge")))

    def at(self, index: Array) -> Array:
        """Returns the entries at `index` [B, ...], in int32. Past the end they repeat the last."""
        return _read(self.values, index)


class _Carried(Lookup):
    values: Array = per_example(1)

    def at(self, index: Array) -> Array:
        return jax.vmap(_read)(self.values, index)


def _read(values: Array, index: Array) -> Array:
    return values.at[index].get(mode="clip", wrap_negative_indices=False).astype(jnp.int32)


class _Follower(Regroupable):
    """Follows each beam through an automaton.

    Attributes:
        classes: [V]. Each token's column.
        width: The number of columns.
        following: [states, width]. The next state.
        start: The first state.
    """

    classes: Array = per_example(1)
    width: Array = per_example()
    following: Lookup
    start: Array = per_example()

    def first(self, context: Context) -> Array:
        """Returns each beam's first state, [B, K]."""
        return jnp.broadcast_to(self.start[:, None], context.history.shape[:2])

    def after(self, states: Array, tokens: Array) -> Array:
        """Returns where `tokens` lead from `states`, both [B, M]."""
        classes = take(self.classes, tokens).astype(jnp.int32)
        moved = self.following.at(states * self.width[:, None] + classes)
        return jnp.where(classes == CONTROL, states, moved)

    def rows(self, table: Lookup, states: Array, vocab_size: int) -> Array:
        """Returns [B, K, V]: every token's entry in the rows `states` [B, K] of `table`."""
        classes = resize(self.classes, vocab_size).astype(jnp.int32)
        return table.at((states * self.width[:, None])[..., None] + classes[:, None])


class Place(NamedTuple):
    """Each beam's state [B, K] and, under a `Quest`, the step at which it must end."""

    state: Array
    deadline: Array | None


class Quest(PyTree):
    """Helps a search to find phrases that the model would not say by itself.

    Attributes:
        progress: [states]. How many of their tokens a hypothesis has.
        offers: [states, `num_offers`]. Tokens that may bring it further, or -1.
    """

    progress: Lookup
    offers: Lookup
    num_offers: int = static()


class Guide(_Follower):
    """Keeps hypotheses to the automaton, and ends those that reach its `stop` state.

    States are numbered by their distance from an accepting one, so that one comparison says
    whether a token leaves a way to finish within the limit. Forced tokens are not followed.

    Attributes:
        distances: [states]. The fewest tokens to an accepting state.
        within: For each distance, how many states are no further.
        stop: 0 if that state ends a hypothesis, and otherwise -1.
        delay: How many free steps it takes to finish a forced prefix.
        shortest: How many tokens an output has at least.
        minimum: `min_new_tokens`.
        name: The settings that it stands for. A search runs without it.
        bans: Otherwise it only ends hypotheses, which takes no pass over the vocabulary.
        has_goal: A hypothesis that is cut short may break its promise.
    """

    distances: Lookup
    within: Lookup
    stop: Array = per_example()
    delay: Array = per_example(default=np.int32(0))
    shortest: Array = per_example(default=np.int32(0))
    minimum: Array = per_example(default=np.int32(0))
    quest: Quest | None = None
    name: str = static(default="")
    bans: bool = static(default=False)
    has_goal: bool = static(default=False)

    @property
    def constrains(self) -> bool:  # type: ignore[override]
        return self.has_goal

    @property
    def may_ban(self) -> bool:  # type: ignore[override]
        return self.bans

    @property
    def stops(self) -> bool:
        """Whether it ends any hypothesis. Only the host can tell."""
        return bool(np.any(self.stop >= 0))

    def for_search(self, bounds: checks.Bounds, minimum: Array, limit: Array) -> Self:
        """Returns the processor as a search with these bounds on its lengths runs it."""
        least, most = checks.known(minimum), checks.known(limit)
        if most is not None and np.any(self.shortest > most):
            raise ValueError(
                f"The shortest output that fits {self.name} has {np.max(self.shortest)} tokens, "
                f"more than max_new_tokens={most.min()}. Raise max_new_tokens."
            )
        waits = self.stops and (least is None or bool(least.any()))
        return self.replace(name="", minimum=minimum, bans=self.bans or waits)

    def init(self, context: Context) -> Place:
        states = self.first(context)
        return Place(states, jnp.full_like(states, _NO_DEADLINE) if self.quest else None)

    def update(self, tokens: Array, context: Context) -> Place:
        place, is_free = context.state, _is_free(context)
        return place._replace(
            state=jnp.where(is_free, self.after(place.state, tokens), place.state)
        )

    def ends(self, states: Array, tokens: Array, context: Context) -> Array:
        """Marks the `tokens` that end their hypotheses after `states`, both [B, M]."""
        return (self.after(states, tokens) == self.stop[:, None]) & _is_free(context)

    def heed(self, scores: Scores, context: Context, totals: Array | None) -> Place:
        """Returns the state with a deadline for each beam that is more likely to end than not.

        A model that may not end invents text, so such a beam takes the shortest way to its goal.
        Beams that compete by their `totals` would also gain by spreading a phrase's cost over
        invented tokens. So once the best would end, all have as long again, and no longer.
        """
        place, step = context.state, context.step[:, None]
        log_probs = scores.normalized() if scores.shift is None else scores
        eos = jnp.broadcast_to(
            context.eos_ids[:, None], (*place.state.shape, context.eos_ids.shape[1])
        )
        chances = jnp.exp(log_probs.shifted(gather(log_probs.values, eos)))
        would_end = (jnp.where(eos == NO_TOKEN, 0, chances).sum(-1) > 0.5) & _is_free(context)
        soonest = step + self.distances.at(place.state)
        if totals is None:
            due = jnp.where(would_end & (soonest > step), soonest, _NO_DEADLINE)
        else:
            best_would = take(would_end, totals.argmax(1).astype(jnp.int32)[:, None])
            due = jnp.where(would_end, soonest, jnp.where(best_would, soonest + step, _NO_DEADLINE))
        return place._replace(deadline=jnp.minimum(place.deadline, due))

    def __call__(self, scores: Array, context: Context) -> Array:
        if not self.bans:
            return scores
        (states, deadline), is_free = context.state, _is_free(context)
        limit = context.limit[:, None]
        left = (limit if deadline is None else jnp.minimum(limit, deadline)) - context.step[:, None]
        # Where it can, it keeps the last step for an EOS.
        furthest = jnp.maximum(jnp.maximum(left - 2, self.distances.at(states) - 1), 0)
        highest = jnp.where(left > 0, self.within.at(jnp.minimum(furthest, left - 1)), 0)
        lowest = jnp.where(context.step < self.minimum, self.stop + 1, 0)[:, None, None]

        following = self.rows(self.following, states, scores.shape[-1])
        allowed = ((following >= lowest) & (following < highest[..., None])) | ~is_free[..., None]
        endings = context.endings
        ended = jax.vmap(self.after, (None, 2), 2)(states, endings)
        ending_scores = jnp.where(self.distances.at(ended) == 0, gather(scores, endings), -jnp.inf)
        return scatter(jnp.where(allowed, scores, -jnp.inf), endings, ending_scores)


def _is_free(context: Context) -> Array:
    return (context.step >= context.prefix_lengths)[:, None]


class Guided(PyTree):
    """A `Guide` and each beam's state [B, K], as a strategy sees them."""

    guide: Guide
    states: Array

    def ends(self, parents: Array, tokens: Array, context: Context) -> Array:
        """Marks the `tokens` that end the beams `parents`, both [B, M]."""
        return self.guide.ends(take(self.states, parents), tokens, context)

    def offers(self) -> Array:
        """Returns the tokens [B, K, M] that may bring each beam further in its quest."""
        quest = self.guide.quest
        assert quest is not None
        places = self.states[..., None] * quest.num_offers + arange(quest.num_offers, 3)
        return quest.offers.at(places)

    def progress(self, parents: Array, tokens: Array) -> Array:
        """Returns how far the beams `parents` are in their quest after `tokens`, both [B, M]."""
        assert self.guide.quest is not None
        return self.guide.quest.progress.at(self.guide.after(take(self.states, parents), tokens))


class Reward(_Follower):
    """Adds `bonus` for each point that a token gains in the automaton.

    Attributes:
        gains: [2, states, width], perhaps negative: for a token that more will follow, and for
            the last one, which keeps nothing for a phrase that it leaves unfinished.
        num_states: The second of those axes.
    """

    compares_beams = True
    may_ban = False

    gains: Lookup
    num_states: Array = per_example()
    bonus: Array = per_example()

    def init(self, context: Context) -> Array:
        return self.first(context)

    def update(self, tokens: Array, context: Context) -> Array:
        return self.after(context.state, tokens)

    def __call__(self, scores: Array, context: Context) -> Array:
        as_last = context.state + self.num_states[:, None]
        at_limit = (context.step + 1 >= context.limit)[:, None]
        gains = self.rows(self.gains, jnp.where(at_limit, as_last, context.state), scores.shape[-1])
        endings, bonus = context.endings, self.bonus[:, None, None]
        columns = take(self.classes, endings).astype(jnp.int32)
        last_gains = self.gains.at((as_last * self.width[:, None])[..., None] + columns)
        ending_scores = gather(scores, endings) + bonus * last_gains.astype(jnp.float32)
        return scatter(scores + bonus * gains.astype(jnp.float32), endings, ending_scores)
