"""Buffered rounds in which each site gives one sum, as under secure aggregation.

A site's sampled clients begin together, on the newest version, and arrive together. The site holds their sum until a
round takes it, and discounts it by its age. A round needs `buffer` clients, and as many sites as a sum needs. That is
all of them without `round.min_sites`, since sums over changing sites are something that their operators must approve.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from fedloom.aggregation.reducer import BySite
from fedloom.aggregation.work import Request, Sum, Work
from fedloom.config.timing import Asynchronous
from fedloom.errors import InputError
from fedloom.master.schedules.arrivals import ArrivalOrder, holds
from fedloom.master.schedules.buffered import BufferedSchedule, Piece
from fedloom.master.schedules.clock import DROPPED, Clock
from fedloom.master.sites import Sites
from fedloom.master.store.arrivals import Arrivals, Assignment
from fedloom.master.store.run import Run
from fedloom.model.seeding import derive, sample
from fedloom.site import Site

log = logging.getLogger("fedloom")


class SiteArrivalOrder(ArrivalOrder):
    def __init__(
        self, run: Run, settings: Asynchronous, clock: Clock | None, gone: Callable[[], Collection[str]]
    ) -> None:
        """`gone` gives the digests of the sites that are not worth waiting for."""
        super().__init__(run.job, settings, clock)
        self._run = run
        self._gone = gone
        #: The clients with which each site begins in this round.
        self._cohort: BySite = {}

    def begin(self, round: int, clients: Sequence[str]) -> None:
        plan = self._run.plan
        drawn = sample(clients, self._job.cohort_size(len(clients)), derive(self._job.seed, "trip", round))
        self._cohort = plan.reducer.amend_cohort(self._run.roster.by_site(sorted(drawn), round), round, plan.algorithm)
        super().begin(round, clients)

    def _sites_of(self, clients: Collection[str]) -> set[Site]:
        return {site for site, own in self._run.roster.by_site(list(clients), self.latest.round).items() if own}

    def _with_its_site(self, client: str) -> list[str]:
        [site] = self._sites_of([client])
        return [other for other in self.training if holds(site.ids, other)]

    @property
    def buffer_is_full(self) -> bool:
        arrived = self._sites_of(self.latest.arrived)
        awaited = self._cohort.keys() - arrived
        if not awaited:
            return True
        if len(arrived) < (self._run.plan.min_sites or len(self._cohort)):
            return False
        return len(self.latest.arrived) >= self._settings.buffer or all(site.digest in self._gone() for site in awaited)

    def arrive(self, client: str) -> None:
        """The site then waits for the step, since it holds one sum at a time."""
        for other in self._with_its_site(client):
            self.latest.arrived[other] = self._remove(other).round

    def give_up(self, client: str, reason: str) -> None:
        for other in self._with_its_site(client):
            self._leave_out(other, reason)
        self._sample_more()

    def _sample_more(self) -> None:
        busy = self._sites_of([*self.training, *self.latest.arrived])
        for site, clients in self._cohort.items():
            if site not in busy:
                self._begin_site(clients)

    def _begin_site(self, clients: Sequence[str]) -> None:
        """On the simulated clock, its one worker trains them in turn. If all drop out, so does the site."""
        latest = self.latest
        played = {client: self._clock.play_client(client, latest.sampled) for client in clients} if self._clock else {}
        dropped = {client for client, (_, drops) in played.items() if drops}
        ends = latest.seconds + sum(seconds for seconds, _ in played.values())
        assignment = Assignment(latest.round, latest.sampled, ends, drops=len(dropped) == len(clients))
        latest.sampled += 1
        for client in clients:
            if client in dropped and not assignment.drops:
                latest.left_out[client] = DROPPED
            else:
                self.training[client] = assignment
                latest.began[client] = assignment


class BufferedSitesSchedule(BufferedSchedule):
    def __init__(self, run: Run, sites: Sites, settings: Asynchronous) -> None:
        super().__init__(run, sites, settings)
        if not run.plan.min_sites:
            log.warning("each secure sum waits for all sites, so no update is ever late. Set round.min_sites for that")
        elif not self._has_own_workers:
            log.warning("the sites that one process plays all arrive together, so no update is ever late")

    def _new_order(self) -> ArrivalOrder:
        # On the simulated clock, nothing real may decide the order.
        gone = (lambda: self._sites.gone) if self._in_real_time else tuple
        return SiteArrivalOrder(self._run, self._settings, self._clock, gone)

    def _by_site(self, began: Mapping[str, int]) -> list[Piece]:
        """One piece for each site. `began` has each client's version."""
        pieces = []
        round = self._order.latest.round
        clients = self._run.roster.clients(round)
        known = sorted(client for client in began if holds(clients, client))
        for own in filter(None, self._run.roster.by_site(known, round).values()):
            versions = {began[client] for client in own}
            if len(versions) > 1:
                raise InputError(
                    f"in the arrivals of round {round}, one site's clients have trained on different versions, which "
                    "a secure sum cannot repeat. As asynchronous.replay, name a run that had secure sums too."
                )
            pieces.append((tuple(own), versions.pop()))
        return pieces

    def _pieces(self, arrivals: Arrivals) -> list[Piece]:
        return self._by_site(arrivals.arrived)

    def _training(self) -> list[Piece]:
        return self._by_site({client: assignment.round for client, assignment in self._order.training.items()})

    def _look_ahead(self, clients: Sequence[str], arrived: int) -> None:
        """The sites that arrive in a later round have their own workers, and can all begin."""
        for piece in self._training():
            if not self._order.training[piece[0][0]].drops:
                self._hand_out(piece)

    def _request_for(self, work: Work) -> Request:
        reducer = self._plan.reducer
        groups = reducer.cut({work.site: work.clients}, None, {})
        parts = [replace(work, clients=group.clients, shard=group.shard) for group in groups]
        return replace(super()._request_for(work), work=parts, patience=reducer.patience)

    def check(self, total: Sum) -> None:
        if not self._plan.min_sites:
            super().check(total)
