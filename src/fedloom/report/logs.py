"""Messages on standard error. Text from users and peers stays text."""

import json
import logging
import os
import sys
from contextlib import suppress
from datetime import datetime
from logging.handlers import WatchedFileHandler
from pathlib import Path

from fedloom.errors import InputError
from fedloom.system.files import writing
from fedloom.system.text import printable

#: `text` or `json`. It is a variable, so that it also holds in every process that a command starts.
FORMAT_VARIABLE = "FEDLOOM_LOG_FORMAT"


def check_format() -> None:
    chosen = os.environ.get(FORMAT_VARIABLE) or "text"
    if chosen not in ("text", "json"):
        raise InputError(f"{FORMAT_VARIABLE} is {chosen!r:.40}. Set it to text or json.")


def _line(record: logging.LogRecord, stamp: str) -> str:
    if os.environ.get(FORMAT_VARIABLE) != "json":
        return stamp + _text(record)
    fields = {"time": _time(record).strip(), "level": record.levelname.lower(), "message": record.getMessage()}
    return json.dumps(fields | {"pid": record.process})


def _stamp(record: logging.LogRecord) -> str:
    """The local time, with its offset so that the logs of several hosts compare. A terminal gets none."""
    if getattr(sys.stderr, "rich_proxied_file", sys.stderr).isatty():
        return ""
    return _time(record)


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds") + " "


def _text(record: logging.LogRecord) -> str:
    prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
    return printable(prefix + record.getMessage())


def _not_ours(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] != "fedloom"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A library may call `logging.basicConfig` at any time, and its handler would print each message again.
        for handler in logging.root.handlers:
            if getattr(handler, "stream", None) is sys.stderr:
                handler.addFilter(_not_ours)
        try:
            # sys.stderr is looked up each time, since the live display replaces it.
            sys.stderr.write(_line(record, _stamp(record)) + "\n")
            sys.stderr.flush()
        except (OSError, ValueError):
            pass  # a closed pipe or a full log disk must not stop training


def show_messages(level: int = logging.INFO) -> None:
    logger = logging.getLogger("fedloom")
    logger.setLevel(level)
    if not any(isinstance(handler, _Handler) for handler in logger.handlers):
        logger.addHandler(_Handler())


class _Stamped(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _line(record, _time(record))


class _FileHandler(WatchedFileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a file that was rotated is opened again, which may fail
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk, standard error still has the message."""


def keep_messages(path: Path) -> None:
    """Also append them to a file, which may be rotated meanwhile. They may quote data, so only its owner reads it."""
    with writing(path):
        path.touch(0o600)
        handler = _FileHandler(path, errors="backslashreplace")
    with suppress(PermissionError):  # it is another user's
        path.chmod(0o600)
    handler.setFormatter(_Stamped())
    logging.getLogger("fedloom").addHandler(handler)
