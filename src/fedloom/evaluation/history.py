"""`metrics.jsonl`: a line for each round, once."""

import json
import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.system.files import write_file, writing
from fedloom.system.text import strict

Line = dict[str, Any]
#: The parts of a line whose metrics may stop a run, or choose its best model.
STEERING = ("train", "test", "validation", "personal")
#: All the parts that hold the task's metrics. `tests` has them for each named set.
SECTIONS = (*STEERING, "personal_test", "holdout", "tests")
#: The keys that tell what a run has spent, or in a simulation would have.
EPSILONS = ("epsilon", "epsilon_total", "simulated_epsilon")
#: The key of the answers that `eval.generate` keeps.
ANSWERS = "test_answers"
#: The keys that an algorithm's `server.log` may not have.
RESERVED = {
    "round",
    "seconds",
    "time",
    "clients",
    "examples",
    "left_out",
    "updated",
    "unscored",
    "per_client",
    "spread",
    "intervals",
}
#: All the keys that fedloom itself writes.
_OURS = RESERVED | {*SECTIONS, "bytes_up", "bytes_down", "client_bytes_up", "client_bytes_down", "memory", "counts"}
_OURS |= {"empty", "lost_workers", "new_clients", "retired_clients", "noise", "simulated_seconds"}
_OURS |= {*EPSILONS, "delta_total", "uncounted"}
_to_json = json.JSONEncoder(allow_nan=False).encode

log = logging.getLogger("fedloom")


def logged(line: Line) -> Line:
    """What the algorithm has put in `server.log`."""
    found = {key: value for key, value in line.items() if key not in _OURS}
    # An algorithm may log a `staleness` of its own. That of buffered rounds is known by its shape.
    staleness = found.get("staleness")
    if isinstance(staleness, dict) and staleness.keys() == {"mean", "max"}:
        del found["staleness"]
    return found


def read_history(path: Path, start: int = 0) -> Iterator[Line]:
    """The lines that are whole, from the byte `start` on. A crash may have cut the last one short."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(start)
        for text in file:
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and isinstance(line.get("round"), int):
                yield line


def _encode(line: Line) -> bytes:
    try:
        text = _to_json(line)
    except ValueError:  # some number is not finite, which is rare
        text = _to_json(strict(line))
    return text.encode() + b"\n"


def append(path: Path, line: Line, crc: int) -> int:
    """Gives the CRC-32 of all lines so far, given that of those before."""
    text = _encode(line)
    with writing(path), path.open("ab") as file:
        file.write(text)
    return zlib.crc32(text, crc)


def checksum(lines: Iterable[Line]) -> int:
    """The CRC-32 of a file with these lines."""
    return zlib.crc32(b"".join(map(_encode, lines)))


def roll_back(path: Path, last: int) -> int:
    """Keep the lines up to round `last`, and give their CRC-32."""
    return write_file(path, (_encode(line) for line in read_history(path) if line["round"] <= last))


def warn_of_damage(path: Path, last: int) -> None:
    log.warning("%s has lost or changed some of its first %d rounds; the model is not affected", path, last)


def needed_by_rules(path: Path) -> InputError:
    """The refusal of a resume whose rules under `stop` must read damaged lines again."""
    return InputError(
        f"{path} has lost or changed lines, and the rules under 'stop' need them here. Restore it, undo "
        "any change under 'stop', or delete best.safetensors and remove stop.patience."
    )
