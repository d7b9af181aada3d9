"""Synchronous rounds: a cohort is sampled, all of it trains on the newest version, and the round waits for it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from fedloom.aggregation.staging import room_in_memory
from fedloom.aggregation.work import Request, Sum, Version, Work
from fedloom.algorithm import replaces
from fedloom.errors import FedloomError
from fedloom.evaluation.history import Line
from fedloom.master.messages import with_messages
from fedloom.master.schedules.clock import DROPPED
from fedloom.master.schedules.schedule import Schedule
from fedloom.master.sites import RoundAbandoned, Sites
from fedloom.master.store.run import Run
from fedloom.model.seeding import derive, seed_all
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

#: How often in a row a round starts again because a client hangs.
_MAX_RESTARTS = 3

log = logging.getLogger("fedloom")


class SynchronousSchedule(Schedule):
    def __init__(self, run: Run, sites: Sites) -> None:
        super().__init__(run, sites)
        self._settings = run.job.round
        self._round = 0
        self._request = Request([])
        #: The clients that had hung before this round, and how often the round has started again since.
        self._overdue: Mapping[str, int] = {}
        self._restarts = 0
        #: On the simulated clock: how long the round takes, and who drops out of it.
        self._seconds = 0.0
        self._dropped: list[str] = []

    def start(self, round: int, version: Version) -> None:
        run = self._run
        plan = self._plan
        self._round = round
        if self._clock:
            self._clock.prepare(round, run.roster.clients(round))
        if replaces(plan.algorithm, "select"):  # the usual sample has a generator of its own
            seed_all(derive(run.job.seed, "select", round))
        repeats = Counter(plan.reducer.select(run.server, plan.algorithm))
        cohort = plan.reducer.amend_cohort(run.roster.by_site(sorted(repeats), round), round, plan.algorithm)
        if self._clock:
            self._seconds, self._dropped = self._clock.play_round(round, [c for own in cohort.values() for c in own])
            dropped = set(self._dropped)
            cohort = {site: [client for client in own if client not in dropped] for site, own in cohort.items()}

        # A client that repeats needs a weight of its own, and one that has hung must not hold up others again.
        self._overdue = self._sites.overdue(pb.Work.TRAIN)
        apart = {client: 0 for client, times in repeats.items() if times > 1} | self._overdue
        size = plan.group_size(round, sum(map(len, cohort.values())))
        groups = plan.reducer.cut(cohort, size, apart)
        orders = plan.reducer.orders(sum(len(group.clients) for group in groups))
        work = [
            Work(
                pb.Work.TRAIN,
                round,
                group.site,
                version,
                group.clients,
                group.shard,
                stateful=plan.keeps_client_state,
                repeats=max(1, *(repeats[client] for client in group.clients)),
                upload_bytes=plan.format.wire_bytes(round, len(group.clients)),
                subtrees=subtrees,
                step=orders,
            )
            for group, subtrees in zip(groups, plan.subtrees(round, groups, apart), strict=True)
        ]
        self._request = plan.request(with_messages(run, work), self._settings.quorum)
        # Nothing is added up until the loop collects it. So beyond one for each worker, uploads must fit in memory.
        largest = max((piece.upload_bytes for piece in work), default=0)
        self._sites.start(self._request, allowance=max(len(self._sites.workers), room_in_memory(largest)))

    def settle(self) -> Sequence[Request]:
        return [self._request]

    def check(self, total: Sum) -> None:
        if total.has_quorum(self._settings.min_clients):
            self._restarts = 0
            return
        total.drop_states()
        hung = sorted(self._sites.overdue(pb.Work.TRAIN).keys() - self._overdue.keys())
        # Where a site must give one sum, no client can be set apart.
        if hung and self._plan.reducer.sees_clients and self._restarts < _MAX_RESTARTS:
            log.warning("round %d starts again with %s last, since it held up the others", self._round, some_of(hung))
            self._restarts += 1
            raise RoundAbandoned
        absent = {client for work in total.missing for client in work.clients}
        absent.update(*(result.raised for result in total.results))
        cohort = sum(len(work.clients) for work in self._request.work)
        raise FedloomError(
            f"round {self._round} has answers from {total.answered} of its {cohort} clients, and round.min_clients "
            f"asks for {self._settings.quorum}. Missing: {some_of(sorted(absent))}. Bring them back or raise "
            "round.timeout, then run the job again to resume."
        )

    def describe(self, line: Line) -> None:
        if self._clock:
            line["simulated_seconds"] = self._run.progress.simulated_seconds + self._seconds
        if self._dropped:
            line["left_out"] = dict.fromkeys(self._dropped, DROPPED) | line.get("left_out", {})

    def withdraw(self) -> None:
        self._sites.withdraw(self._request)
