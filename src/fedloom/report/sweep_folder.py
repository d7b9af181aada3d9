"""What a sweep's folder says of its points, beside their run folders."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.config.grid import SweepPlan
from fedloom.config.table import TableSettings
from fedloom.errors import InputError
from fedloom.system.files import write_file

MANIFEST = "sweep.json"
# In a point's run folder: all that it printed, why its last attempt failed, and the checksums of its task's files.
LOG = "log.txt"
ERROR = "error.txt"
DATA = "data.json"


@dataclass(frozen=True)
class SweepFolder:
    #: By run folder, each point's variant and swept values.
    points: dict[Path, dict[str, Any]]
    table: TableSettings


def write_manifest(plan: SweepPlan) -> None:
    points = {point.folder.name: point.values for point in plan.points}
    content = {"points": points, "table": plan.table.model_dump(mode="json")}
    write_file(plan.folder / MANIFEST, [json.dumps(content, indent=1, default=str).encode()])


def read_manifest(folder: Path) -> SweepFolder:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        points = {folder.resolve() / name: dict(values) for name, values in content["points"].items()}
        return SweepFolder(points, TableSettings.model_validate(content["table"]))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{folder / MANIFEST} is damaged. Run the sweep again, which writes it anew.") from None


def sweeps_among(folders: Sequence[Path]) -> dict[Path, SweepFolder]:
    return {folder: read_manifest(folder) for folder in folders if (folder / MANIFEST).is_file()}


def has_begun(point: Path) -> bool:
    return (point / "job.yaml").is_file() and (point / "metrics.jsonl").is_file()


def failure_of(point: Path) -> str | None:
    try:
        return (point / ERROR).read_text(errors="replace")
    except OSError:
        return None
