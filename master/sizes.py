"""Every client's number of examples, for an algorithm or a simulated clock that asks. A run counts them once."""

import logging
import statistics
from collections.abc import Mapping
from types import MappingProxyType

from fedloom.aggregation.work import Request, Result, Work
from fedloom.errors import InputError
from fedloom.master.membership import Roster
from fedloom.master.sites import Sites
from fedloom.model.seeding import draws_kept
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.site import Site
from fedloom.system.text import some_of

_CLIENTS_AT_ONCE = 2000

log = logging.getLogger("fedloom")


class SizeCounter:
    def __init__(self, roster: Roster, plan: Plan, sites: Sites) -> None:
        self._roster = roster
        self._plan = plan
        self._sites = sites
        #: The sites that `_sizes` is of. It is empty if some had to be estimated.
        self._counted: list[Site] = []
        self._sizes: Mapping[str, int] = {}

    def for_algorithm(self, round: int) -> Mapping[str, int]:
        if self._plan.private:
            raise InputError("privacy does not cover the clients' sizes, and the algorithm reads them. Drop one.")
        if not round:
            raise InputError("server.sizes is not known in start(), since no worker has joined. Use it in select().")
        return self.of_round(round)

    def of_round(self, round: int) -> Mapping[str, int]:
        sites = self._roster.sites(round)
        if sites == self._counted:
            return self._sizes
        if not self._plan.reducer.sees_clients:
            return self._under_masks(sites, round)
        sizes: dict[str, int] = {}
        all_counted = True
        for site in sites:
            counts = self._roster.files.read_sizes(site) or self._count(site, round)
            if counts is None:
                log.warning("the site of %s has not counted its examples, so they are estimated", some_of(site.ids))
                counts = [max(0, statistics.median_low(site.sizes.values()))] * len(site.ids)
                all_counted = False
            sizes.update(zip(site.ids, counts, strict=True))
        for client in self._plan.holdout.among(sizes):
            del sizes[client]
        self._counted = sites if all_counted else []
        self._sizes = MappingProxyType(sizes)
        return self._sizes

    @draws_kept()
    def _under_masks(self, sites: list[Site], round: int) -> Mapping[str, int]:
        """The master learns how many clients have any examples, and not which. So the first so many get a 1."""
        reducer = self._plan.reducer
        groups = reducer.cut({site: site.ids for site in sites}, None, {})
        work = [Work(pb.Work.COUNT, round, site, clients=clients, shard=shard) for site, clients, shard in groups]
        total = reducer.collect_figures(self._plan.request(work), self._sites)
        clients = [client for site in sites for client in site.ids]
        nonempty = total.totals.count + sum(len(piece.clients) for piece in total.missing)
        if not total.totals.count:  # too few sites have answered for a sum
            nonempty = len(clients)
        self._counted = [] if total.missing else sites
        self._sizes = MappingProxyType({client: int(at < nonempty) for at, client in enumerate(clients)})
        return self._sizes

    @draws_kept()  # a worker in this process seeds each client's data
    def _count(self, site: Site, round: int) -> list[int] | None:
        """None if `round.timeout` ran out. A client that raises under `round.on_error: skip` has no examples."""
        if len(site.sizes) == len(site.ids) and min(site.sizes.values()) >= 0:  # the site has announced them all
            return [site.sizes[client] for client in site.ids]
        counts: list[int] = []

        def count(result: Result) -> bool:
            counts.extend(report.examples for report in result.message.clients)
            return True

        starts = range(0, len(site.ids), _CLIENTS_AT_ONCE)
        work = [Work(pb.Work.COUNT, round, site, clients=site.ids[at : at + _CLIENTS_AT_ONCE]) for at in starts]
        if self._sites.collect(Request(work, self._plan.time_limit), count):
            return None
        self._roster.files.write_sizes(site, counts)
        return counts
