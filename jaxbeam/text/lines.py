"""Reads the command's input: numbered lines, in batches that do not wait for slow writers."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

import msgspec

from jaxbeam.text import layers

Item = TypeVar("Item")

_LONGEST_LINE = 2**20
_FIRST_BATCH, _LARGEST_BATCH = 128, 256
_PATIENCE_SECONDS = 0.05


class _NotText(ValueError):
    """A fault of one line that the rest of its file is likely to have too."""


def read(file: BinaryIO) -> Iterator[tuple[int, str | ValueError]]:
    """Yields each UTF-8 line with its number, from 1. In place of a bad one comes its error."""
    for number, raw in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
        if len(raw) == _LONGEST_LINE:
            while raw and not raw.endswith(b"\n"):
                raw = file.readline(_LONGEST_LINE)
            yield number, ValueError(f"Line {number} is longer than 1 MiB. Split it.")
        else:
            yield number, _decoded(raw, f"Line {number}")


def _decoded(raw: bytes, name: str) -> str | ValueError:
    try:
        line = raw.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        line = "\0"
    if "\0" in line:
        return _NotText(f"{name} is not UTF-8 text. Save the input with that encoding.")
    if "\r" in line:
        return _NotText(f"{name} holds a lone carriage return. End lines with LF or CRLF.")
    return line


def count(file: BinaryIO) -> int:
    """Counts a file's lines. One that is saved in the wrong way is refused before any work."""
    total = 0
    for total, line in read(file):  # noqa: B007
        if isinstance(line, _NotText):
            raise line
    return total


def record(line: str) -> dict[str, Any]:
    """Returns the fields of a line of JSON. A bare string is a text, and a bare list a chat."""
    try:
        value = msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ValueError(f"Not JSON ({error}). Put one whole object on each line.") from None
    return layers.underscored(value) if isinstance(value, dict) else {"text": value}


def split(fields: dict[str, Any]) -> tuple[Any, Any, layers.Values]:
    """Returns a record's input, its candidates if it has any, and its settings."""
    text, messages, candidates = (fields.pop(x, None) for x in ("text", "messages", "candidates"))
    if (text is None) == (messages is None):
        raise ValueError('It needs either "text" or "messages".')
    # Checked here, because a line may not set the keywords that are only for Python.
    return messages if text is None else text, candidates, layers.checked(fields)


def batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Groups the items that are ready. If reading fails, those before the fault come first.

    The first batch is smaller, so that output starts sooner, but compiles what later ones need.
    """
    ready: queue.Queue[Any] = queue.Queue(_LARGEST_BATCH)

    def produce() -> None:
        try:
            for item in items:
                ready.put(item)
            ready.put(StopIteration())
        except Exception as error:
            ready.put(error)

    threading.Thread(target=produce, daemon=True).start()
    size = _FIRST_BATCH
    batch: list[Item] = []
    while True:
        try:
            item = ready.get(timeout=_PATIENCE_SECONDS if batch else None)
        except queue.Empty:
            item = None
        if item is not None and not isinstance(item, Exception):
            batch.append(item)
            if len(batch) < size:
                continue
        if batch:
            yield batch
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            raise item
        size, batch = _LARGEST_BATCH, []
