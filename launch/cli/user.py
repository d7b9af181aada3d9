"""The commands of a federation's users: the researchers who submit jobs to its coordinator."""

import json
import logging
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.errors import FedloomError
from fedloom.launch.cli.arguments import Lists
from fedloom.launch.cli.federation import AsJson, confirm_fingerprint, say

if TYPE_CHECKING:
    from fedloom.federation.user import UserFolder
    from fedloom.federation.user_calls import RunRow

user = typer.Typer(help="Submit jobs to a federation, follow them, and fetch their results.", no_args_is_help=True)

Folder = Annotated[Path, typer.Argument(metavar="USER", help="The user's folder.")]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id, from `fedloom user runs`.")]
_FOLLOW_SECONDS = 0.5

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
def join(
    folder: Folder,
    invitation: Annotated[Path, typer.Argument(metavar="INVITE", help="From the coordinator.")],
    fingerprint: Annotated[
        str | None, typer.Option(metavar="SHA256", help="The federation's, as you were told it. Else it asks.")
    ] = None,
) -> None:
    """Join a federation, or take a renewed certificate."""
    from fedloom.federation.user import UserFolder

    ours = UserFolder(folder)
    theirs = ours.join(invitation, partial(confirm_fingerprint, fingerprint))
    say(
        f"The user {ours.name} has joined the federation at {ours.address}, until "
        f"{ours.certificate.not_valid_after_utc:%F}. Compare these with the coordinator's.",
        f"User's fingerprint:       {ours.fingerprint}",
        f"Federation's fingerprint: {theirs}",
    )


@user.command()
def submit(
    folder: Folder,
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job file or a sweep file.")],
    overrides: Lists = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it to its end. Ctrl-C does not cancel it.")] = False,
) -> None:
    """Queue a job with its code, and print the run's id. A sweep gets a run and a line for each point."""
    from fedloom.federation.submission import pack

    ours = _open(folder)
    ids = ours.submit(pack(job, overrides or []))
    print("\n".join(ids), flush=True)
    if not wait:
        return
    ended = [_follow(ours, id) for id in ids]
    if problems := [f"run {run.id} {_ending(run)}" for run in ended if run.state != "finished"]:
        raise FedloomError("\n".join(problems))


def _ending(run: "RunRow") -> str:
    verb = "has failed" if run.state == "failed" else "was cancelled"
    return f"{verb}: {run.error}" if run.error else verb


def _doing(run: "RunRow") -> str:
    if run.waiting_for:
        return "it waits for " + "; ".join(f"{site} ({why})" for site, why in run.waiting_for.items())
    return run.note or (f"round {run.round} of {run.rounds}" if run.rounds and run.started else "")


def _follow(ours: "UserFolder", id: str) -> "RunRow":
    """Log each change until the run has ended, also through a restart of the coordinator."""
    from fedloom.federation.user import Unreachable

    said = ""
    while True:
        try:
            run = ours.run(id)
        except Unreachable:
            news = f"waiting for the coordinator at {ours.address}"
        else:
            if run.has_ended:
                log.info("run %s is %s", id, run.state)
                return run
            news = f"run {id} is {run.state}: {_doing(run)}".removesuffix(": ")
        if news != said:
            log.info("%s", news)
            said = news
        time.sleep(_FOLLOW_SECONDS)


@user.command()
def runs(folder: Folder, as_json: AsJson = False) -> None:
    """List everyone's runs, the oldest first, and what each waits for."""
    rows = list(_open(folder).all_runs())[::-1]
    if as_json:
        print(json.dumps([row.model_dump(mode="json") for row in rows]))
        return
    for row in rows:
        title = f"{row.title} {row.point}".strip()
        detail = row.error.strip().rpartition("\n")[2] or _doing(row)
        say(f"{row.id:>4}  {row.state:<9}  {row.submitted:%F}  {row.submitter:<10}  {title}  {detail}".rstrip())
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
    _open(folder).fetch(id, to)
    say(f"Run {id} is in {to}.")


@user.command()
def cancel(folder: Folder, id: RunId) -> None:
    """End a run of yours. What it has done so far can still be fetched."""
    _open(folder).cancel(id)
    say(f"Run {id} is cancelled.")
