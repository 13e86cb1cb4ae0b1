"""Silencing a library's log messages."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_logs(logger_name: str, pattern: str = "") -> Iterator[None]:
    """Hide the messages of one logger that match `pattern`, or all of them. Errors are never hidden.

    The root logger's name is "". A logger's children are not affected.
    """

    def keep(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or not re.search(pattern, record.getMessage(), re.DOTALL)

    logger = logging.getLogger(logger_name)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
