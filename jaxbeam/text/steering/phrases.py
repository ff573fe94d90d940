"""Automata that find phrases in bytes (Aho and Corasick, 1975)."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbeam.core.arrays import NO_TOKEN
from jaxbeam.text.steering import words
from jaxbeam.text.steering.automata import DEAD, MOST_STATES, Automaton, TooLargeError
from jaxbeam.text.steering.vocabulary import Vocabulary

BETWEEN_WORDS, IN_WORD = 1, 2
"""The two states in which no phrase has begun."""

_BYTES_PER_LOT = 4000


class Phrase(NamedTuple):
    """Bytes to find.

    Attributes:
        text: The bytes.
        starts_word: No letter may come before them.
        ends_word: No letter may come after them.
        worth: The points for finding them.
        partial: The points for just their first byte, their first two, and so on.
        offers: The token that goes on from each of those, or -1.
    """

    text: bytes
    starts_word: bool = False
    ends_word: bool = False
    worth: int = 1
    partial: Sequence[int] = ()
    offers: Sequence[int] = ()


class Finder(NamedTuple):
    """An automaton that accepts where a phrase ends, and what each of its states stands for.

    Attributes:
        automaton: It starts `BETWEEN_WORDS`.
        found: The worth of the phrases that end here.
        unsure: The part of that which is lost if a letter follows.
        partial: The points of the best phrase that has begun.
        offers: A token that goes on with it, or -1.
    """

    automaton: Automaton
    found: np.ndarray
    unsure: np.ndarray
    partial: np.ndarray
    offers: np.ndarray


def finder(phrases: Sequence[Phrase]) -> Finder:
    """Returns the finder of `phrases`, which may overlap."""
    children: list[dict[int, int]] = [{}, {}, {}]
    most = 3 + 2 * sum(len(phrase.text) for phrase in phrases)
    found, unsure, partial, offers = np.zeros((4, most), np.int32)
    offers[:] = NO_TOKEN
    heeds_words = any(phrase.starts_word for phrase in phrases)
    for phrase in phrases:
        in_word_too = heeds_words and not phrase.starts_word
        for state in (BETWEEN_WORDS, IN_WORD) if in_word_too else (BETWEEN_WORDS,):
            for byte, points, offer in itertools.zip_longest(*phrase[:1], *phrase[4:]):
                if (state := children[state].setdefault(byte, len(children))) == len(children):
                    children.append({})
                if points:
                    partial[state], offers[state] = max(partial[state], points), offer
            found[state] += phrase.worth
            unsure[state] += phrase.worth * phrase.ends_word
        if len(children) > MOST_STATES:
            raise TooLargeError

    table = np.zeros((len(children), 256), np.int32)
    # Each state is queued with the row of the longest match that is left if its own fails.
    roots = (BETWEEN_WORDS, IN_WORD) if heeds_words else (BETWEEN_WORDS,)
    queue = [(root, np.where(words.LETTERS, roots[-1], BETWEEN_WORDS)) for root in roots]
    for root, row in queue:
        row[0x80:0xC0] = root  # These bytes go on with a character.
    for state, fallback in queue:
        table[state] = fallback
        for byte, child in children[state].items():
            table[state, byte], shorter = child, fallback[byte]
            found[child] += found[shorter]
            unsure[child] += unsure[shorter]
            if partial[shorter] > partial[child]:
                partial[child], offers[child] = partial[shorter], offers[shorter]
            queue.append((child, table[shorter]))
    table[IN_WORD], size = table[roots[-1]], len(table)
    automaton = Automaton(table, found[:size] > 0, BETWEEN_WORDS)
    return Finder(automaton, found[:size], unsure[:size], partial[:size], offers[:size])


def in_lots(texts: Sequence[str]) -> list[tuple[str, ...]]:
    """Splits a long list, since a table grows with the square of its phrases."""
    lots: dict[int, list[str]] = {}
    size = 0
    for text in sorted(texts):
        lots.setdefault(size // _BYTES_PER_LOT, []).append(text)
        size += len(text.encode())
    return list(map(tuple, lots.values()))


def anywhere(texts: Sequence[str]) -> Automaton:
    """Returns the automaton that accepts wherever one of `texts` ends."""
    return finder([Phrase(text.encode()) for text in texts]).automaton


def nowhere(texts: Sequence[str]) -> Automaton:
    """Returns the automaton of the texts that hold none of `texts`."""
    table, occurs, start = anywhere(texts)
    return Automaton(np.where(occurs[table], DEAD, table), np.arange(len(table)) != DEAD, start)


def as_words(
    vocabulary: Vocabulary, name: str, texts: Sequence[str], whole: bool = True
) -> tuple[list[Phrase], list[list[int]]]:
    """Returns phrases that are worth a point for each token of their usual spelling, and that.

    Points go with the bytes that those tokens cover, so no other spelling gains more.
    """
    spaced = [(" " * words.takes_space(text) + text).encode() for text in texts]
    spellings, phrases = vocabulary.spell(name, spaced), []
    for text, full, tokens in zip(texts, spaced, spellings, strict=True):
        ends = list(itertools.accumulate(len(vocabulary.read([token])) for token in tokens))
        partial = [bisect.bisect(ends, size) for size in range(1, len(full))]
        offers = [tokens[n] if size in ends else NO_TOKEN for size, n in enumerate(partial, 1)]
        skip = len(full) - len(text.encode())
        edges = (whole and words.is_letter(text[0]), whole and words.is_letter(text[-1]))
        phrases.append(Phrase(full[skip:], *edges, len(tokens), partial[skip:], offers[skip:]))
        if skip and ends[0] == 1:  # The space is a token of its own, and so the first step.
            phrases.append(Phrase(full, False, False, 0, partial, offers))
    return phrases, spellings


class Requirement(NamedTuple):
    """The automaton of the texts that hold a phrase, and for each of its states a quest's fields.

    `offers` is [states, 2].
    """

    automaton: Automaton
    progress: np.ndarray
    offers: np.ndarray


def requirement(vocabulary: Vocabulary, text: str, whole: bool) -> Requirement:
    """Returns the requirement of `text`, as a `whole` word or anywhere."""
    phrases, (tokens,) = as_words(vocabulary, "require", [text], whole)
    (table, accepting, start), found, unsure, partial, offers = finder(phrases)
    met = len(table)
    is_met = accepting[:, None] & ~((unsure > 0)[:, None] & words.LETTERS)
    table = np.vstack([np.where(is_met, met, table), np.full(256, met)])
    accepting = np.append(accepting, True)
    progress = np.append(np.maximum(found, partial), np.int32(len(tokens)))
    offers = np.append(np.where(offers == NO_TOKEN, tokens[0], offers), np.int32(NO_TOKEN))
    # At the start of a text or after a bracket, the phrase comes without its space.
    bare = np.full_like(offers, vocabulary.spell("require", [text.encode()])[0][0])
    both = np.where(accepting[:, None], NO_TOKEN, np.stack([offers, bare], axis=1))
    return Requirement(Automaton(table, accepting, start), progress, both)
