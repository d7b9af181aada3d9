"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the job's keys.")]
Lists = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE,VALUE]...", help="Overrides. A key with several values is swept."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, in place of resuming.")]
MasterAddress = Annotated[str, typer.Option("--master", metavar="HOST:PORT", help="Where the master listens.")]
