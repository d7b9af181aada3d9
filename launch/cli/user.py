"""The commands of a federation's users: the researchers who submit jobs to its coordinator."""

import json
import logging
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.errors import InputError
from fedloom.launch.cli.arguments import Lists, Samples
from fedloom.launch.cli.federation import AsJson, Fingerprint, Invitation, join_federation, say
from fedloom.system.start import import_torch

if TYPE_CHECKING:
    from fedloom.federation.user import UserFolder

user = typer.Typer(help="Submit jobs to a federation, follow them, and fetch their results.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="USER", help="The user's folder.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id, from `fedloom user runs`.")]

log = logging.getLogger("fedloom")


def _open(folder: Path) -> "UserFolder":
    from fedloom.federation.user import UserFolder

    ours = UserFolder(folder)
    if warning := ours.expiry_warning():
        log.warning("%s", warning)
    return ours


@user.command("init")
def init_user(folder: Folder, name: Annotated[str, typer.Option(help="Your name in the federation.")]) -> None:
    """Make a user's key, and the request to join."""
    from fedloom.federation.user import UserFolder

    made = UserFolder.create(folder, name)
    say(f"Send {folder / 'request.pem'} to the coordinator.", f"User's fingerprint: {made.fingerprint}")


@user.command()
def join(folder: Folder, invitation: Invitation, fingerprint: Fingerprint = None) -> None:
    """Join a federation, or take a renewed certificate."""
    from fedloom.federation.user import UserFolder

    join_federation(UserFolder(folder), invitation, fingerprint)


@user.command()
def submit(
    folder: Folder,
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file or a sweep file.")],
    overrides: Lists = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it to its end. Ctrl-C does not cancel it.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only rehearse the offer here, in an empty folder.")] = False,
    data: Samples = None,
) -> None:
    """Queue a job with its code, and print the run's id. A sweep gets a run and a line for each point."""
    from fedloom.federation.submission import pack
    from fedloom.launch.following import wait_for

    ours = _open(folder)
    if check:
        _rehearse(job, overrides or [], data or [])
        return
    if data:
        raise InputError("--data gives samples for --check. Add that, or leave it out.")
    ids = ours.submit(pack(job, overrides or []))
    print("\n".join(ids), flush=True)
    if wait:
        wait_for(ours, ids)


def _rehearse(job: Path, overrides: list[str], data: list[str]) -> None:
    from fedloom.federation.submission import pack

    packed = pack(job, overrides)
    import_torch()
    from fedloom.launch.rehearsal import parse_samples, rehearse

    samples = parse_samples(data)
    with packed.unpacked() as folder, chdir(folder):  # as at the coordinator
        for run in packed.runs:
            if run.point:
                say(f"point:     {run.point}")
            for line in rehearse(folder / run.file, run.overrides, samples):
                say(line)


@user.command()
def runs(folder: Folder, as_json: AsJson = False) -> None:
    """List everyone's runs, the oldest first, and what each waits for."""
    rows = list(_open(folder).all_runs())[::-1]
    if as_json:
        print(json.dumps([row.model_dump(mode="json") for row in rows]))
        return
    for row in rows:
        detail = row.error.strip().rpartition("\n")[2] or row.doing
        say(f"{row.id:>4}  {row.state:<9}  {row.submitted:%F}  {row.submitter:<10}  {row.label}  {detail}".rstrip())
    if not rows:
        say("No job has been submitted.")


@user.command()
def sites(folder: Folder, as_json: AsJson = False) -> None:
    """List the sites, with when each was last seen and how busy it is."""
    rows = _open(folder).sites()
    if as_json:
        print(json.dumps([row.model_dump(mode="json") for row in rows]))
        return
    for row in rows:
        if row.online:
            state = row.trouble or f"online, with {row.busy} of {row.runs_at_once} runs"
        else:
            state = f"last seen on {row.last_seen:%F at %R} UTC" if row.last_seen else "never seen"
        say(f"{row.name:<12}  {row.version:<8}  {'its certificate has expired' if row.state == 'expired' else state}")
    if not rows:
        say("The federation has no site.")


@user.command()
def fetch(
    folder: Folder, id: RunId, to: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]
) -> None:
    """Copy a run of yours that has ended: its model, metrics, report, job and log."""
    ours = _open(folder)
    ours.fetch(id, to)
    run = ours.run(id)
    say(f"Run {id} is in {to}.")
    if run.state != "finished":
        log.warning("it has no final result, since %s", run.outcome)


@user.command()
def cancel(folder: Folder, id: RunId) -> None:
    """End a run of yours. Its metrics, best model and log can still be fetched."""
    _open(folder).cancel(id)
    say(f"Run {id} is cancelled.")
