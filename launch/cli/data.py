"""The command that looks at a job's data: `stats`."""

import json
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fedloom.launch.cli.arguments import JobFile, Overrides


def stats(
    job: JobFile,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")] = Path("stats.html"),
) -> None:
    """Compare the clients' data before training. Prints JSON, and writes a page with plots."""
    from fedloom.launch.stats import local_stats
    from fedloom.report.page import check_name
    from fedloom.report.stats import write_stats

    check_name(out)
    with redirect_stdout(sys.stderr):  # a task may print
        found = local_stats(job, overrides or [])
    print(json.dumps(found), flush=True)
    write_stats(found, out)
    logging.getLogger("fedloom").info("wrote %s", out)
