"""The commands that read a run: `status`, `report`, `eval`, `export` and `predict`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedloom.errors import InputError
from fedloom.launch.cli.arguments import Overrides, RunFolder
from fedloom.system.text import printable, strict


def status(
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run folder.")] = None,
    master: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A master to ask, in place of RUN.")] = None,
    job: Annotated[Path | None, typer.Option(help="A job file with the cluster.tls or cluster.proxy to use.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a run's round and workers, and whom it waits for."""
    from fedloom.launch.status import ask_master
    from fedloom.report.run import Run
    from fedloom.report.status_file import folder_status
    from fedloom.report.wording import status_text

    if run and not master:
        found = folder_status(Run(run))
    elif master and not run:
        found = ask_master(master, job)
    else:
        raise InputError("name a run folder or a master: fedloom status RUN, or fedloom status --master HOST:PORT")
    print(json.dumps(strict(found)) if as_json else status_text(found))


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The file to write.")] = Path("report.html"),
) -> None:
    """Write one HTML page that compares runs, and needs no network."""
    from fedloom.report.page import write_report

    write_report(runs, out)
    print(printable(f"Wrote {out}"))


def evaluate(run: RunFolder, overrides: Overrides = None) -> None:
    """Print the task's metrics for a saved run, as JSON."""
    from fedloom.launch import saved

    print(json.dumps(strict(saved.evaluate(run, overrides or []))))


def export(
    run: RunFolder,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
    client: Annotated[str | None, typer.Option(metavar="ID", help="Write this client's own model.")] = None,
    site_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The client's cluster.site_dir.")] = None,
) -> None:
    """Write a saved run's model for use elsewhere."""
    from fedloom.launch import saved

    saved.export(run, folder, merge, client, site_dir)
    print(printable(f"Wrote {', '.join(sorted(file.name for file in folder.iterdir()))} in {folder}"))


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, an exported folder, or a model in one.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The table to score.")],
    overrides: Overrides = None,
) -> None:
    """Print a table with a csv model's answer for each row, as CSV."""
    from fedloom.launch.predict import as_csv, predict

    text = as_csv(predict(run, file, overrides or []))
    if sys.stdout.isatty():
        print(printable(text.replace("\r\n", "\n")), end="")
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
