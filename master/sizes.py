"""Every client's number of examples, for an algorithm that asks. Each site counts once in a run."""

import logging
import statistics
from collections.abc import Mapping
from types import MappingProxyType

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.membership import Roster
from fedloom.master.store.sites import Site
from fedloom.master.work import Request, Result, Version, Work
from fedloom.model.seeding import draws_kept
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

_CLIENTS_AT_ONCE = 2000

log = logging.getLogger("fedloom")


class Sizes:
    def __init__(self, roster: Roster, job: Job, private: bool, dispatcher: Dispatcher) -> None:
        self._roster, self._job, self._private, self._dispatcher = roster, job, private, dispatcher
        self._sites: list[Site] = []
        self._sizes: Mapping[str, int] = {}

    def of_round(self, round: int) -> Mapping[str, int]:
        if self._private:
            raise InputError("privacy does not cover the clients' sizes, and the algorithm reads them. Drop one.")
        if not round:
            raise InputError("server.sizes is not known in start(), since no worker has joined. Use it in select().")
        if (sites := self._roster.sites(round)) == self._sites:
            return self._sizes
        sizes: dict[str, int] = {}
        whole = True
        for site in sites:
            if (counted := self._roster.files.read_sizes(site) or self._count(site, round)) is None:
                log.warning("the site of %s has not counted its examples, so they are estimated", some_of(site.ids))
                counted, whole = [max(0, statistics.median_low(site.sizes.values()))] * len(site.ids), False
            sizes.update(zip(site.ids, counted, strict=True))
        self._sites, self._sizes = sites if whole else [], MappingProxyType(sizes)
        return self._sizes

    @draws_kept()  # a worker in this process seeds each client's data
    def _count(self, site: Site, round: int) -> list[int] | None:
        """None if `round.timeout` ran out. A client that raises under `round.on_error: skip` has no examples."""
        if len(site.sizes) == len(site.ids) and min(site.sizes.values()) >= 0:
            return [site.sizes[client] for client in site.ids]
        counted: list[int] = []

        def add(result: Result) -> bool:
            counted.extend(report.examples for report in result.message.clients)
            return True

        starts = range(0, len(site.ids), _CLIENTS_AT_ONCE)
        work = [Work(pb.Work.COUNT, round, site, Version({}), site.ids[at : at + _CLIENTS_AT_ONCE]) for at in starts]
        if self._dispatcher.collect(Request(work, self._job.round.timeout, obsolete=self._roster.leaving), add):
            return None
        self._roster.files.write_sizes(site, counted)
        return counted
