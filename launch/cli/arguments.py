"""Arguments that several commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

JobPath = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the job's keys.")]
Lists = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE,VALUE]...", help="Overrides. A key with several values is swept."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, in place of resuming.")]
From = Annotated[
    str | None, typer.Option("--from", metavar="RUN@ROUND", help="Go on from this checkpoint of another run.")
]
Samples = Annotated[
    list[str] | None,
    typer.Option("--data", metavar="NAME=PATH", help="For --check: a sample that stands for site:NAME. Repeatable."),
]
Metrics = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus /metrics and /healthz, over plain HTTP.")
]
MasterAddress = Annotated[str, typer.Option("--master", metavar="HOST:PORT", help="Where the master listens.")]


def with_fork(overrides: list[str] | None, source: str | None) -> list[str]:
    """`--from` is the job's key `fork`."""
    overrides = list(overrides or [])
    if source is not None:
        overrides.append(f"fork={json.dumps(source)}")
    return overrides
