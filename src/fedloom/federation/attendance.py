"""Whom a federation's round 1 waits for, and who took no part in a run."""

import logging
from collections.abc import Callable, Sequence

from fedloom.aggregation.reducers.secure import BRING_BACK, SET_MIN_SITES
from fedloom.config.job import Job
from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation.coordinator_folder import Membership
from fedloom.federation.reports import SiteReports
from fedloom.master.base import AnyMaster
from fedloom.master.membership import RemoteWorker
from fedloom.secure.messages import MIN_SITES
from fedloom.system.text import some_of

log = logging.getLogger("fedloom")


def check_count(federation: Membership, count: int | None, min_sites: int) -> None:
    """Raises if a new run, or `fedloom stats`, would wait for ever.

    `count` is `cluster.workers`, if it is given, and `min_sites` is the fewest that the job's sums can have.
    """
    names = federation.names()
    if not names:
        raise InputError(f"{federation.folder} has no site. `fedloom federation add` lets one in.")
    if len(names) < min_sites:
        raise InputError(
            f"server.aggregate: secure needs {min_sites} sites, and the federation has only {some_of(names)}. "
            "`fedloom federation add` lets another in."
        )
    if count and count > len(names):
        raise InputError(
            f"cluster.workers is {count}, but the federation has only {some_of(names, 20)}. Remove that key to wait "
            "for every member, or first let the others in with `fedloom federation add`."
        )


def _advice(job: Job, members: int) -> str:
    """How to start without a site. Under secure sums, a lower `cluster.workers` alone would turn them off."""
    is_secure = Protections.of(job).masks
    if is_secure and members <= MIN_SITES:
        return f" Secure sums need all {members} sites."
    keys = "cluster.workers and round.min_sites" if is_secure else "cluster.workers"
    return f" To start with fewer sites, give their number as {keys}, or use `fedloom federation remove`."


def _choices(job: Job, members: int) -> list[str]:
    """While a secure sum waits for a site. `fedloom retire` is not among them, since approvals pin the members."""
    choices = [BRING_BACK]
    if members <= MIN_SITES:
        return [*choices, f"The run cannot go on without it, since a secure sum needs {MIN_SITES} sites."]
    choices.append(
        "If it is gone for good, use `fedloom federation remove`, and have the other sites approve the job anew. If a "
        "sum was being opened, they must also allow a second one, and the master could tell the lost site's update."
    )
    if not job.round.min_sites:
        choices.append(f"{SET_MIN_SITES} Each site must approve that.")
    return choices


class Attendance:
    """Without a `count`, round 1 waits for every member, also for one that is added meanwhile."""

    def __init__(
        self,
        federation: Membership,
        reports: SiteReports,
        master: AnyMaster,
        count: int | None,
        check: Callable[[], None],
    ) -> None:
        """`check` raises if the job on offer no longer fits the members."""
        self._check = check
        self._federation = federation
        self._reports = reports
        self._master = master
        self._count = count
        self._missing: list[str] = []

    def is_complete(self, workers: Sequence[RemoteWorker]) -> bool:
        self._check()
        run = self._master.store
        is_new = not run.progress.round
        if is_new:
            check_count(self._federation, self._count, run.plan.reducer.min_sites)
        names = self._federation.names()
        joined = {worker.channel.party for worker in workers}.intersection(names)
        missing = [name for name in names if name not in joined]
        wanted = max(1, self._count or len(names))
        complete = len(joined) >= wanted
        if is_new:
            self._missing = [] if complete else missing
            if not complete:
                self._reports.remind(missing, _advice(run.job, len(names)))
            elif missing:
                log.warning("starting without %s, since cluster.workers is %d", some_of(missing, 20), self._count)
        return complete

    def status(self) -> dict[str, object]:
        status = self._reports.status() | {"yet_to_join": self._missing}
        job = self._master.store.job
        if Protections.of(job).masks and self._master.sites.waiting_for:
            status["choices"] = _choices(job, len(self._reports.of_members()))
        return status

    def summary(self, job: str) -> dict[str, object]:
        """The members that took no part, for the run's summary. The log and the audit get them too."""
        run = self._master.store
        took_part = run.roster.parties(max(1, run.progress.round))
        missing = {name: self._reports.why_missing(name) for name in self._federation.names() if name not in took_part}
        for name, reason in missing.items():
            log.warning("the site %s took no part: %s", name, reason)
            self._federation.audit.note("absent", job=job, site=name, reason=reason)
        return {"missing_sites": missing}
