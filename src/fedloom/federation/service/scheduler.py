"""Which runs go on, and at which sites.

A new run gets a master, which imports the job and makes the offer. If the sites are ready, that master goes on.
If not, it is stopped, so that a run which waits costs no memory, and another starts when they are. The oldest run
whose sites have approved goes first, and holds its place at each of them. A run that a site holds up makes way.

The audit hears of each change before the store does. So a kill may leave a line too many, but never one too few.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fedloom.errors import InputError, StoppedError
from fedloom.federation import identity
from fedloom.federation.calls import MAX_JOBS, MAX_REASON
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.policy import HELD
from fedloom.federation.reports import SiteReport, SiteReports
from fedloom.federation.service.masters import Endpoint, Exit, MasterProcess
from fedloom.federation.service.presence import Presence
from fedloom.federation.service.store import RunPaths, Store, StoredRun
from fedloom.federation.user_calls import RunRow, RunState, SiteRow
from fedloom.system.text import one_line, some_of

#: So many masters may live whose runs have no sites yet. Up to the second, a user who has none of them may start one,
#: so that nobody waits behind another's long sweep, or behind code that hangs.
_MAX_LOADING = 2
_MAX_LOADING_USERS = 4
_LOAD_SECONDS = 1800.0
#: A master that has made its offer waits so long for the sites, or the second while other runs need its place.
_LINGER_SECONDS = 10.0
_SHORT_LINGER_SECONDS = 1.0
#: A run makes way when a site has held it up for so long. If the site has failed at it, it rests for the second.
_STALL_SECONDS = 30.0
_REST_SECONDS = 300.0
#: A site that has stopped a run for a new approval has so long to say so in a poll.
_HOLD_SECONDS = 5.0
#: A run fails when its master has died so often in a row without finishing a round.
_MAX_DEATHS = 3
_MAX_ERROR = 20_000
_MAX_AUDITED_ERROR = 1000
_WAITING_PHASE = "waiting"
_LAST_PHASES = ("saving", "ending")
_WILLING = SiteReport("approved")
_BUSY = "it is busy with other runs"
_WHY_NOT = {"absent": "it is not connected", "pending": "it has yet to approve the job", "approved": _BUSY}

log = logging.getLogger("fedloom")


class SiteAssignment(NamedTuple):
    """A job that a site is to know of."""

    job: str
    offer: Path
    why_plain: str
    #: Whether the site is to work on it now, and where its master listens, if it does yet.
    is_due: bool = False
    endpoint: Endpoint | None = None


@dataclass
class _Entry:
    """A run that has not ended, or whose master has not."""

    run: StoredRun
    master: MasterProcess | None = None
    #: The last of its masters' offers that the scheduler has acted on.
    endpoint: Endpoint | None = None
    #: Writes what the sites say of its offer to the log and the audit.
    reports: SiteReports | None = None
    #: The sites at which it takes up room.
    seats: set[str] = field(default_factory=set)
    deaths: int = 0
    stalled_at: float = math.inf
    rests_until: float = 0.0


class Scheduler:
    """One thread calls `step`. Any may call the rest."""

    def __init__(self, federation: Federation, store: Store) -> None:
        #: Guards all of this object. It is notified when a site's assignments change.
        self.changed = threading.Condition()
        #: Set when a step has something to do.
        self.due = threading.Event()
        #: The sites for which a master is loading a job, so that they may soon need a process.
        self.loading_for: set[str] = set()
        self.stepped_at = time.monotonic()
        self._federation = federation
        self._store = store
        self._entries = {run.id: _Entry(run) for run in store.unfinished()}
        self._sites = {row.name: Presence.of(row) for row in store.sites()}
        self._members: dict[str, str] = {}
        self._assignments: dict[str, list[SiteAssignment]] = {}
        for entry in self._entries.values():
            if entry.run.state == "running":
                entry.seats = set(entry.run.sites)
                log.info("run %s goes on", entry.run.id)

    # For the sites

    def presence(self, site: str) -> Presence:
        with self.changed:
            return self._sites.setdefault(site, Presence(site))

    def assignments(self, site: str) -> list[SiteAssignment]:
        return self._assignments.get(site, [])

    def endpoint_for(self, site: str, job: str) -> Endpoint | None:
        return next((given.endpoint for given in self.assignments(site) if given.job == job), None)

    # For the users

    def check_room(self, user: str, count: int) -> None:
        settings = self._federation.settings
        with self.changed:
            queued = Counter(entry.run.submitter for entry in self._entries.values() if not entry.run.has_ended)
        limits = (
            (f"{user} has", queued[user], "max_runs_per_user", settings.max_runs_per_user),
            ("the queue has", queued.total(), "max_runs", settings.max_runs),
        )
        for who, present, key, limit in limits:
            if present + count > limit:
                raise InputError(
                    f"{who} {present} unfinished runs, so {count} more would pass this federation's {key} of {limit}. "
                    "Submit fewer, or wait for some or cancel them."
                )

    def add(self, runs: Sequence[StoredRun], files: str) -> None:
        """Queue all or none, and give each its id. All are one user's. `files` is the hash of what they have sent."""
        with self.changed:
            self.check_room(runs[0].submitter, len(runs))
            for run, id in zip(runs, self._store.new_ids(len(runs)), strict=True):
                run.id = id
                self._audit(run, "submitted", title=run.title, overrides=run.overrides, sha256=files)
            self._store.save(*runs)
            for run in runs:
                self._entries[run.id] = _Entry(run)
                log.info("%s has submitted run %s: %s", run.submitter, run.id, one_line(run.label))
            self.due.set()

    def run(self, id: str) -> StoredRun:
        with self.changed:
            entry = self._entries.get(id)
            return entry.run.model_copy() if entry else self._store.get(id)

    def rows(self, limit: int, before: str | None) -> list[RunRow]:
        stored = self._store.newest(limit, before)
        with self.changed:
            return [(self._entries[run.id].run if run.id in self._entries else run).row() for run in stored]

    def cancel(self, id: str) -> None:
        with self.changed:
            entry = self._entries.get(id)
            if entry is None or entry.run.has_ended:
                raise InputError(f"run {id} has ended already: it is {self.run(id).state}")
            self._end(entry, "cancelled")
            self.due.set()

    def await_master(self, id: str) -> None:
        """For a run that has ended. After a cancel, its master takes a moment to write its last files."""
        with self.changed:
            entry = self._entries.get(id)
            master = entry.master if entry else None
        if master:
            master.join()

    def site_rows(self) -> list[SiteRow]:
        members = self._federation.members()
        with self.changed:
            busy = self._seats_taken()
            present = {name: member for name, member in members.items() if not member.removed}
            return [self.presence(name).row(member.state, busy[name]) for name, member in present.items()]

    # Its own thread

    def step(self) -> None:
        self.stepped_at = time.monotonic()
        if not self._entries:
            return
        members = self._federation.fingerprints()
        users = self._federation.users()
        with self.changed:
            self._members = members
            for entry in list(self._entries.values()):
                user = users.get(entry.run.submitter)
                if not entry.run.has_ended and (user is None or user.removed):
                    self._end(entry, "cancelled", f"the user {entry.run.submitter} has been removed")
                self._follow_master(entry)
                if entry.run.has_ended and entry.master is None:
                    del self._entries[entry.run.id]
            self._give_seats()
            self._start_and_stop_masters()
            self._publish()

    def stop(self) -> None:
        """Have each master save its run, and wait for that. The next coordinator goes on with them."""
        masters = [entry.master for entry in self._entries.values() if entry.master]
        for master in masters:
            master.stop()
        for master in masters:
            master.join()

    def _live(self) -> Iterator[_Entry]:
        return (entry for entry in self._entries.values() if not entry.run.has_ended)

    def _audit(self, run: StoredRun, event: str, **fields: object) -> None:
        self._federation.audit.note(event, run=run.id, user=run.submitter, **fields)

    def _end(self, entry: _Entry, state: RunState, error: str = "") -> None:
        run = entry.run
        reason = {"reason": error[-_MAX_AUDITED_ERROR:]} if error else {}
        self._audit(run, state, job=run.job, **reason)
        if entry.master:
            entry.master.stop()
        run.state = state
        run.ended = identity.now()
        run.error = error[-_MAX_ERROR:]
        run.note = ""
        run.waiting_for = {}
        self._store.save(run)
        if state == "failed":
            log.warning("run %s has failed: %s", run.id, one_line(run.error))
        else:
            log.info("run %s %s", run.id, "has finished" if state == "finished" else "is cancelled")

    def _make_way(self, entry: _Entry, why: str) -> None:
        """Back to waiting. It keeps its seats until its master has ended."""
        self._audit(entry.run, "paused", job=entry.run.job, reason=why)
        entry.run.state = "waiting"
        self._store.save(entry.run)
        log.info("run %s waits again, since %s", entry.run.id, why)

    # What the masters have done

    def _follow_master(self, entry: _Entry) -> None:
        run = entry.run
        master = entry.master
        if master is None:
            if run.state == "waiting" and run.terms and run.members != self._members:
                run.terms = None  # so that a master makes the offer anew
            return
        ending = master.exit  # first, so that all that came before it is seen below
        endpoint = master.endpoint
        if not run.has_ended:
            self._note_progress(entry, master)
            if endpoint and endpoint is not entry.endpoint:
                self._note_offer(entry, endpoint)
        entry.endpoint = endpoint
        if ending:
            entry.master = None
            entry.stalled_at = math.inf
            if not run.has_ended:
                self._note_exit(entry, ending, master.stopping)
            if run.state != "running":
                entry.seats.clear()
        elif not (master.has_loaded or run.has_ended) and time.monotonic() - master.since > _LOAD_SECONDS:
            self._end(entry, "failed", f"its master has not loaded the job within {_LOAD_SECONDS:g} s")

    def _note_progress(self, entry: _Entry, master: MasterProcess) -> None:
        run = entry.run
        progress = master.progress
        if progress.round != run.round:
            entry.stalled_at = math.inf
        if progress.round > run.round:
            entry.deaths = 0
        run.round = progress.round
        run.rounds = progress.rounds
        if run.state == "running" and not run.has_begun and not progress.phase.startswith(_WAITING_PHASE):
            run.has_begun = True
            self._store.save(run)

    def _note_offer(self, entry: _Entry, endpoint: Endpoint) -> None:
        run = entry.run
        is_new = endpoint.job != run.job
        run.job = endpoint.job
        run.terms = endpoint.terms
        run.members = self._members
        if is_new:
            entry.reports = None
            entry.seats.clear()
            log.info("run %s is on offer as the job %s", run.id, run.job)
            self._audit(run, "queued", job=run.job, sites=self._sites_of(run))
            if run.state == "running":
                self._make_way(entry, "its job is offered anew")
        self._store.save(run)

    def _note_exit(self, entry: _Entry, ending: Exit, was_told: bool) -> None:
        if not (ending.error or ending.crash):
            if entry.run.state == "running" or not was_told:
                self._end(entry, "finished")
        elif was_told:
            return
        elif ending.error and HELD in str(ending.error):  # as when an approval's runs are spent
            entry.rests_until = time.monotonic() + _HOLD_SECONDS
            self._make_way(entry, one_line(str(ending.error))[:MAX_REASON])
        elif ending.error and not isinstance(ending.error, StoppedError):
            self._end(entry, "failed", str(ending.error))
        else:
            entry.deaths += 1
            how = ending.crash or "was stopped"
            if entry.deaths >= _MAX_DEATHS:
                self._end(entry, "failed", f"its master {how}, {entry.deaths} times in a row. Its log.txt may say why.")
            else:
                log.warning("the master of run %s %s, and will be started again", entry.run.id, how)

    # Who goes next

    def _sites_of(self, run: StoredRun) -> list[str]:
        assert run.terms
        named = run.terms.sites
        return [site for site in self._members if named is None or site in named]

    def _seats_taken(self) -> Counter[str]:
        return Counter(site for entry in self._entries.values() for site in entry.seats)

    def _needs(self, run: StoredRun) -> tuple[list[str], int]:
        """The sites that count towards a run's going on, and how many of them it needs."""
        assert run.terms
        sites = self._sites_of(run)
        count = run.terms.to_begin
        if run.has_begun:
            sites = [site for site in sites if site in run.sites] or sites
            count = run.terms.to_go_on or count
        return sites, min(count or len(sites), len(sites))

    def _hear_sites(self, entry: _Entry) -> dict[str, SiteReport]:
        run = entry.run
        if entry.reports is None:
            entry.reports = SiteReports(self._federation.about(run=run.id), run.job)
        heard = {site: self.presence(site).report_on(run.job) for site in self._sites_of(run)}
        for site, report in heard.items():
            if report.state == "approved":
                entry.reports.note(site, _WILLING)  # its master records how it fails
            elif report.state == "pending" or (report.state == "refused" and site not in entry.seats):
                entry.reports.note(site, report)
        return heard

    def _give_seats(self) -> None:
        taken = self._seats_taken()
        #: A site keeps a job's files under its id, so it works on one run of a job at a time.
        at_work = {(site, entry.run.job) for entry in self._entries.values() for site in entry.seats}
        for entry in self._live():
            run = entry.run
            if run.terms is None:
                run.note = "its job is being loaded"
                run.waiting_for = {}
                continue
            heard = self._hear_sites(entry)
            approving = [site for site, report in heard.items() if report.state == "approved"]
            free = [
                site
                for site in approving
                if taken[site] < self.presence(site).runs_at_once and (site, run.job) not in at_work
            ]
            if run.state == "running":
                claimed = free
                self._seat(entry, claimed)
                entry.seats -= {site for site, report in heard.items() if report.state == "refused"}
                self._watch_for_stall(entry, heard)
            else:
                claimed = self._try_to_start(entry, heard, approving, free)
            taken.update(claimed)
            at_work.update((site, run.job) for site in claimed)

    def _try_to_start(
        self, entry: _Entry, heard: dict[str, SiteReport], approving: list[str], free: list[str]
    ) -> list[str]:
        """Gives the sites at which it takes room, or holds its place."""
        run = entry.run
        sites, needed = self._needs(run)
        run.waiting_for = {site: _why_not(heard[site]) for site in sites if site not in approving}
        if len(sites) - len(run.waiting_for) < needed or not sites:
            run.note = f"it waits for {some_of(list(run.waiting_for), 20)}" if sites else "it has no site"
            return []
        if time.monotonic() < entry.rests_until:
            run.waiting_for = {site: one_line(report.reason) for site, report in heard.items() if report.reason}
            run.note = "a site has stopped it, so it is tried again later"
            return []
        if sum(site in free for site in sites) < needed or (entry.master and entry.master.stopping):
            run.waiting_for |= {site: _BUSY for site in approving if site not in free}
            run.note = "it waits for its turn"
            return free
        run.state = "running"
        run.started = run.started or identity.now()
        run.note = ""
        run.waiting_for = {}
        self._seat(entry, free)
        log.info("run %s starts at %s", run.id, some_of(free, 20))
        return free

    def _seat(self, entry: _Entry, sites: Sequence[str]) -> None:
        if sites:
            entry.seats.update(sites)
            entry.run.sites = sorted({*entry.run.sites, *sites})
            self._store.save(entry.run)

    def _watch_for_stall(self, entry: _Entry, heard: dict[str, SiteReport]) -> None:
        run = entry.run
        sites, needed = self._needs(run)
        lacking = {site: heard[site] for site in sites if heard[site] != _WILLING or site not in entry.seats}
        is_working = entry.master and entry.endpoint and entry.master.progress.phase not in _LAST_PHASES
        if not is_working or len(sites) - len(lacking) >= needed:
            entry.stalled_at = math.inf
            run.note = ""
            run.waiting_for = {}
            return
        run.waiting_for = {site: _why_not(report) for site, report in lacking.items()}
        run.note = f"it waits for {some_of(list(lacking), 20)}"
        entry.stalled_at = min(entry.stalled_at, time.monotonic())
        if time.monotonic() - entry.stalled_at < _STALL_SECONDS:
            return
        failures = [site for site, report in lacking.items() if report.state == "approved" and report.reason]
        if failures and not run.round:  # nothing is lost
            self._end(entry, "failed", f"the site {failures[0]} cannot run the job: {run.waiting_for[failures[0]]}")
            return
        if failures:
            entry.rests_until = time.monotonic() + _REST_SECONDS
        assert entry.master
        entry.master.stop()
        self._make_way(entry, f"{some_of(list(lacking), 20)} held it up")

    def _start_and_stop_masters(self) -> None:
        unloaded = [entry for entry in self._live() if entry.run.terms is None and entry.master is None]
        linger = _SHORT_LINGER_SECONDS if unloaded else _LINGER_SECONDS
        seatless: Counter[str] = Counter()
        for entry in self._live():
            master = entry.master
            if master is None and entry.run.state == "running":
                self._start_master(entry)
            elif master and entry.run.state == "waiting":
                seatless[entry.run.submitter] += 1
                if master.endpoint and time.monotonic() - master.since > linger:
                    master.stop()
        for entry in unloaded:
            user = entry.run.submitter
            limit = _MAX_LOADING if seatless[user] else _MAX_LOADING_USERS
            if seatless.total() < limit:
                self._start_master(entry)
                seatless[user] += 1

    def _start_master(self, entry: _Entry) -> None:
        entry.master = MasterProcess(self._federation, entry.run, self.due.set)

    def _publish(self) -> None:
        by_site: dict[str, dict[str, SiteAssignment]] = {}
        for entry in sorted(self._live(), key=lambda entry: entry.run.state != "running"):
            run = entry.run
            if run.terms is None:
                continue
            offered = SiteAssignment(run.job, RunPaths(self._federation.folder, run).offer, run.terms.why_plain)
            for site in self._sites_of(run):
                jobs = by_site.setdefault(site, {})
                if run.state == "running" and site in entry.seats:
                    jobs[run.job] = offered._replace(is_due=True, endpoint=entry.endpoint)
                elif len(jobs) < MAX_JOBS:
                    jobs.setdefault(run.job, offered)
        assignments = {site: list(jobs.values())[:MAX_JOBS] for site, jobs in by_site.items()}
        loading = [entry.run for entry in self._live() if entry.master and entry.run.terms is None]
        loading_for = {site for run in loading for site in run.named_sites or self._members}
        if (assignments, loading_for) != (self._assignments, self.loading_for):
            self._assignments = assignments
            self.loading_for = loading_for
            self.changed.notify_all()


def _why_not(report: SiteReport) -> str:
    reason = one_line(report.reason)
    if report.state == "refused":
        return f"it refuses the job: {reason}"
    if report.state == "pending" and reason:
        return f"{_WHY_NOT['pending']}: {reason}"
    return reason or _WHY_NOT[report.state]
