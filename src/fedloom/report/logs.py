"""Messages on standard error. Text from users and peers stays text."""

import logging
import sys

from fedloom.system.text import printable


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time, since the live display stands in for it.
            sys.stderr.write(printable(prefix + record.getMessage()) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # a closed pipe or a full log disk must not stop training


def show_messages(level: int = logging.INFO) -> None:
    logger = logging.getLogger("fedloom")
    logger.setLevel(level)
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())
