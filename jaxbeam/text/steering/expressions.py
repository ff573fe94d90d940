"""Regular expressions over the bytes of UTF-8, and the automata that accept them."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, dataclass_transform

import numpy as np

from jaxbeam.text.steering.automata import DEAD, MOST_STATES, Automaton, TooLargeError

Ranges = tuple[tuple[int, int], ...]
"""Code points, as ascending pairs of a first one and one past the last."""

_MOST_WORK = 1_000_000


@dataclass_transform(frozen_default=True, eq_default=False)
class Expression:
    """A set of texts. Expressions are compared by identity, so sharing one saves states."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)


class Byte(Expression):
    """One byte of those whose bits are set in `mask`."""

    mask: int


class Chain(Expression):
    """Each of `parts` in turn."""

    parts: tuple[Expression, ...]


class Either(Expression):
    """Any one of `parts`."""

    parts: tuple[Expression, ...]


class Repeat(Expression):
    """`part` from `least` to `most` times, or without bound, with `between` between each two."""

    part: Expression
    least: int
    most: int | None
    between: Expression = Chain(())


class Ahead(Expression):
    """Nothing, where all the rest of the text is in `part`, or is not."""

    part: Expression
    holds: bool


class Behind(Expression):
    """Nothing, where all the text so far is in `part`, or is not. `part` looks neither way."""

    part: Expression
    holds: bool


EMPTY, NOTHING = Chain(()), Either(())
ANY_BYTES = Repeat(Byte(2**256 - 1), 0, None)


def chain(*parts: Expression) -> Expression:
    """Returns the expression for each of `parts` in turn."""
    return NOTHING if NOTHING in parts else Chain(parts)


def either(parts: Iterable[Expression]) -> Expression:
    """Returns the expression for any one of `parts`."""
    possible = tuple(part for part in parts if part is not NOTHING)
    return Either(possible) if possible else NOTHING


def optional(part: Expression) -> Expression:
    """Returns the expression for `part` or no text."""
    return Either((part, EMPTY))


def literal(text: str) -> Expression:
    """Returns the expression for just `text`."""
    return Chain(tuple(Byte(1 << byte) for byte in text.encode()))


def without(ranges: Ranges, others: Ranges) -> Ranges:
    """Returns the code points of `ranges` that are not in `others`."""
    for low, high in others:
        cut = ((x, y) for a, b in ranges for x, y in ((a, min(b, low)), (max(a, high), b)))
        ranges = tuple((a, b) for a, b in cut if a < b)
    return ranges


ALL: Ranges = ((0, sys.maxunicode + 1),)


@functools.lru_cache(maxsize=1024)
def character(ranges: Ranges) -> Expression:
    """Returns the expression for one character of `ranges`."""
    ranges, forms = without(ranges, ((0xD800, 0xE000),)), []
    for more, (lead, low, high) in enumerate(
        [(0, 0, 0x80), (0xC0, 0x80, 0x800), (0xE0, 0x800, 0x10000), (0xF0, 0x10000, ALL[0][1])]
    ):
        forms.append(_encoded(without(ranges, ((0, low), (high, ALL[0][1]))), lead, more))
    return either(forms)


