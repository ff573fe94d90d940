"""Reads the command's input: numbered lines, in batches that do not wait for slow writers."""

import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

Item = TypeVar("Item")

_LONGEST_LINE = 2**20
_FIRST_BATCH, _LARGEST_BATCH = 128, 256
_PATIENCE_SECONDS = 0.05


def read(file: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yields each UTF-8 line with its number, from 1."""
    for number, raw in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
        if len(raw) == _LONGEST_LINE:
            raise ValueError(f"Line {number} is longer than 1 MiB. Split it.")
        try:
            line = raw.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            line = "\0"
        if "\0" in line:
            raise ValueError(f"Line {number} is not UTF-8 text. Save the input with that encoding.")
        if "\r" in line:
            raise ValueError(
                f"Line {number} holds a lone carriage return. End lines with LF or CRLF."
            )
        yield number, line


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
