"""Buffered rounds: FedBuff (Nguyen et al. 2022). Clients train all the time, and a round takes the next few updates.

Each client trains on the version that was newest when it began. The order of arrivals comes from the workers, from the
simulated clock or from an earlier run. It is written down before any update is added, and then nothing else decides the
result: the reducer adds a round's updates by version and client, however they came.
"""

import logging
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean

from fedloom.aggregation.tree import cut
from fedloom.aggregation.work import Request, Sum, Version, Work
from fedloom.config.timing import Asynchronous
from fedloom.errors import FedloomError, InputError
from fedloom.evaluation.history import Line
from fedloom.master.schedules.arrivals import ArrivalOrder, holds
from fedloom.master.schedules.schedule import Schedule
from fedloom.master.sites import Sites
from fedloom.master.store.arrivals import Arrivals, ArrivalsFile
from fedloom.master.store.run import Run
from fedloom.master.store.versions import StoredVersions
from fedloom.protos import control_pb2 as pb

#: How often all the clients at work may miss `round.timeout`, with no answer in between.
_MAX_TURNS = 3

#: Clients that train as one piece of work, and the round whose version they train on.
Piece = tuple[tuple[str, ...], int]

log = logging.getLogger("fedloom")


class BufferedSchedule(Schedule):
    def __init__(self, run: Run, sites: Sites, settings: Asynchronous) -> None:
        super().__init__(run, sites)
        self._settings = settings
        self._has_own_workers = run.job.cluster.workers > 0
        # A worker in this process shares its random streams with the server, so it trains only while that waits.
        self._in_real_time = self._has_own_workers and not self._clock and not settings.replay
        self._file = ArrivalsFile(run.folder.path, settings.replay)
        self._versions = StoredVersions(run.folder.checkpoints / "versions")
        self._requests: dict[Piece, Request] = {}
        #: By round, the versions that clients were training on at its end: for the newest, and for each checkpoint.
        self._in_use: dict[int, set[int]] = {}

        cohort = run.job.clients_per_round
        is_default = isinstance(cohort, float) and cohort == 1.0
        if settings.concurrency not in (None, cohort) and not is_default:
            log.warning("clients_per_round has no effect, since asynchronous.concurrency takes its place")
        if run.plan.in_lockstep and self._in_real_time:
            log.info("clients that arrive in real time train one by one. Under simulate, client.lockstep batches them")

    def rewind(self) -> None:
        """Take up the clients that were training at the last commit. They begin again, on the versions they had."""
        done = self._run.progress.round
        self._order = self._new_order()
        in_use: dict[int, set[int]] = {0: set()}
        for arrivals in self._file.rewind(done):
            self._order.follow(arrivals)
            if arrivals.round in (done, *self._run.checkpoints.rounds):
                in_use[arrivals.round] = self._order.versions()
        self._versions.restore(in_use[done], spare=set().union(*in_use.values()))
        self._in_use = in_use

    def _new_order(self) -> ArrivalOrder:
        return ArrivalOrder(self._run.job, self._settings, self._clock)

    def start(self, round: int, version: Version) -> None:
        order = self._order
        clients = self._run.roster.clients(round)
        if self._clock:
            self._clock.prepare(round, clients)
        self._versions.add(round, version)
        if written := self._written(round, clients):
            order.follow(written)
        else:
            order.begin(round, clients)
            if not self._in_real_time:
                order.fill_buffer()
                order.latest.batched = self._plan.in_lockstep

        arrived = self._pieces(order.latest)
        self._keep_only({*arrived, *self._training()})
        if not arrived:
            self._hand_out_all()
            return
        # A client whose place is known trains only when that is near, so that few updates have to wait.
        for piece in arrived:
            self._hand_out(piece)
        looks_ahead = self._has_own_workers and not (self._in_real_time or order.latest.batched)
        if looks_ahead and round < self._run.job.rounds:
            self._look_ahead(clients, len(arrived))

    def _look_ahead(self, clients: Sequence[str], arrived: int) -> None:
        ahead = 2 * len(self._sites.workers)
        for client, assignment in self._order.soonest(ahead).items():
            if len(self._requests) < arrived + ahead and holds(clients, client):
                self._hand_out(((client,), assignment.round))

    def _written(self, round: int, clients: Sequence[str]) -> Arrivals | None:
        """The round's arrivals, if the run that is replayed has settled them, or this one did before a crash."""
        written = self._file.upcoming(round)
        if written is None:
            return None
        absent = [client for client in written.arrived if not holds(clients, client)]
        if not absent:
            return written
        if self._settings.replay:
            raise InputError(
                f"asynchronous.replay: round {round} needs the client {absent[0]!r}, which no worker holds. Give the "
                f"run the sites that {self._settings.replay} had, and count them all in cluster.workers."
            )
        log.warning("round %d and those after it are made anew, since %r has been retired", round, absent[0])
        return None

    def settle(self) -> Sequence[Request]:
        arrivals = self._order.latest
        if not arrivals.arrived:
            self._let_clients_arrive()
        self._run.folder.check()
        self._file.write(arrivals, durably=self._in_real_time)
        return [self._requests[piece] for piece in self._pieces(arrivals)]

    def _let_clients_arrive(self) -> None:
        """In real time. Whenever a client answers, another begins."""
        order = self._order
        round = order.latest.round
        misses = 0
        while not order.buffer_is_full:
            at_work = {self._requests[piece]: piece for piece in self._training()}
            request, has_answered = self._sites.wait_for_any(at_work)
            client = request.work[0].clients[0]
            misses = 0 if has_answered else misses + 1
            if self._plan.time_limit and misses > _MAX_TURNS * len(at_work):
                raise FedloomError(
                    f"in round {round}, {misses} clients in a row have not answered within round.timeout, and the "
                    f"last was {client!r}. Bring their sites back or raise round.timeout, then run the job again."
                )
            if has_answered:
                order.arrive(client)
            else:
                log.warning("round %d goes on without %r, which has not answered", round, client)
                self._sites.withdraw(self._requests.pop(at_work[request]))
                order.give_up(client, "no answer")
            self._hand_out_all()

    def _pieces(self, arrivals: Arrivals) -> list[Piece]:
        """By version, so that a worker fetches each once, and then as a synchronous round would add them up."""
        size = self._plan.group_size(arrivals.round) if arrivals.batched else 1
        version_of = arrivals.arrived.__getitem__
        pieces = []
        for version, clients in groupby(sorted(sorted(arrivals.arrived), key=version_of), key=version_of):
            groups = cut(self._run.roster.by_site(list(clients), arrivals.round), size)
            pieces += [(tuple(group.clients), version) for group in groups]
        return pieces

    def _training(self) -> list[Piece]:
        """Those that have begun, and have not arrived."""
        return [((client,), assignment.round) for client, assignment in self._order.training.items()]

    def _hand_out_all(self) -> None:
        for piece in self._training():
            self._hand_out(piece, timed=True)

    def _hand_out(self, piece: Piece, timed: bool = False) -> None:
        """Unless it is out already. With `timed`, `round.timeout` counts from now."""
        if piece in self._requests:
            return
        clients, began = piece
        by_site = self._run.roster.by_site(clients, self._run.progress.round + 1)
        [site] = [site for site, own in by_site.items() if own]
        work = Work(pb.Work.TRAIN, began, site, self._versions[began], clients, stateful=self._plan.keeps_client_state)
        self._requests[piece] = self._request_for(work)
        self._sites.start(self._requests[piece], timed=timed)

    def _request_for(self, work: Work) -> Request:
        return Request([work], self._plan.time_limit, enough_clients=1, background=True)

    def _keep_only(self, pieces: Collection[Piece]) -> None:
        for piece in [piece for piece in self._requests if piece not in pieces]:
            self._sites.withdraw(self._requests.pop(piece))

    def withdraw(self) -> None:
        self._keep_only(())

    def check(self, total: Sum) -> None:
        for work in total.missing:
            raise FedloomError(
                f"the client {work.clients[0]!r} has not answered within round.timeout, and its place in round "
                f"{self._order.latest.round} is settled. Bring its site back, raise round.timeout or use "
                "`fedloom retire`, then run the job again to resume."
            )

    def describe(self, line: Line) -> None:
        arrivals = self._order.latest
        ages = [arrivals.round - began for began in arrivals.arrived.values()]
        line["staleness"] = {"mean": fmean(ages), "max": max(ages)}
        if arrivals.left_out:
            line["left_out"] = arrivals.left_out | line.get("left_out", {})
        if self._clock:
            line["simulated_seconds"] = arrivals.seconds

    def commit(self) -> None:
        arrivals = self._order.latest
        for piece in self._pieces(arrivals):
            del self._requests[piece]
        self._in_use[arrivals.round] = self._order.versions()
        kept = (arrivals.round, *self._run.checkpoints.rounds)
        self._in_use = {round: used for round, used in self._in_use.items() if round in kept}
        self._versions.keep_only(set().union(*self._in_use.values()))

    def needs_checkpoint(self) -> bool:
        """Without any checkpoint, a run would start again and forget its arrivals."""
        return self._in_real_time and self._run.progress.round == 1

    def unsynced_files(self) -> list[Path]:
        done = self._run.progress.round
        if not done or done not in self._in_use:
            return []
        return [self._file.path, *self._versions.take_unsynced(self._in_use[done])]
