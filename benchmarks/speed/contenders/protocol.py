"""How a contender's script gets its orders from the benchmark, and reports its rounds."""

import argparse
import json
import os
import time
from pathlib import Path


class Log:
    """Writes the lines of fedloom's `metrics.jsonl` that the benchmark reads, and the server's process id."""

    def __init__(self, out: Path) -> None:
        self._path, self._round, self._clock = out / "metrics.jsonl", 0, time.monotonic()

    def round(self, clients: int, **more: object) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._round += 1
        self.write(round=self._round, seconds=self._clock - before, clients=clients, pid=os.getpid(), **more)

    def write(self, **line: object) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--network", default="many")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--lr", type=float)
    parser.add_argument("--parameters", type=int)
    parser.add_argument("--workers", type=int, choices=(1, 2), default=2)
    return parser.parse_args()
