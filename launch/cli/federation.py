"""The commands of a federation: `federation` for its coordinator, and `site` for each organisation."""

import json
import logging
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.errors import InputError
from fedloom.launch.cli.arguments import Metrics, Overrides
from fedloom.system.text import counted, printable

if TYPE_CHECKING:
    from fedloom.federation.jobs import OfferRow
    from fedloom.federation.party import PartyFolder

federation = typer.Typer(
    help="Coordinate a federation: let sites and users in, and serve their jobs.", no_args_is_help=True
)
site = typer.Typer(help="Take part in a federation, and decide which jobs run here.", no_args_is_help=True)

FederationFolder = Annotated[Path, typer.Argument(metavar="FED", help="The federation's folder.")]
Folder = Annotated[Path, typer.Argument(metavar="SITE", help="The site's folder.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, from `fedloom site jobs`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Invitation = Annotated[Path, typer.Argument(metavar="INVITE", help="From the coordinator.")]
Fingerprint = Annotated[
    str | None, typer.Option(metavar="SHA256", help="The federation's, as you were told it. Else it asks.")
]


def say(*rows: str) -> None:
    for row in rows:
        print(printable(row).replace("\n", "\\n"))


def _warn_of_expiry(name: str, expires: datetime) -> None:
    from fedloom.federation.identity import expiry_warning

    if warning := expiry_warning(name, expires):
        logging.getLogger("fedloom").warning("%s", warning)


def confirm_fingerprint(expected: str | None, whose: str, fingerprint: str, known: bool) -> None:
    """Whoever can swap a request or an invitation on its way could otherwise take its sender's place."""
    if expected is not None:
        digits = expected.strip().lower().removeprefix("sha256:")
        if f"sha256:{digits}" != fingerprint:
            raise InputError(
                f"the file gives {whose} the fingerprint {fingerprint}, and not the one in --fingerprint, so nothing "
                "has changed. Give all 64 digits. If they differ, the file is not its sender's: ask for it again."
            )
    elif not known and sys.stdin is not None and sys.stdin.isatty():
        print(printable(f"The file gives {whose} this fingerprint:\n  {fingerprint}"), file=sys.stderr)
        if not typer.confirm("Has its sender told you the same by another way, such as a call?", err=True):
            raise InputError("the fingerprint is not confirmed, so nothing has changed. Compare it, and try again.")


def join_federation(ours: "PartyFolder", invitation: Path, fingerprint: str | None) -> None:
    theirs = ours.join(invitation, partial(confirm_fingerprint, fingerprint))
    say(
        f"The {ours.role} {ours.name} has joined the federation at {ours.address}, until "
        f"{ours.certificate.not_valid_after_utc:%F}. Compare these with the coordinator's.",
        f"{ours.role.title()}'s fingerprint:       {ours.fingerprint}",
        f"Federation's fingerprint: {theirs}",
    )


@federation.command("init")
def init_federation(
    folder: FederationFolder,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the sites reach the master.")],
) -> None:
    """Make a federation's authority. Keep its folder private, and back it up."""
    from fedloom.federation.coordinator_folder import Federation

    made = Federation.create(folder, address)
    say(f"Made the federation in {folder}, at {address}.", f"Federation's fingerprint: {made.authority.fingerprint}")


@federation.command()
def add(
    folder: FederationFolder,
    request: Annotated[Path, typer.Argument(metavar="REQUEST", help="A site's or a user's request.pem.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The invitation to write.")],
    fingerprint: Annotated[
        str | None, typer.Option(metavar="SHA256", help="The sender's, as you were told it. Else it asks.")
    ] = None,
) -> None:
    """Let a site or a user in, or renew a certificate. Under secure sums, a new site means new approvals."""
    from fedloom.federation.coordinator_folder import Federation

    ours = Federation(folder)
    name, role, member = ours.add(request, out, confirm=partial(confirm_fingerprint, fingerprint))
    say(
        f"The {role} {name} is a member until {member.expires:%F}. Send it {out}, and compare these by another way.",
        f"{role.title()}'s fingerprint:       {member.fingerprint}",
        f"Federation's fingerprint: {ours.authority.fingerprint}",
    )


@federation.command()
def remove(
    folder: FederationFolder, name: Annotated[str, typer.Argument(metavar="NAME", help="The site or user.")]
) -> None:
    """Shut a site or a user out, within seconds. A user's unfinished runs are cancelled."""
    from fedloom.federation.coordinator_folder import Federation

    role = Federation(folder).remove(name)
    say(f"The {role} {name} is removed.")


@federation.command("list")
def list_sites(folder: FederationFolder) -> None:
    """List the sites and users, with their fingerprints and the days on which their certificates expire."""
    from fedloom.federation.coordinator_folder import Federation

    ours = Federation(folder)
    say(f"Federation at {ours.settings.address}: {ours.authority.fingerprint}")
    for role, members in ours.everyone().items():
        for name, member in members.items():
            say(f"{name:<12} {member.state:<8} {member.expires:%F}  {member.fingerprint}  {role}")
    for warning in ours.expiry_warnings():
        logging.getLogger("fedloom").warning("%s", warning)


@federation.command("serve")
def serve_federation(
    folder: FederationFolder,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen. By default, on the federation's port.")
    ] = None,
    metrics: Metrics = None,
) -> None:
    """Be the coordinator: take the users' jobs, and run each when its sites have approved it and have room."""
    from fedloom.launch import coordinator

    coordinator.serve(folder, listen, metrics)


@federation.command()
def audit(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A federation's or a site's folder.")],
    since: Annotated[str | None, typer.Option(metavar="SHA256", help="A hash that this printed earlier.")] = None,
) -> None:
    """Check the chain of hashes in a folder's audit, and print its last hash. Keep that on another host."""
    from fedloom.federation.audit import Audit

    chain = Audit(folder).verify(since)
    say(f"The chain of {counted(chain.lines, 'line')} is whole. Its last hash is {chain.head}")


@site.command("init")
def init_site(folder: Folder, name: Annotated[str, typer.Option(help="The site's name in the federation.")]) -> None:
    """Make a site's key, its request to join, and its site.yaml."""
    from fedloom.federation.site import SiteFolder

    made = SiteFolder.create(folder, name)
    say(
        f"Send {folder / 'request.pem'} to the coordinator, and name your data in {folder / 'site.yaml'}.",
        f"Site's fingerprint: {made.fingerprint}",
    )


@site.command()
def join(folder: Folder, invitation: Invitation, fingerprint: Fingerprint = None) -> None:
    """Join a federation, or take a renewed certificate. A site that is being served needs no restart."""
    from fedloom.federation.site import SiteFolder

    join_federation(SiteFolder(folder), invitation, fingerprint)


@site.command()
def serve(
    folder: Folder,
    overrides: Overrides = None,
    metrics: Metrics = None,
) -> None:
    """Keep dialling the master, and run each job that is approved."""
    from fedloom.launch import site as serving

    serving.serve(folder, overrides or [], metrics)


def _about(row: "OfferRow") -> str:
    if not row.task:  # the offer is malformed
        return ""
    title = f"{row.title!r:.60} " if row.title else ""
    submitter = f"by {row.submitter} " if row.submitter else ""
    work = "statistics" if row.stats else row.algorithm
    return f"{title}{submitter}{row.task}, {work}, on {', '.join(row.data) or 'no data'}"


@site.command()
def jobs(
    folder: Folder,
    as_json: AsJson = False,
    pending: Annotated[bool, typer.Option("--pending", help="Only those that wait for a person.")] = False,
) -> None:
    """List the jobs that the site has been offered, the oldest first."""
    from fedloom.federation.desk import Desk

    desk = Desk(folder)
    rows = desk.offers(limit=None, state="pending" if pending else None)[::-1]
    if as_json:
        print(json.dumps([row.plain() for row in rows]))
        return
    for row in rows:
        say(f"{row.id}  {row.state:<8}  {row.offered:%F}  {_about(row):.300}  {row.reason}".rstrip())
    if not rows:
        say("No job waits." if pending else "No job has been offered.")
    ours = desk.site
    if (ours.folder / "address").exists():
        _warn_of_expiry(ours.name, ours.certificate.not_valid_after_utc)


@site.command()
def show(folder: Folder, id: JobId) -> None:
    """Print a job's data, what would leave the site, its settings and its code."""
    from fedloom.federation.disclosure import describe, passes_over_bad_cells
    from fedloom.federation.jobs import SiteJob
    from fedloom.federation.site import SiteFolder

    ours = SiteFolder(folder)
    job = SiteJob(ours, id)
    job.note_shown()
    settings = ours.settings()
    print(describe(job, settings))
    if passes_over_bad_cells(job, settings):
        from fedloom.launch.site_job import reading_problem  # it imports torch

        if problem := reading_problem(job, settings):
            say("", "The job may take what it cannot read for a gap, and will not tell its master. Mend this:", problem)


@site.command()
def approve(
    folder: Folder,
    id: JobId,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Later jobs that differ only in such keys need no approval. Repeatable."),
    ] = None,
    expires: Annotated[str | None, typer.Option(metavar="WHEN", help="Such as 30d, 12h or 2030-06-30.")] = None,
) -> None:
    """Let a job run here, within what `fedloom site show` says an approval pins. Its code is then trusted."""
    from fedloom.federation import tuning
    from fedloom.federation.decisions import parse_expiry
    from fedloom.federation.desk import Desk
    from fedloom.federation.jobs import SiteJob

    keys = [key.strip() for listed in allow or [] for key in listed.split(",")]
    desk = Desk(folder)
    row = desk.approve(id, keys, None if expires is None else parse_expiry(expires))
    until = f" until {row.expires.astimezone():%F %R %Z}" if row.expires else ""
    say(f"The job {id} is approved{until}.")
    if row.allowed:
        say(f"So are jobs that differ from it only in {', '.join(row.allowed)}. They share its runs, sums and ε.")
    for key in tuning.unset(SiteJob(desk.site, id).offer(), row.allowed):
        say(f"The job does not set {key}. If that is a typo, approve the job again.")


@site.command()
def refuse(
    folder: Folder, id: JobId, reason: Annotated[str, typer.Option(help="Why. The submitter hears it.")] = ""
) -> None:
    """Refuse a job, or take an approval back. If it is running, it stops within seconds."""
    from fedloom.federation.desk import Desk
    from fedloom.federation.jobs import SiteJob

    desk = Desk(folder)
    holder = SiteJob(desk.site, id).holder
    desk.refuse(id, reason)
    say(f"The job {id} is refused.")
    if holder.id != id and holder.decision().allowed:
        say(f"The approval of {holder.id} still covers others like it. To end that, refuse that job too.")
