"""The buffered driver: FedBuff (Nguyen et al. 2022). Clients train all the time, and a round takes the next few deltas.

A round is: begin, let clients arrive, write that down, add up, step, commit, evaluate, record. The order of arrivals
comes from the workers, from the simulated clock or from a file. Once it is written, nothing else decides the result.
"""

import logging
from concurrent.futures import Future
from pathlib import Path
from statistics import fmean

from fedloom.aggregation.pipeline import RoundSum
from fedloom.aggregation.staleness import Discount
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.master.dispatcher import Obsolete
from fedloom.master.driver import Driver
from fedloom.master.schedule import Schedule, holds
from fedloom.master.store.arrivals import Arrivals, ArrivalsFile
from fedloom.master.store.versions import Versions
from fedloom.master.tally import Tally, trained_clients
from fedloom.master.trips import Trips
from fedloom.master.work import Result, cut
from fedloom.system.fault_points import fault_point

#: How often all the clients at work may miss `round.timeout`, with no answer in between.
_MAX_TURNS = 3

log = logging.getLogger("fedloom")


class Buffered(Driver):
    def train(self) -> None:
        run, job = self._run, self._job
        assert job.asynchronous is not None
        self._replay, cohort = job.asynchronous.replay, job.clients_per_round
        if job.asynchronous.concurrency not in (None, cohort) and (cohort, type(cohort)) != (1.0, float):
            log.warning("clients_per_round has no effect, since asynchronous.concurrency takes its place")
        # A worker in this process shares its random streams with the server, so it trains only while that waits.
        self._real = bool(job.cluster.workers and not job.simulate and not self._replay)
        self._file = ArrivalsFile(run.folder.path, self._replay)
        self._versions = Versions(run.folder.checkpoints / "versions")
        self._trips = Trips(run, self._dispatcher, self._halt, self._versions)
        super().train()

    def _train(self) -> None:
        run, progress = self._run, self._progress
        self._rewind()
        self._publish()
        try:
            begun = self._evaluate_and_record(self._begin_early) if progress.unfinished is not None else None
            while self.goes_on():
                self._halt.check()
                round, self.phase = progress.round + 1, "training"
                settled = begun.result() if begun else self._begin(round)
                if not settled:
                    self._let_clients_arrive()
                run.folder.check()
                self._file.write(self._schedule.latest, durably=self._real)
                with user_code(f"the algorithm, in round {round},"):
                    self._train_round(self._schedule.latest)
                if round == 1 and self._real:  # without a checkpoint, a run starts again and forgets its arrivals
                    run.checkpoint(self._dispatcher.gone, wait=True)
                self._publish()
                begun = self._evaluate_and_record(self._begin_early)
                if progress.round < self._job.rounds and run.checkpoints.due(progress.round):
                    run.checkpoint(self._dispatcher.gone)
        finally:
            self._trips.keep_only(())

    def _rewind(self) -> None:
        """Take up the clients that were training at the last commit. They begin again, on the versions they had."""
        run, done = self._run, self._progress.round
        self._schedule = Schedule(self._job, run.clock)
        #: By round, the versions that clients were training on at its end: for the newest, and for each checkpoint.
        self._in_use: dict[int, set[int]] = {0: set()}
        for arrivals in self._file.rewind(done):
            self._schedule.follow(arrivals)
            if arrivals.round in (done, *run.checkpoints.rounds):
                self._in_use[arrivals.round] = self._schedule.versions()
        self._versions.restore(self._in_use[done], set().union(*self._in_use.values()))
        run.also_needed = self._needed_by_checkpoint

    def _begin(self, round: int) -> bool:
        """Put the new version on disk, and give the workers something to do. True if the arrivals are settled."""
        schedule, trips = self._schedule, self._trips
        self._let_sites_in(round)
        self._versions.add(round, self.version)
        if written := self._written(round):
            schedule.follow(written)
        else:
            schedule.begin(round, self._clients or [])
            if not self._real:
                schedule.run_out()
        arrived = schedule.latest.arrived
        trips.keep_only({*arrived.items(), *((client, trip.round) for client, trip in schedule.training.items())})
        if not arrived:
            self._hand_out_all()
            return False
        # A client whose place is known trains only when that is near, so that few deltas have to wait.
        for client in self._in_order(arrived):
            trips.hand_out(client, arrived[client])
        if self._job.cluster.workers and not self._real and round < self._job.rounds:
            ahead = 2 * len(self._dispatcher.workers)
            for client, trip in schedule.soonest(ahead).items():
                if len(trips) < len(arrived) + ahead and holds(self._clients or [], client):
                    trips.hand_out(client, trip.round)
        return True

    def _written(self, round: int) -> Arrivals | None:
        written = self._file.upcoming(round)
        absent = [client for client in (written.arrived if written else ()) if not holds(self._clients or [], client)]
        if absent and self._replay:
            raise InputError(
                f"asynchronous.replay: round {round} needs the client {absent[0]!r}, which no worker holds. Give the "
                f"run the sites that {self._replay} had, and count them all in cluster.workers."
            )
        if absent:
            log.warning("round %d and those after it are made anew, since %r has been retired", round, absent[0])
        return None if absent else written

    def _begin_early(self, round: int) -> Future[bool]:
        """Let the workers train while the master evaluates. Nothing counts, or fails, unless the run gets there."""
        begun: Future[bool] = Future()
        try:
            begun.set_result(self._begin(round))
        except (Exception, Obsolete) as error:
            begun.set_exception(error)
        return begun

    def _let_clients_arrive(self) -> None:
        """In real time. Whenever a client answers, another begins."""
        misses, round = 0, self._schedule.latest.round
        while not self._schedule.full:
            client, answered = self._trips.next_answer()
            misses = 0 if answered else misses + 1
            if misses > _MAX_TURNS * len(self._schedule.training):
                raise FedloomError(
                    f"in round {round}, {misses} clients in a row have not answered within round.timeout, and the "
                    f"last was {client!r}. Bring their sites back or raise round.timeout, then run the job again."
                )
            if not answered:
                log.warning("round %d goes on without %r, which has not answered", round, client)
            self._schedule.end(client, "" if answered else "no answer")
            self._hand_out_all()

    def _hand_out_all(self) -> None:
        for client, trip in self._schedule.training.items():
            self._trips.hand_out(client, trip.round, timed=True)

    def _in_order(self, arrived: dict[str, int]) -> list[str]:
        """By version, so that a worker fetches each once, and then as a synchronous round would add them up."""
        groups = cut(self._run.roster.by_site(sorted(arrived), self._progress.round + 1), group_size=1)
        return sorted((clients[0] for _, clients in groups), key=arrived.__getitem__)

    def _train_round(self, arrivals: Arrivals) -> None:
        run, pipeline, round = self._run, self._pipeline, arrivals.round
        total, tally = RoundSum(pipeline, round), Tally(self._job, round, self._known_empty)
        discount = next(stage for stage in pipeline.stages if isinstance(stage, Discount))
        states: dict[str, Path] = {}

        def add(result: Result) -> bool:
            clients, discount.age = (
                trained_clients(result, dict.fromkeys(result.work.clients, 1)),
                round - result.work.round,
            )
            if not total.add(clients, result.upload.tensors() if result.upload else {}):
                return False
            tally.add(result, clients, pipeline)
            run.note_sizes(clients)
            states.update(result.states)
            result.states = {}
            fault_point("summing", round=round)
            return True

        for client in self._in_order(arrivals.arrived):
            self._trips.collect(client, arrivals.arrived[client], add)
        tally.refuse_futility(self._progress, len(self._server.clients), pipeline.private)
        line = tally.line(run.metrics, sum(self.version.sent) + self._versions.take_sent())
        ages = [round - began for began in arrivals.arrived.values()]
        line["staleness"] = {"mean": fmean(ages), "max": max(ages)}
        if arrivals.left_out:
            line["left_out"] = arrivals.left_out | line.get("left_out", {})
        if self._job.simulate:
            line["simulated_seconds"] = arrivals.seconds

        self._in_use[round] = self._schedule.versions()
        self._step_and_commit(round, total, line, states)
        self._in_use = {at: used for at, used in self._in_use.items() if at in (round, *run.checkpoints.rounds)}
        self._versions.keep_only(set().union(*self._in_use.values()))

    def _needed_by_checkpoint(self) -> list[Path]:
        done = self._progress.round
        return [self._file.path, *self._versions.take_unsynced(self._in_use[done])] if done else []
