"""The `fedloom` command. Each command imports what it needs, so that `--help` does not load torch."""

import json
import logging
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import fedloom.transport  # noqa: F401  (sets gRPC's environment before anything imports it)
from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.launch.signals import STOP_SIGNALS, handling
from fedloom.launch.slurm_command import slurm
from fedloom.report.logs import show_messages
from fedloom.text import printable, strict

app = typer.Typer(
    help="Federated learning for PyTorch.", add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the job's keys.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Start again, in place of resuming.")]
MasterAddress = Annotated[str, typer.Option("--master", metavar="HOST:PORT", help="Where the master listens.")]


class Template(StrEnum):
    IMAGES = "images"
    TABLE = "table"
    LANGUAGE = "language"


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    template: Annotated[Template, typer.Option(help="The kind of data to start from.")] = Template.IMAGES,
) -> None:
    """Write a small task and a commented job, which run as they are."""
    from fedloom.launch.starter import write_starter

    print(printable(write_starter(folder, template)))


@app.command()
def run(
    job: JobFile,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    check: Annotated[bool, typer.Option("--check", help="Only try one batch, and print the job's sizes.")] = False,
) -> None:
    """Run a job: a master and its workers. An unfinished run resumes."""
    if check:
        from fedloom.launch.check import check_job

        for row in check_job(job, overrides or []):
            print(printable(row), flush=True)
    else:
        from fedloom.launch.commands import run_job

        run_job(job, overrides or [], overwrite)


@app.command()
def master(
    job: JobFile,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where workers connect.")],
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Be the master alone. Round 1 starts when cluster.workers workers have joined."""
    from fedloom.launch.commands import be_master

    be_master(job, overrides or [], listen, overwrite)


@app.command()
def worker(
    job: JobFile,
    master: MasterAddress,
    overrides: Overrides = None,
    index: Annotated[
        int | None, typer.Option(min=0, help="Replaces {worker} in the task's keys, and picks the GPU.")
    ] = None,
) -> None:
    """Be a worker. It may start before the master, and join or leave at any time."""
    from fedloom.launch.commands import be_worker

    be_worker(job, overrides or [], master, index)


@app.command()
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


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The file to write.")] = Path("report.html"),
) -> None:
    """Write one HTML page that compares runs, and needs no network."""
    from fedloom.report.page import write_report

    write_report(runs, out)
    print(printable(f"Wrote {out}"))


@app.command("eval")
def evaluate(run: RunFolder, overrides: Overrides = None) -> None:
    """Print the task's metrics for a saved run, as JSON."""
    from fedloom.launch import saved

    print(json.dumps(strict(saved.evaluate(run, overrides or []))))


@app.command()
def export(
    run: RunFolder,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
) -> None:
    """Write a saved run's model for use elsewhere."""
    from fedloom.launch import exporting

    exporting.export(run, folder, merge)
    print(printable(f"Wrote {', '.join(sorted(file.name for file in folder.iterdir()))} in {folder}"))


app.command()(slurm)


@app.command()
def certs(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write.")],
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="NAME", help="A name or address at which workers reach the master. Repeatable."),
    ] = None,
) -> None:
    """Make TLS certificates for a trial."""
    from fedloom.launch.certs import make_certs

    print(printable(make_certs(folder, hosts or [])))


def _stop(number: signal.Signals) -> NoReturn:
    # Not an Exception, which an import or user code might swallow.
    logging.getLogger("fedloom").error("stopped by %s", number.name)
    sys.exit(StoppedError.exit_code)


def main() -> None:
    show_messages()
    try:
        with handling(STOP_SIGNALS, _stop):
            app(prog_name="fedloom")
    except FedloomError as error:
        logging.getLogger("fedloom").log(
            logging.INFO if isinstance(error, StoppedError) else logging.ERROR, "%s", error
        )
        sys.exit(error.exit_code)
