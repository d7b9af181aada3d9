"""The commands that start and steer a job: `init`, `run`, `master`, `worker` and `retire`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedloom.errors import InputError, StoppedError
from fedloom.launch.cli.arguments import (
    From,
    JobPath,
    Lists,
    MasterAddress,
    Metrics,
    Overrides,
    Overwrite,
    RunFolder,
    Samples,
    with_fork,
)
from fedloom.launch.exit_file import recording_exit
from fedloom.system.start import import_torch
from fedloom.system.text import printable, some_of

ExitFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="FEDLOOM_EXIT_FILE",
        help="A shared file in which the master leaves its exit code, so that no worker waits for it after its end.",
    ),
]


class TemplateOption(StrEnum):
    IMAGES = "images"
    TABLE = "table"
    LANGUAGE = "language"


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write.")] = Path(),
    template: Annotated[TemplateOption, typer.Option(help="The kind of data to start from.")] = TemplateOption.IMAGES,
) -> None:
    """Write a small task and a commented job, which run as they are."""
    from fedloom.launch.starter import write_starter

    print(printable(write_starter(folder, template)))


def run(
    job: JobPath,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    check: Annotated[bool, typer.Option("--check", help="Only try one batch, and print the job's sizes.")] = False,
    data: Samples = None,
    source: From = None,
) -> None:
    """Run a job: a master and its workers. An unfinished run resumes."""
    if data and not check:
        raise InputError("--data is for --check. To train on those files, give their path as an override.")
    overrides = with_fork(overrides, source)
    import_torch()
    if check:
        from fedloom.launch.rehearsal import check_any_job, parse_samples

        for row in check_any_job(job, overrides, parse_samples(data or [])):
            print(printable(row), flush=True)
    else:
        from fedloom.launch.commands import run_job

        run_job(job, overrides, overwrite)


def sweep(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file or a sweep file.")],
    overrides: Lists = None,
    parallel: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Points at once. By default, as many as cores and GPUs fit.")
    ] = None,
    overwrite: Overwrite = False,
    check: Annotated[bool, typer.Option("--check", help="Only check the points, and list them.")] = False,
    point: Annotated[int | None, typer.Option(min=0, metavar="N", help="Run only this one of the list.")] = None,
    source: From = None,
) -> None:
    """Run a job for each combination of values, and print the table. An unfinished sweep resumes."""
    from fedloom.config.grid import command_line_layer, load_plan

    plan = load_plan(job, command_line_layer(with_fork(overrides, source)))
    import_torch()
    from fedloom.launch.sweep.run import sweep_command

    sweep_command(plan, overwrite, parallel, point, check)


def master(
    job: JobPath,
    overrides: Overrides = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where workers connect.")] = None,
    federation: Annotated[
        Path | None, typer.Option(metavar="FED", help="Offer the job to this federation's sites, at its address.")
    ] = None,
    overwrite: Overwrite = False,
    source: From = None,
    metrics: Metrics = None,
    exit_file: ExitFile = None,
) -> None:
    """Be the master alone. Round 1 starts when cluster.workers workers have joined."""
    overrides = with_fork(overrides, source)
    with recording_exit(exit_file):
        if federation:
            import_torch()
            from fedloom.launch.federation import be_coordinator

            be_coordinator(job, overrides, federation, listen, overwrite, metrics)
        elif listen:
            import_torch()
            from fedloom.launch.commands import be_master

            be_master(job, overrides, listen, overwrite, metrics)
        else:
            raise InputError(
                "say where workers connect, with --listen HOST:PORT, or name a federation with --federation"
            )


def worker(
    job: JobPath,
    master: MasterAddress,
    overrides: Overrides = None,
    index: Annotated[
        int | None, typer.Option(min=0, help="Replaces {worker} in the task's keys, and picks the GPU.")
    ] = None,
    exit_file: ExitFile = None,
    until_finished: Annotated[
        bool, typer.Option("--until-finished", help="Exit with 75, not 0, if a signal comes before the run's end.")
    ] = False,
) -> None:
    """Be a worker. It may start before the master, and join or leave at any time."""
    import_torch()
    from fedloom.launch.commands import be_worker

    finished = be_worker(job, overrides or [], master, index, exit_file)
    if until_finished and not finished:
        raise StoppedError("stopped before the run's end")


def retire(
    run: RunFolder, client: Annotated[str, typer.Argument(metavar="CLIENT", help="Any one of the site's clients.")]
) -> None:
    """Let a run go on without a site. A running master obeys within seconds, and any other when it resumes."""
    from fedloom.master.store import sites

    site, request = sites.retire(run, client)
    print(printable(f"The run goes on without the site of {some_of(site.ids)}. To let it back, delete {request}"))
