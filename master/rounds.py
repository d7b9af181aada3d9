"""The synchronous driver. A round is: sample, hand out, add up, step, commit, evaluate, record."""

import copy
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from fedloom.aggregation.pipeline import RoundSum
from fedloom.errors import Finished, user_code
from fedloom.evaluation import history
from fedloom.evaluation.history import Line
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.evaluation import Evaluation
from fedloom.master.halt import Halt
from fedloom.master.staging import early_buffers
from fedloom.master.store.run import Run
from fedloom.master.tally import Tally, breakdown, trained_clients
from fedloom.master.work import Request, Result, Version, Work, cut
from fedloom.model.seeding import derive, seed_all
from fedloom.protos import control_pb2 as pb

log = logging.getLogger("fedloom")


class Rounds:
    #: The newest global model, as workers receive it.
    version: Version

    def __init__(self, run: Run, dispatcher: Dispatcher, halt: Halt, on_line: Callable[[Line], None]) -> None:
        self._run, self._dispatcher, self._halt, self._on_line = run, dispatcher, halt, on_line
        self._job, self._pipeline, self._server, self._progress = run.job, run.pipeline, run.server, run.progress
        self.phase = "waiting for workers"
        self.last_line: Line = {}
        #: False while the model and the clients' state are between two rounds, and must not be checkpointed.
        self.consistent = True

    def goes_on(self) -> bool:
        return self._progress.round < self._job.rounds and not self._run.monitor.reason

    def train(self) -> None:
        """Run rounds until `rounds` is reached, or a rule under `stop` holds."""
        run, progress = self._run, self._progress
        self._line_began = time.monotonic()
        self._publish()
        # A new run records its starting model, and a resumed one may still owe its last round's line.
        begun = self._evaluate_and_record() if progress.unfinished is not None else None
        while self.goes_on():
            self._halt.check()
            round, self.phase = progress.round + 1, "training"
            try:
                with user_code(f"the algorithm, in round {round},"):
                    self._train_round(round, begun.result() if begun else self._sample(round))
            except Finished as reason:
                run.monitor.reason = str(reason)
                return
            begun = None  # it holds the old version, whose memory the new one needs
            self._publish()
            begun = self._evaluate_and_record()
            if progress.round < self._job.rounds and run.checkpoints.due(progress.round):
                run.checkpoint(self._dispatcher.gone)
        if begun and not begun.exception():
            self._dispatcher.withdraw(begun.result())

    def _publish(self) -> None:
        """Make the version that is evaluated now and trained on next, so that a worker fetches it once for both."""
        server = self._server
        server.round, server.log = self._progress.round + 1, {}
        server.clients, self.version = self._run.roster.clients(server.round), Version({})
        seed_all(derive(self._job.seed, "broadcast", server.round))
        with user_code("the algorithm's broadcast()"):
            pipeline = self._pipeline
            self.version = Version(pipeline.algorithm.broadcast(server) | pipeline.optimizer_state.broadcast(server))

    def _sample(self, round: int) -> Request:
        """Choose the round's cohort, and cut it into groups."""
        roster, pipeline, settings = self._run.roster, self._pipeline, self._job.round
        entering = roster.enter(round)
        if roster.clients(round) is not self._server.clients:
            self._publish()  # a broadcast may depend on the roster
        if entering and round > 1:
            self._server.log["new_clients"] = count = sum(len(site.ids) for site in entering)
            log.info("%d new clients enter at round %d", count, round)
        seed_all(derive(self._job.seed, "select", round))
        cohort = roster.by_site(pipeline.aggregator.select(self._server, pipeline.algorithm), round)
        work = [
            Work(
                *(pb.Work.TRAIN, round, site, self.version, clients),
                upload_bytes=pipeline.wire_bytes(round, len(clients)),
                stateful=pipeline.keeps_client_state,
            )
            for site, clients in cut(cohort, pipeline.group_size)
        ]
        return Request(work, settings.timeout, settings.min_clients or 1)

    def _train_round(self, round: int, request: Request) -> None:
        run, pipeline, server = self._run, self._pipeline, self._server
        total, tally = RoundSum(pipeline, round), Tally(self._job, round)
        states: dict[str, Path] = {}

        def add(result: Result) -> bool:
            clients = trained_clients(result)
            if not total.add(clients, result.upload.tensors() if result.upload else {}):
                return False
            tally.add(result, clients)
            run.note_sizes(clients)
            states.update(result.states)
            result.states = {}
            return True

        # Hand out and add up. Groups count in their own order, whenever they arrive.
        missing = self._dispatcher.collect(request, add)
        tally.close(sum(len(work.clients) for work in request.work), missing)
        line, began = tally.line(run.metrics, sum(self.version.sent)), time.monotonic()
        updates = total.finish(server)

        # Step and commit. Up to here, a failure has changed nothing.
        self.consistent = False
        if updates is None:
            line["updated"] = False
            log.warning("no client counts in round %d, so the model stays as it was", round)
        else:
            seed_all(derive(self._job.seed, "update", round))
            pipeline.optimizer_state.update(server, updates.tensors)
            pipeline.algorithm.update(server, updates)
        run.states.commit(round, states, run.checkpoints.rounds)
        line["time"]["aggregation"] = time.monotonic() - began
        self._progress.round, self._progress.unfinished = round, line | server.log
        self.consistent = True

    def _evaluate_and_record(self) -> Future[Request] | None:
        """Write the newest round's line. Gives the next round, if the workers have begun it meanwhile."""
        run, round, every = self._run, self._progress.round, self._job.eval.every
        line, began, begun = copy.deepcopy(self._progress.unfinished) or {}, time.monotonic(), None
        if not round:
            line |= {"seconds": 0.0, "clients": 0, "examples": 0, "bytes_up": 0, "bytes_down": 0}
            line |= self._pipeline.aggregator.opening_line()
        last = round == self._job.rounds or self._pipeline.aggregator.exhausted(self._server, round + 1)
        if due := every and (round % every == 0 or last):
            begun = self._evaluate(line, overlap=not last)
        if run.monitor.watch(line) and self._job.stop.keep_best:
            run.save_model(self.version.tensors, run.folder.best)
        if every and not due and run.monitor.reason:  # the round has turned out to be the last
            self._evaluate(line, overlap=False)
        if begun is None:
            self._note_lost_workers(line)
        now = time.monotonic()
        line |= breakdown(line.get("time", {}) | {"evaluation": now - began}, now - self._line_began)
        history.append(run.folder.metrics, line)
        self._progress.unfinished, self._line_began, self.last_line = None, now, line
        self._on_line(line)
        return begun

    def _evaluate(self, line: Line, overlap: bool) -> Future[Request] | None:
        self.phase, begun = "evaluating", None
        evaluation = Evaluation(self._run, line["round"], self.version)
        evaluation.on_workers(self._dispatcher)
        # A worker in this process would share its random streams with the master's evaluation.
        if overlap and evaluation.master_tests and self._job.cluster.workers and self.goes_on():
            self._note_lost_workers(line)
            begun = self._begin_early(line["round"] + 1)
        evaluation.on_master(line, self._halt)
        return begun

    def _begin_early(self, round: int) -> Future[Request]:
        """Let the workers train while the master evaluates. Nothing counts, or fails, unless the run gets there."""
        begun: Future[Request] = Future()
        try:
            begun.set_result(request := self._sample(round))
        except Exception as error:
            begun.set_exception(error)
            return begun
        # Nothing is added up yet, so past a group for each worker, only what can wait in memory goes out.
        largest = max((work.upload_bytes for work in request.work), default=0)
        self._dispatcher.post(request, max(len(self._dispatcher.workers), early_buffers(largest)))
        return begun

    def _note_lost_workers(self, line: Line) -> None:
        while not self._dispatcher.lost.empty():
            line.setdefault("lost_workers", []).append(self._dispatcher.lost.get())
