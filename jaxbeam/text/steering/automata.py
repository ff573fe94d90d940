"""Automata over bytes: how they combine, and how they become tables over tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbeam.text.steering.vocabulary import Vocabulary

DEAD = 0
"""In every automaton, the state that nothing leaves and that accepts nothing."""

MOST_STATES = 2**16 - 1
_MOST_ENTRIES = 2**28


class TooLargeError(ValueError):
    """An automaton would be too large. Whoever catches this knows which settings to name."""


class Automaton(NamedTuple):
    """`table` [states, 256] holds the state after each byte, and `accepting` is [states]."""

    table: np.ndarray
    accepting: np.ndarray
    start: int = 1

    def after(self, state: int, text: bytes) -> int:
        """Returns where `text` leads from `state`."""
        for byte in text:
            state = self.table.item(state, byte)
        return state

    def shortest(self, state: int) -> bytes | None:
        """Returns a shortest text that is accepted from `state`, if any is."""
        texts, queue = {state: b""}, [state]
        for state in queue:
            if self.accepting[state]:
                return texts[state]
            for following, byte in zip(*np.unique(self.table[state], True), strict=True):
                if following not in texts:
                    texts[following] = texts[state] + bytes([byte])
                    queue.append(following)
        return None


class Product(NamedTuple):
    """Several automata run side by side.

    Attributes:
        automaton: It accepts where they all do.
        members: [states, automata]. The state of each of them.
        starts: The state for each of the starts that were asked for.
    """

    automaton: Automaton
    members: np.ndarray
    starts: list[int]


STOPPED = 1
"""The state of a product after a stop string. It accepts, and ignores the rest of the token."""


def product(
    parts: Sequence[Automaton], starts: Sequence[Sequence[int]], stop: Automaton | None
) -> Product:
    """Runs `parts` together from each of `starts`, until `stop` first accepts."""
    every = [*parts, stop] if stop else list(parts)
    used, columns = _byte_classes([part.table for part in every])
    tables = [part.table[:, used] for part in every]
    numbers: dict[bytes, int] = {}
    members = [np.zeros(len(every), np.int32)] * 2

    def accept(states: np.ndarray) -> np.ndarray:
        return np.all([x.accepting[states[:, i]] for i, x in enumerate(parts)], axis=0)

    def number(states: np.ndarray) -> np.ndarray:
        """Returns the product's state for each row of `states`, and notes the new ones."""
        is_alive = (states != DEAD).all(1)
        stops = stop.accepting[states[:, -1]] if stop else np.zeros(len(states), bool)
        result = np.where(is_alive & stops & accept(states), STOPPED, DEAD).astype(np.int32)
        goes_on = is_alive & ~stops
        keys = states[goes_on].view(f"V{4 * len(every)}").ravel().tolist()
        for key in dict.fromkeys(keys):
            if key not in numbers:
                numbers[key] = len(members)
                members.append(np.frombuffer(key, np.int32))
        if len(members) > MOST_STATES:
            raise TooLargeError
        result[goes_on] = list(map(numbers.__getitem__, keys))
        return result

    firsts = number(np.array([[*x, stop.start] if stop else x for x in starts], np.int32))
    rows, done = [np.repeat(np.array([[DEAD], [STOPPED]], np.int32), len(used), axis=1)], 2
    while done < len(members):
        new, done = np.array(members[done:]), len(members)
        following = np.stack([table[new[:, i]] for i, table in enumerate(tables)], axis=-1)
        rows.append(
            number(following.reshape(-1, len(every)).astype(np.int32)).reshape(len(new), -1)
        )
    accepting = accept(np.array(members))
    accepting[[DEAD, STOPPED]] = False, True
    automaton = Automaton(np.concatenate(rows)[:, columns], accepting)
    return Product(automaton, np.array(members), firsts.tolist())


def over_tokens(
    vocabulary: Vocabulary, table: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Runs every token from every state.

    A text's effect is where it leads from each state. Few effects are distinct, so each is worked
    out once, from that of the text without its last byte.

    Args:
        vocabulary: The tokens.
        table: [states, 256].
        weights: Small integers [states, 256], to be summed along each token.

    Returns:
        Each token's class [V], and the effects [1 or 2, states, classes] in uint16: next states,
        then any sums. Class 0 holds the control tokens, and class 1 those that change nothing.
    """
    layers = np.array([table] if weights is None else [table, weights]).astype(np.uint16)
    used, columns = _byte_classes(list(layers))
    by_byte = np.ascontiguousarray(layers[:, :, used].transpose(2, 0, 1))
    nothing = np.zeros_like(by_byte[0])
    nothing[0] = np.arange(len(table))
    effects, numbers = [nothing.tobytes()], {nothing.tobytes(): 0}

    def extended(effect: int, byte_class: int) -> int:
        before = np.frombuffer(effects[effect], np.uint16).reshape(nothing.shape)
        after = by_byte[byte_class].take(before[0], axis=1)
        if weights is not None:
            after[1] += before[1]
        number = numbers.setdefault(key := after.tobytes(), len(effects))
        if number == len(effects):
            effects.append(key)
            if len(effects) * nothing.size > _MOST_ENTRIES or len(effects) > MOST_STATES:
                raise TooLargeError
        return number

    ids, bytes_by_place = vocabulary.columns
    current, known = np.zeros(len(ids), np.intp), np.zeros(0, np.intp)
    for place in bytes_by_place:
        if (missing := len(effects) * len(used) - len(known)) > 0:
            known = np.append(known, np.full(missing, -1))
        pairs = current[: len(place)] * len(used) + columns[place]
        if (new := pairs[known[pairs] < 0]).size:
            for pair in np.flatnonzero(np.bincount(new)).tolist():
                known[pair] = extended(*divmod(pair, len(used)))
        current[: len(place)] = known[pairs]

    is_kept = np.bincount(current) > 0
    is_kept[0] = True
    classes = vocabulary.silent.astype(np.uint16)
    classes[ids] = is_kept.cumsum()[current]
    kept = b"".join(effects[effect] for effect in (0, *np.flatnonzero(is_kept)))
    return classes, np.frombuffer(kept, np.uint16).reshape(-1, *nothing.shape).transpose(1, 2, 0)


def _byte_classes(tables: list[np.ndarray]) -> tuple[list[int], np.ndarray]:
    """Returns one of each class of bytes that the `tables` treat alike, and each byte's class."""
    firsts: dict[bytes, int] = {}
    by_byte = np.ascontiguousarray(np.concatenate(tables).T)
    first = [firsts.setdefault(column.tobytes(), byte) for byte, column in enumerate(by_byte)]
    used = list(firsts.values())
    return used, np.searchsorted(used, first)
