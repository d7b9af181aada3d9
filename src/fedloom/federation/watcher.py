"""Keeping a run in step with the federation's list of sites, which `fedloom federation` changes from outside."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fedloom.errors import explain
from fedloom.federation import identity
from fedloom.federation.audit import Audit
from fedloom.federation.connections import Connections
from fedloom.federation.reports import SiteReports
from fedloom.master.base import AnyMaster
from fedloom.system.files import write_file
from fedloom.system.text import some_of

_WATCH_SECONDS = 0.5
_DAY = 86400.0

log = logging.getLogger("fedloom")


def _say_missed(round: int, clients: Sequence[str], is_reminder: bool) -> None:
    log.warning("round %d is waiting for a worker that holds %s", round, some_of(clients))
    if is_reminder:
        log.warning("if that site is gone for good, `fedloom federation remove` lets the run go on without it")


class MemberWatcher:
    def __init__(
        self, master: AnyMaster, reports: SiteReports, connections: Connections, audit: Audit, check: Callable[[], None]
    ) -> None:
        """`check` raises if the job on offer no longer fits the members."""
        self._check = check
        self._master = master
        self._roster = master.store.roster
        self._reports = reports
        self._connections = connections
        self._audit = audit
        self._entered = set(self._roster.sites(math.inf))
        self._warn_at = -math.inf

    @contextmanager
    def watching(self) -> Iterator[None]:
        write_file(self._roster.files.federation_mark, [])
        self._master.sites.say_missed = _say_missed
        self._update()
        ended = threading.Event()
        thread = threading.Thread(target=self._watch, args=(ended,), name="fedloom-federation", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _watch(self, ended: threading.Event) -> None:
        try:
            while not ended.wait(_WATCH_SECONDS):
                self._update()
            self._audit_entries()
        except Exception as error:
            self._master.cancel.set(explain(error, "watching the federation"))

    def _update(self) -> None:
        self._reports.read_members()
        self._connections.close_former_members(self._reports.members)
        self._check()
        self._audit_entries()
        self._retire_removed_sites()
        self._warn_of_expiry()

    def _audit_entries(self) -> None:
        for site in self._roster.sites(math.inf):
            if site not in self._entered:
                self._entered.add(site)
                self._audit.note("entered", site=site.party, round=site.since, clients=len(site.ids))

    def _retire_removed_sites(self) -> None:
        present = set(self._reports.of_members())
        removed = [site for site in self._roster.sites(math.inf) if site.party not in present]
        self._roster.files.bar(removed, but=present)

    def _warn_of_expiry(self) -> None:
        if time.monotonic() < self._warn_at:
            return
        self._warn_at = time.monotonic() + _DAY
        for name, member in self._reports.members.items():
            warning = identity.expiry_warning(name, member.expires)
            if warning and not member.removed:
                log.warning("%s", warning)
