"""The sites' copy of a run's report. They get its pooled figures, and nothing of any one client.

Each site draws the page and the tables itself, so it opens no file that the master has made.
"""

import json
import logging
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.errors import FedloomError
from fedloom.evaluation.history import EPSILONS, SECTIONS
from fedloom.report.page import write_report
from fedloom.report.run import RunReader
from fedloom.system.files import write_file

MAX_BYTES = 32 << 20
#: Of a longer run, the sites get the last rounds.
_MAX_LINES = 10_000
_OF_A_LINE = ("round", "seconds", "intervals", *SECTIONS, *EPSILONS)
_OF_THE_SUMMARY = ("rounds", "reason", "metric", "best", "curves")

log = logging.getLogger("fedloom")


def _only(keys: tuple[str, ...], figures: dict[str, Any]) -> dict[str, Any]:
    return {key: figures[key] for key in keys if key in figures}


def pooled_figures(folder: Path) -> bytes:
    """On the master. A run whose figures are damaged still hands over its model."""
    try:
        run = RunReader(folder)
        lines = deque((_only(_OF_A_LINE, line) for line in run.lines()), _MAX_LINES)
        return json.dumps({"lines": list(lines), "summary": _only(_OF_THE_SUMMARY, run.summary)}).encode()
    except FedloomError as damage:
        log.warning("the sites get no report: %s", damage)
        return b""


def draw_report(content: bytes, job: Job, name: str, folder: Path) -> None:
    """At a site. `name` is what the page calls the run. Figures that make no sense cost only the report."""
    with tempfile.TemporaryDirectory(prefix="fedloom-report-") as scratch:
        run = Path(scratch, name)
        run.mkdir()
        try:
            figures = json.loads(content)
            lines = (json.dumps(_only(_OF_A_LINE, line)).encode() + b"\n" for line in figures["lines"][:_MAX_LINES])
            write_file(run / "metrics.jsonl", lines)
            write_file(run / "summary.json", [json.dumps(_only(_OF_THE_SUMMARY, figures["summary"])).encode()])
            write_file(run / "job.yaml", [yamlfile.dump(job.plain() | {"out": name}).encode()])
            write_report([run], folder / "report.html", csv_folder=folder)
        except Exception as error:
            log.warning("the master's figures give no report: %.300r", error)
