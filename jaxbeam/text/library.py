"""The one place that imports transformers, which takes a while and has notices to print."""

import contextlib
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any


@functools.cache
def transformers() -> Any:
    """Returns the package, without its notice that PyTorch is missing: nothing here needs that."""
    with quiet("transformers"):
        import transformers
        import transformers.generation.configuration_utils
        import transformers.models.auto.tokenization_auto
    return transformers


@contextlib.contextmanager
def quiet(logger: str) -> Iterator[None]:
    """Drops the warnings that this thread sends to one logger."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno > logging.WARNING

    logging.getLogger(logger).addFilter(passes)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(passes)
