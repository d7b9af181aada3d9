"""Checksums of a run's results, by which their readers notice damage."""

import logging
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.system.files import crc_of, read_sealed, write_sealed
from fedloom.system.state_files import versions

CHECKSUMS = "checkpoints/results.json"
ANALYSIS_FILE = "analysis.json"
_RESULTS = ("model.safetensors", "summary.json", "clients.json", ANALYSIS_FILE)
_BEST = "best.safetensors"

log = logging.getLogger("fedloom")


def note_results(run: Path, summary_crc: int, files: Iterable[Path]) -> None:
    """Call before the summary is written, since that says that the run has finished."""
    checksums = {path.name: crc_of(path) for path in files if path.exists()}
    write_sealed(run / CHECKSUMS, checksums | {"summary.json": summary_crc})


def check_result(path: Path) -> None:
    """Raise if this is a run's result, and has changed. Without the run's checkpoints, that cannot be known."""
    if path.name == _BEST:
        _check_best(path)
    elif path.name in _RESULTS:
        expected = _checksums(path.parent).get(path.name)
        if expected is not None and crc_of(path) != expected:
            raise InputError(f"{path} is damaged. Run the job again, which writes it anew from the last checkpoint.")


def _checksums(run: Path) -> dict[str, int]:
    try:
        return read_sealed(run / CHECKSUMS)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError):
        raise InputError(f"{run / CHECKSUMS} is damaged. Run the job again, which writes it anew.") from None


def _check_best(path: Path) -> None:
    """The best model is a link to one of the files in checkpoints/best, whose names end in their checksums."""
    kept = versions(path.parent / "checkpoints" / "best")
    if not kept:
        return
    ending = f"-{crc_of(path):08x}"
    if not any(file.stem.endswith(ending) for _, file in kept):
        raise InputError(f"{path} is damaged. Restore it, or use the run's model.safetensors.")


def checkpointed(run: Path) -> dict[str, Any]:
    """What the run's newest whole manifest says of its progress. It is empty if there is none."""
    for path in sorted(run.glob("checkpoints/round-*/manifest.json"), reverse=True):
        try:
            return dict(read_sealed(path)["progress"])
        except FileNotFoundError:  # the run has gone on meanwhile
            continue
        except (OSError, ValueError, KeyError, TypeError):
            log.warning("%s is damaged, so the run's newest lines cannot be checked", path)
    return {}


def begins_with(path: Path, crc: int | None) -> bool:
    """Whether some first lines of the file have this checksum. With 0 or None, there is nothing to check."""
    if not crc:
        return True
    found = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            found = zlib.crc32(text, found)
            if found == crc:
                return True
    return False


def check_history(run: Path) -> None:
    """Raise unless `metrics.jsonl` has the lines that the newest checkpoint has seen."""
    path = run / "metrics.jsonl"
    if not begins_with(path, checkpointed(run).get("history_crc")):
        raise InputError(
            f"{path} has lost or changed lines. Restore it. To read it as it is, copy it with job.yaml to another "
            "folder."
        )
