"""`metrics.jsonl`: a line for each round, once."""

import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fedloom.system.files import write_file, writing
from fedloom.system.text import strict

Line = dict[str, Any]


def read_history(path: Path) -> Iterator[Line]:
    """The lines that are whole. A crash may have cut the last one short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and isinstance(line.get("round"), int):
                yield line


log = logging.getLogger("fedloom")


def _encode(line: Line) -> bytes:
    return json.dumps(strict(line), allow_nan=False).encode() + b"\n"


def append(path: Path, line: Line) -> None:
    with writing(path), path.open("ab") as file:
        file.write(_encode(line))


def roll_back(path: Path, last: int, replay: Callable[[Line], object]) -> None:
    """Keep the lines up to round `last`, and show each to `replay`."""
    kept = 0

    def lines() -> Iterator[bytes]:
        nonlocal kept
        for line in read_history(path):
            if line["round"] <= last:
                kept += line["round"] > 0
                replay(line)
                yield _encode(line)

    write_file(path, lines())
    if kept < last:
        log.warning("%s lacks %d of its first %d rounds; the model is not affected", path, last - kept, last)
