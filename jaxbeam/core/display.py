"""Shows rows of values in a terminal or a notebook. Whatever they hold stays text."""

import html
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

_MOST_ROWS = 60
# Control characters, line separators, and the marks that reverse the direction of text.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Writes newlines and other control characters as Python escapes."""
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def json_line(value: Any) -> str:
    """Returns JSON in which text is readable, but control characters are escaped."""
    return _INVISIBLE.sub(
        lambda match: f"\\u{ord(match[0]):04x}", json.dumps(value, ensure_ascii=False)
    )


class Printable:
    """Prints as a table, in a terminal and in a notebook."""

    def rows(self) -> list[dict[str, Any]]:
        """Returns the table's rows, each a dict from column to value."""
        raise NotImplementedError

    def __repr__(self) -> str:
        if not (rows := self.rows()):
            return f"{type(self).__name__}()"
        lines = _cells(rows)
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def _repr_html_(self) -> str | None:
        if not (rows := self.rows()):
            return None
        header, *body = ([html.escape(cell) for cell in line] for line in _cells(rows))
        # Notebooks do not typeset `$x$` inside <code>.
        cell = '<td style="text-align:left"><code style="white-space:pre-wrap">{}</code></td>'
        lines = ["".join(map('<th style="text-align:left">{}</th>'.format, header))]
        lines += ["".join(map(cell.format, line)) for line in body]
        return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _cells(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    lines = [list(rows[0])]
    lines += [[visible(str(value)) for value in row.values()] for row in rows[:_MOST_ROWS]]
    if len(rows) > _MOST_ROWS:
        lines.append([""] * (len(rows[0]) - 1) + [f"... and {len(rows) - _MOST_ROWS} more"])
    return lines