@functools.lru_cache(maxsize=4096)
def _encoded(ranges: Ranges, lead: int, more: int) -> Expression:
    """Returns a byte from `lead` on with the highest bits, then `more` bytes with six bits each."""
    size = 64**more
    blocks: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for block in range(low // size, (high - 1) // size + 1):
            rest = max(low - block * size, 0), min(high - block * size, size)
            blocks.setdefault(block, []).append(rest)
    masks: dict[Ranges, int] = {}
    for block, rests in blocks.items():
        masks[tuple(rests)] = masks.get(tuple(rests), 0) | 1 << (lead + block)
    return either(
        chain(Byte(mask), _encoded(rests, 0x80, more - 1)) if more else Byte(mask)
        for rests, mask in masks.items()
    )


def compiled(expression: Expression) -> Automaton:
    """Returns the automaton that accepts the texts of `expression`."""
    try:
        return _Compiler(expression).automaton()
    except RecursionError:
        raise TooLargeError from None


_Threads = frozenset[int]
_Edges = list[tuple[int, _Threads]]
_END = 0


class _Compiler:
    """The subset construction, on threads that are made as they are reached.

    A thread is a number that stands for all that is left to match: an expression, a count of its
    repeats so far, and the thread after it. One that is past an `Ahead` holds instead two sets of
    threads, for the look ahead and for the match, which must agree.
    """

    def __init__(self, expression: Expression) -> None:
        self._threads: list[Any] = [None]
        self._numbers: dict[Any, int] = {}
        self._known: dict[Any, tuple[bool, _Edges]] = {}
        self._work = 0
        self._behind = list(dict.fromkeys(_looks_behind(expression, set())))
        self._expression, self._free = expression, self._thread(ANY_BYTES, 0, _END)

    def automaton(self) -> Automaton:
        """A state is a set of threads for the expression, and one for each look behind."""
        parts = (self._expression, *self._behind)
        states = [tuple(frozenset([self._thread(part, 0, _END)]) for part in parts)]
        numbers, rows, accepting = {states[0]: 1}, [np.full(256, DEAD, np.uint16)], [False]
        for own, *behind in states:
            looks = [self._step(threads, frozenset()) for threads in behind]
            past = frozenset(x for x, (ends, _) in zip(self._behind, looks, strict=True) if ends)
            ends, own_edges = self._step(own, past)
            edges: list[Any] = [(mask, (threads,)) for mask, threads in own_edges]
            for _, others in looks:
                edges = [(m, (*x, y)) for mask, x in edges for m, y in _split(mask, others)]
            row = np.full(256, DEAD, np.uint16)
            for mask, following in edges:
                if following not in numbers:
                    states.append(following)
                    numbers[following] = len(states)
                    if len(states) >= MOST_STATES:
                        raise TooLargeError
                row[_bytes_of(mask)] = numbers[following]
            rows.append(row)
            accepting.append(ends)
        return Automaton(np.array(rows), np.array(accepting))

    def _thread(self, *key: Any) -> int:
        number = self._numbers.setdefault(key, len(self._threads))
        if number == len(self._threads):
            self._threads.append(key)
        return number

    def _step(
        self, threads: _Threads, past: frozenset[Expression], outer: _Threads = frozenset()
    ) -> tuple[bool, _Edges]:
        """Returns whether the text may end here, and the threads after each set of bytes.

        `past` holds the looks behind that match here. `outer` are the looks ahead that led here.
        """
        if (key := (threads, past, outer)) in self._known:
            return self._known[key]
        ends, seen, stack = False, set(outer), list(threads)
        targets: dict[int, set[int]] = {}
        while stack:
            if (thread := stack.pop()) in seen:
                continue
            seen.add(thread)
            if thread == _END:
                ends = True
                continue
            node, count, rest = self._threads[thread]
            if isinstance(node, Byte):
                targets.setdefault(node.mask, set()).add(rest)
            elif isinstance(node, Ahead | bool):
                may_end, edges = self._look_ahead(thread, past, outer)
                ends |= may_end
                for mask, following in edges:
                    targets.setdefault(mask, set()).update(following)
            else:
                stack += self._unfolded(node, count, rest, past)
        self._work += len(seen) - 1
        if self._work > _MOST_WORK:
            raise TooLargeError
        self._known[key] = ends, _disjoint(targets)
        return self._known[key]

    def _unfolded(self, node: Any, count: int, rest: int, past: frozenset[Expression]) -> list[int]:
        """Returns the threads that one becomes without reading a byte."""
        if isinstance(node, Either):
            return [self._thread(part, 0, rest) for part in node.parts]
        if isinstance(node, Chain):
            for part in reversed(node.parts):
                rest = self._thread(part, 0, rest)
            return [rest]
        if isinstance(node, Behind):
            return [rest] if (node.part in past) == node.holds else []
        threads = [rest] if count >= node.least else []
        if node.most is None or count < node.most:
            has_between = node.between is not Repeat.between
            enough = max(node.least, has_between) if node.most is None else node.most
            again = self._thread(node.part, 0, self._thread(node, min(count + 1, enough), rest))
            threads.append(self._thread(node.between, 0, again) if count and has_between else again)
        return threads

    def _look_ahead(
        self, thread: int, past: frozenset[Expression], outer: _Threads
    ) -> tuple[bool, _Edges]:
        holds, looking, matching = self._threads[thread]
        if isinstance(node := holds, Ahead):
            looking, matching = frozenset([self._thread(node.part, 0, _END)]), frozenset([matching])
            holds, outer = node.holds, outer | {thread}
        look_ends, looks = self._step(looking, past, outer)
        match_ends, matches = self._step(matching, past, outer)
        edges = []
        for whole, matching in matches:
            for mask, looking in _split(whole, looks):
                if looking and self._free not in looking:
                    edges.append((mask, frozenset([self._thread(holds, looking, matching)])))
                elif bool(looking) == holds:
                    edges.append((mask, matching))
        return match_ends and look_ends == holds, edges


def _looks_behind(node: Expression, seen: set[Expression]) -> Iterator[Expression]:
    if node not in seen:
        seen.add(node)
        if isinstance(node, Behind):
            yield node.part
        elif isinstance(node, Chain | Either):
            for part in node.parts:
                yield from _looks_behind(part, seen)
        elif isinstance(node, Repeat | Ahead):
            yield from _looks_behind(node.part, seen)


def _split(mask: int, edges: _Edges) -> Iterator[tuple[int, _Threads]]:
    """Yields the parts of `mask` with the threads of the disjoint `edges` there, or with none."""
    for other, threads in edges:
        if common := mask & other:
            yield common, threads
            if not (mask := mask ^ common):
                return
    yield mask, frozenset()


def _disjoint(targets: dict[int, set[int]]) -> _Edges:
    edges: _Edges = []
    covered = 0
    for mask, threads in targets.items():
        if mask & covered:
            parts = (x for m, old in edges for x in ((m & mask, old | threads), (m & ~mask, old)))
            edges = [part for part in parts if part[0]]
        if mask & ~covered:
            edges.append((mask & ~covered, frozenset(threads)))
        covered |= mask
    return edges


@functools.lru_cache(maxsize=4096)
def _bytes_of(mask: int) -> np.ndarray:
    packed = np.frombuffer(mask.to_bytes(32, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little"))
