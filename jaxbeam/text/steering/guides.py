"""Makes the processors that follow automata over bytes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.processors.automaton import NEVER, distances
from jaxbeam.processors.guide import CONTROL, Guide, Lookup, Quest, Reward
from jaxbeam.text.steering import automata, phrases, promises, words
from jaxbeam.text.steering.automata import DEAD, STOPPED, Automaton
from jaxbeam.text.steering.constraints import Constraints
from jaxbeam.text.steering.vocabulary import Vocabulary

MOST_REQUIRED = 6
"""Each required phrase doubles an automaton's states."""

# Tables that fit these sizes all share one program.
_STATES, _STOP_ENTRIES, _ENTRIES = 2**10, 2**15, 2**17
_OFFERS = 2 * MOST_REQUIRED


class Lead(NamedTuple):
    """What comes before the free part of an output.

    Attributes:
        token: Bytes that the first free token must start with.
        in_word: A letter comes just before the text.
        drops_space: A first space is no part of the text.
    """

    token: bytes
    in_word: bool
    drops_space: bool


@functools.lru_cache(maxsize=8)
def blank(size: int) -> Guide:
    """Returns a guide that does nothing, and has the program of one with stop strings."""
    nothing = np.zeros(1, np.int32)
    return _guide(np.zeros(size, np.uint16), np.zeros((1, 1)), nothing, _STOP_ENTRIES, False)


@functools.lru_cache(maxsize=32)
def guide(
    vocabulary: Vocabulary, settings: Constraints, leads: tuple[Lead, ...], requires_ids: bool
) -> Guide:
    """Returns the guide for `settings`, whose `start` and `shortest` have a row for each lead.

    With `requires_ids`, the required phrases are left to the search.
    """
    has_goal = bool(settings.given("regex", "json_schema", "require"))
    bans = has_goal or bool(settings.suppress) or any(lead.token for lead in leads)
    texts = () if requires_ids else settings.require or ()
    joint, required = _joint(vocabulary, settings, texts, leads, bans)
    automaton, starts, within_token = _with_leads(joint, leads)

    classes, (table,) = automata.over_tokens(vocabulary, automaton.table)
    table = np.where(within_token[table], np.uint16(DEAD), table)
    if has_goal:  # Beams would otherwise fill with one text, and these tokens at different places.
        classes[vocabulary.silent] = CONTROL
    if bans:
        table[:, CONTROL] = DEAD
    distance = distances(table, np.flatnonzero(automaton.accepting).tolist())
    for start in starts:
        if distance[start] == NEVER:
            vocabulary.spell(settings.name, [automaton.shortest(start) or b""])
            raise promises.no_output(settings)

    order = np.lexsort((np.arange(len(table)) != STOPPED, distance))
    number = np.argsort(order).astype(np.uint16)
    room = _ENTRIES if bans else _STOP_ENTRIES
    made = _guide(classes, number[table[order]], distance[order], room, bool(settings.stop))
    return made.replace(
        start=number[starts].astype(np.int32),
        shortest=distance[starts],
        quest=_quest(joint, required, order) if required else None,
        name=settings.name,
        bans=bans,
        has_goal=has_goal,
    )


def _guide(classes: Any, table: np.ndarray, distance: np.ndarray, room: int, stops: bool) -> Guide:
    within = np.searchsorted(distance, np.arange(len(distance)), side="right").astype(np.int32)
    fields: dict[str, Any] = {
        "following": Lookup.of(table.astype(np.uint16, copy=False), room),
        "distances": Lookup.of(distance, _STATES),
        "within": Lookup.of(within, _STATES),
        "width": np.int32(table.shape[1]),
        "start": np.int32(0),
        "stop": np.int32(0 if stops else -1),
    }
    return Guide(classes, **fields)


