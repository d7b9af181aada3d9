"""What a run folder says of its run, finished or not."""

import json
import logging
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fedloom.config import yamlfile
from fedloom.config.jobfile import flatten
from fedloom.config.stored import hides_clients
from fedloom.errors import InputError
from fedloom.evaluation.history import Line, read_history
from fedloom.privacy.covered import keep_covered
from fedloom.system.results import check_history, check_result, checkpointed

_TAIL_BYTES = 64 * 1024

log = logging.getLogger("fedloom")


def numbers_in(data: Any, prefix: str = "") -> dict[str, float]:
    """The finite numbers in nested mappings, under their keys joined by slashes."""
    if not isinstance(data, Mapping):
        return {}
    found = {}
    for key, value in data.items():
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            found[f"{prefix}{key}"] = value
        found |= numbers_in(value, f"{prefix}{key}/")
    return found


def scalars_of(line: Mapping[str, Any]) -> dict[str, float]:
    """What a round adds to curves."""
    return numbers_in({key: value for key, value in line.items() if key not in ("round", "per_client", "memory")})


class RunReader:
    def __init__(self, folder: Path) -> None:
        if not (folder / "job.yaml").is_file() or not (folder / "metrics.jsonl").is_file():
            holds_runs = any(folder.glob("*/metrics.jsonl"))
            advice = f"Name those in it, as in {folder}/*" if holds_runs else "Name the folder that a job had as 'out'."
            raise InputError(f"{folder} is not a run: it lacks job.yaml or metrics.jsonl. {advice}")
        self.folder = folder
        self._warned = False

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The job under dotted keys, fit to show to others: a proxy's address may hold a password."""
        job = yamlfile.read(self.folder / "job.yaml")
        if not isinstance(job, dict):
            raise InputError(f"{self.folder / 'job.yaml'} is not a job. Restore it, or run the job again.")
        return {key: value for key, value in flatten(job).items() if key != "cluster.proxy"}

    @property
    def protects_clients(self) -> bool:
        """Under client-level privacy, no figure of the clients is passed on, whatever the folder holds."""
        return hides_clients(self.settings)

    def lines(self) -> Iterator[Line]:
        """The lines of `metrics.jsonl`. Raises if the run's checkpoint or its summary shows that they are damaged."""
        path = self.folder / "metrics.jsonl"
        read = last = 0
        rounds = self.summary.get("rounds")
        try:
            check_history(self.folder)
            # Counted first, since a master may be adding to them. A crash may have cut the last one short.
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                whole = sum(text.endswith("\n") and not text.isspace() for text in file)
            for line in read_history(path):
                read += 1
                last = line["round"]
                if self.protects_clients:
                    keep_covered(line)
                yield line
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        if whole and not read:
            raise InputError(
                f'{path} has no round in it. It must be UTF-8, with an object such as {{"round": 1}} on each line.'
            )
        if isinstance(rounds, int) and last < rounds:
            raise InputError(
                f"{path} ends at round {last}, but summary.json says that the run did {rounds}. Restore it."
            )
        if read < whole and not self._warned:
            log.warning("%d of the %d lines of %s cannot be read, and are left out", whole - read, whole, path)
            self._warned = True

    def last_lines(self) -> Iterator[Line]:
        """A few lines from the end, for a list of many runs. Unlike `lines`, it looks for no damage."""
        path = self.folder / "metrics.jsonl"
        start = size = path.stat().st_size
        lines: list[Line] = []
        while start and not lines:
            start = max(0, start - max(_TAIL_BYTES, size - start))
            lines = list(read_history(path, start))
        for line in lines:
            if self.protects_clients:
                keep_covered(line)
            yield line

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Empty until the run has ended."""
        return self._json("summary.json")

    @cached_property
    def _progress(self) -> dict[str, Any]:
        return checkpointed(self.folder)

    @property
    def code(self) -> int | None:
        """The checksum of the user's code at the newest checkpoint, if that is known."""
        return self._progress.get("files", {}).get("code")

    @cached_property
    def client_sizes(self) -> dict[str, float]:
        if self.protects_clients:
            return {}
        stored = self._progress.get("client_sizes")  # under a checksum, even while the run goes on
        return numbers_in(stored or self._json("clients.json"))

    def _json(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            check_result(path)
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return {}
        except InputError:
            raise
        except (OSError, ValueError, TypeError, RecursionError) as error:
            log.warning("%s is left out, since it cannot be read: %s", path, error)
            return {}
