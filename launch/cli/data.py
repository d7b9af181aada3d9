"""The command that looks at a job's data: `stats`."""

import json
import logging
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from fedloom.errors import InputError
from fedloom.launch.cli.arguments import JobPath, Overrides
from fedloom.system.start import import_torch


def _figures(job: Path, overrides: list[str], federation: Path | None, listen: str | None) -> Any:
    from fedloom.federation.user import UserFolder

    if federation and UserFolder.is_one(federation):
        from fedloom.launch.following import submitted_stats

        return submitted_stats(UserFolder(federation), job, overrides)
    import_torch()
    from fedloom.launch.stats import federation_stats, local_stats

    return federation_stats(job, overrides, federation, listen) if federation else local_stats(job, overrides)


def stats(
    job: JobPath,
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page to write.")] = Path("stats.html"),
    federation: Annotated[
        Path | None, typer.Option(metavar="FED|USER", help="Ask this federation's sites, or those of this user.")
    ] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where the sites connect.")] = None,
) -> None:
    """Compare the clients' or the sites' data before training. Prints JSON, and writes a page with plots."""
    from fedloom.report.page import check_name
    from fedloom.report.stats import baseline_file, write_stats

    check_name(out)
    if listen and not federation:
        raise InputError("--listen is for a federation. Remove it, or add --federation.")
    keys = overrides or []
    with redirect_stdout(sys.stderr):  # a task may print
        found = _figures(job, keys, federation, listen)
    print(json.dumps(found), flush=True)
    write_stats(found, out)
    logging.getLogger("fedloom").info("wrote %s and %s", out, baseline_file(out))
