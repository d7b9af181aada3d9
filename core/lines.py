"""Reading `metrics.jsonl`. Imports no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