def _joint(
    vocabulary: Vocabulary,
    settings: Constraints,
    texts: Sequence[str],
    leads: Sequence[Lead],
    bans: bool,
) -> tuple[automata.Product, list[phrases.Requirement]]:
    """Runs all automata together, from the end of the forced prefix. The required ones come first.

    Required phrases are whole words, unless the other settings allow no such text.
    """
    everything = Automaton(np.repeat([[DEAD], [1]], 256, axis=1), np.array([False, True]))
    others = promises.of_text(vocabulary, settings) if bans else [everything]
    stop, prefix = promises.of_stop(vocabulary, settings), settings.forced.encode()
    for whole in (True, False):
        required = [phrases.requirement(vocabulary, x, whole) for x in texts]
        parts, starts = [*(x.automaton for x in required), *others], []
        for lead in leads:
            root = phrases.IN_WORD if lead.in_word else phrases.BETWEEN_WORDS
            firsts = [root] * len(required) + [part.start for part in others]
            starts.append([x.after(at, prefix) for x, at in zip(parts, firsts, strict=True)])
        joint = automata.product(parts, starts, stop)
        if not required or all(joint.automaton.shortest(x) is not None for x in {*joint.starts}):
            break
    return joint, required


def _with_leads(
    joint: automata.Product, leads: Sequence[Lead]
) -> tuple[Automaton, list[int], np.ndarray]:
    """Puts each lead before its start. Also returns the new starts, and where no token may end."""
    table, accepting, _ = joint.automaton
    rows, accepts, within_token, starts = [], [], [], []

    def add(row: np.ndarray, byte: int, following: int, accept: bool, inside: bool) -> int:
        rows.append(np.where(np.arange(256) == byte, following, row))
        accepts.append(accept)
        within_token.append(inside)
        return len(table) + len(rows) - 1

    for lead, state in zip(leads, joint.starts, strict=True):
        if lead.drops_space:
            state = add(table[state], ord(" "), state, accepting[state], False)
        for at in reversed(range(len(lead.token))):
            # The last of several spaces belongs with the next word.
            state = add(
                table[DEAD], lead.token[at], state, False, at > 0 and lead.token[at:] != b" "
            )
        starts.append(state)
    if len(table) + len(rows) > automata.MOST_STATES:
        raise automata.TooLargeError
    automaton = Automaton(np.vstack([table, *rows]), np.append(accepting, accepts) > 0)
    return automaton, starts, np.append(np.zeros(len(table)), within_token) > 0


def _quest(
    joint: automata.Product, required: Sequence[phrases.Requirement], order: np.ndarray
) -> Quest:
    progress = np.zeros(len(order), np.int32)
    offers = np.full((len(order), _OFFERS), NO_TOKEN, np.int32)
    for i, (one, states) in enumerate(zip(required, joint.members.T, strict=False)):
        progress[: len(states)] += one.progress[states]
        offers[: len(states), 2 * i : 2 * i + 2] = one.offers[states]
    progress[STOPPED] = progress.max()
    return Quest(
        Lookup.of(progress[order], _STATES), Lookup.of(offers[order], _STATES * _OFFERS), _OFFERS
    )


@functools.lru_cache(maxsize=32)
def reward(vocabulary: Vocabulary, texts: Sequence[str]) -> Reward:
    """Returns the processor that pays 1 for each token of the usual spelling of `texts`."""
    finder = phrases.finder(phrases.as_words(vocabulary, "boost", texts)[0])
    table = finder.automaton.table
    earned = finder.found[table] - finder.unsure[:, None] * words.LETTERS
    classes, (following, sums) = automata.over_tokens(vocabulary, table, earned)
    partial = finder.partial.astype(np.int16)
    as_last = sums.view(np.int16) - partial[:, None]
    gains = np.stack([as_last + partial[following], as_last])
    fields: dict[str, Any] = {
        "following": Lookup.of(following, _ENTRIES),
        "gains": Lookup.of(gains, 2 * _ENTRIES),
        "classes": classes,
        "width": np.int32(following.shape[1]),
        "num_states": np.int32(len(table)),
        "start": np.int32(phrases.BETWEEN_WORDS),
        "bonus": np.float32(1),
    }
    return Reward(**fields)
