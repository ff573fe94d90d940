"""Reads a regular expression with Python's own parser, so that it means what it does in `re`."""

import functools
import re
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from jaxbeam.text.steering import expressions
from jaxbeam.text.steering.expressions import ANY_BYTES, EMPTY, Ahead, Behind, Expression, chain

MOST_CHARACTERS = 5400
"""How long a pattern may be, with its counted repeats written out."""

_NOT_REGULAR = {
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repeat",
}


class Reader:
    """Turns patterns into expressions.

    Attributes:
        name: The setting, for messages.
        literals: The characters that the patterns name one by one, which a model must spell.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.literals: set[str] = set()
        self._looks: list[bool] = []  # for each look that is being read, whether it is behind

    def read(self, pattern: str) -> Expression:
        """Returns the expression for the texts that match all of `pattern`."""
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{self.name} is not a regular expression: {error}.") from None
        parsed = _parser.parse(pattern)
        if (length := _written_out(parsed)) > MOST_CHARACTERS:
            raise ValueError(
                f"{self.name} is too large: with its repeats written out it has {length} "
                f"characters, and the limit is {MOST_CHARACTERS}. Use + or * in place of a high "
                "count, and max_new_tokens to limit the length."
            )
        return self._chain(parsed, parsed.state.flags)

    def character(self, ranges: expressions.Ranges) -> Expression:
        """Returns the expression for one character of `ranges`."""
        return expressions.character(ranges)

    def anchor(self, kind: str, flags: int) -> Expression:
        """Returns the expression for ^, $, \\A, \\Z, \\b or \\B, by the parser's name for it."""
        by_line = flags & re.MULTILINE
        if kind.startswith("AT_BEGINNING"):
            return Behind(_LINE_START if by_line and kind == "AT_BEGINNING" else EMPTY, True)
        if kind == "AT_END":
            return Ahead(
                expressions.optional(
                    chain(expressions.literal("\n"), ANY_BYTES if by_line else EMPTY)
                ),
                True,
            )
        if kind == "AT_END_STRING":
            return Ahead(EMPTY, True)
        before, after = _around_word(flags & re.ASCII)
        differ = kind == "AT_BOUNDARY"
        sides = expressions.either(
            chain(Behind(before, x), Ahead(after, x != differ)) for x in (True, False)
        )
        # Whether \B matches an empty text depends on the version of Python.
        if differ or re.fullmatch(r"\B", ""):
            return sides
        return chain(sides, expressions.either([Behind(EMPTY, False), Ahead(EMPTY, False)]))

    def behind(self, part: Expression, holds: bool) -> Expression:
        """Returns the expression for a look behind."""
        return Behind(chain(ANY_BYTES, part), holds)

    def refusal(self, what: str) -> ValueError:
        """Returns the error for a feature that cannot be used."""
        return ValueError(f"{self.name} has {what}, which is not supported. Write it without.")

    def _chain(self, items: Any, flags: int) -> Expression:
        return chain(*(self._item(op, value, flags) for op, value in items))

    def _item(self, op: Any, value: Any, flags: int) -> Expression:
        if op.name in ("AT", "ASSERT", "ASSERT_NOT") and any(self._looks):
            raise self.refusal("an anchor or a lookaround inside a lookbehind")
        match op.name:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                if op.name == "LITERAL" and not self._looks and not 0xD800 <= value < 0xE000:
                    self.literals.add(chr(value))
                members = tuple(value) if op.name == "IN" else value
                return self.character(_ranges(op, members, flags))
            case "BRANCH":
                return expressions.either(self._chain(items, flags) for items in value[1])
            case "SUBPATTERN":
                _, added, removed, items = value
                kept = (
                    flags & ~(re.ASCII | re.UNICODE) if added & (re.ASCII | re.UNICODE) else flags
                )
                return self._chain(items, (kept | added) & ~removed)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                bound = None if most == _parser.MAXREPEAT else most
                return expressions.Repeat(self._chain(items, flags), least, bound)
            case "AT":
                return self.anchor(value.name, flags)
            case "ASSERT" | "ASSERT_NOT":
                self._looks.append(value[0] < 0)
                part, holds = self._chain(value[1], flags), op.name == "ASSERT"
                if self._looks.pop():
                    return self.behind(part, holds)
                return Ahead(chain(part, ANY_BYTES), holds)
            case "FAILURE":
                return expressions.NOTHING
        raise self.refusal(_NOT_REGULAR.get(op.name, op.name))


_LINE_START = expressions.optional(chain(ANY_BYTES, expressions.literal("\n")))


@functools.cache
def _around_word(flags: int) -> tuple[Expression, Expression]:
    word = expressions.character(
        _ranges(_parser.IN, ((_parser.CATEGORY, _parser.CATEGORY_WORD),), flags)
    )
    return chain(ANY_BYTES, word), chain(word, ANY_BYTES)


def _written_out(items: Any) -> int:
    """Returns the length of the longest branch, where an open repeat counts at its least."""
    length = 0
    for op, value in items:
        if op.name == "BRANCH":
            length += max(map(_written_out, value[1]))
        elif op.name in ("MAX_REPEAT", "MIN_REPEAT"):
            times = max(value[0], 1) if value[1] == _parser.MAXREPEAT else value[1]
            length += times * _written_out(value[2])
        else:
            is_group = op.name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT")
            length += _written_out(value[-1]) if is_group else 1
    return length


@functools.lru_cache(maxsize=4096)
def _ranges(op: Any, value: Any, flags: int) -> expressions.Ranges:
    """Returns the characters that one item of a pattern matches."""
    members = value if op.name == "IN" else [(op, value)]
    if not flags & re.IGNORECASE and all(x.name in ("LITERAL", "RANGE") for x, _ in members):
        spans = ((x, x + 1) if isinstance(x, int) else (x[0], x[1] + 1) for _, x in members)
        return expressions.without(
            expressions.ALL, expressions.without(expressions.ALL, tuple(spans))
        )
    # Only `re` itself knows its classes and its rules of case, so it is shown every character.
    state = _parser.State()
    state.flags = flags if flags & re.ASCII else flags | re.UNICODE
    item = _parser.SubPattern(state, [(op, value)])
    runs = _parser.SubPattern(state, [(_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, item))])
    return tuple(run.span() for run in _compiler.compile(runs).finditer(_every_character()))


@functools.cache
def _every_character() -> str:
    return (
        np.arange(*expressions.ALL[0], dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    )
