"""What every driver does alike: step and commit, publish, evaluate, record, and follow the roster's changes."""

import contextlib
import copy
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

from fedloom.aggregation.download import Download
from fedloom.algorithm import Server, Updates
from fedloom.dpsgd import spending
from fedloom.errors import FedloomError, Finished, user_code
from fedloom.evaluation.history import Line
from fedloom.master.dispatcher import Dispatcher, Obsolete
from fedloom.master.evaluation import Evaluation
from fedloom.master.halt import Halt
from fedloom.master.store.run import Run
from fedloom.master.tally import SUMS, breakdown, with_log
from fedloom.master.work import Version
from fedloom.model.seeding import derive, seed_all
from fedloom.system.fault_points import fault_point
from fedloom.transport.channel import Ending

Begun = TypeVar("Begun")
log = logging.getLogger("fedloom")


class Total(Protocol):
    def finish(self, server: Server) -> Updates | None:
        """None if there is nothing to make a new model from."""


class Driver(ABC):
    #: The newest global model, as workers receive it.
    version: Version
    _evaluation = Evaluation

    def __init__(self, run: Run, dispatcher: Dispatcher, halt: Halt, on_line: Callable[[Line], None]) -> None:
        self._run, self._dispatcher, self._halt, self._on_line = run, dispatcher, halt, on_line
        self._job, self._pipeline, self._server, self._progress = run.job, run.pipeline, run.server, run.progress
        self._download = run.pipeline.stage(Download)
        self.phase = "waiting for workers"
        self.last_line: Line = {}
        #: The roster that `version` was made for.
        self._clients: list[str] | None = None
        self._known_empty: set[str] = set()
        #: False while the model and the clients' state are between two rounds, and must not be checkpointed.
        self.consistent = True

    def goes_on(self) -> bool:
        return self._progress.round < self._job.rounds and not self._run.monitor.reason

    def train(self) -> None:
        """Run rounds until `rounds` is reached, or a rule under `stop` holds."""
        self._line_began = time.monotonic()
        while True:
            self._retire_sites()
            try:
                return self._train()
            except Obsolete:  # a site is leaving, or a client hangs. Nothing of the open round has counted
                if not self.consistent:
                    raise FedloomError("a site was retired during the algorithm's update. Run the job again.") from None
            except Finished as reason:
                self._run.monitor.reason = str(reason)
                return

    @abstractmethod
    def _train(self) -> None:
        """The loop. It begins again from the last commit whenever it raises `Obsolete`."""

    def _step_and_commit(self, round: int, total: Total, line: Line, states: Mapping[str, Path]) -> None:
        run, pipeline, server, began = self._run, self._pipeline, self._server, time.monotonic()
        if pipeline.private:  # what a round spends is written before it is used
            run.folder.check()
        updates = total.finish(server)

        # Up to here, a failure has changed nothing.
        self.consistent = False
        if updates is None:
            line["updated"] = False
            log.warning("too few clients count in round %d, so the model stays as it was", round)
        else:
            seed_all(derive(self._job.seed, "update", round))
            pipeline.optimizer_state.update(server, updates.tensors)
            with self._download.stepping(server) if self._download else contextlib.nullcontext():
                pipeline.algorithm.update(server, updates)
        if self._job.protects_examples():
            spending.note(server.state, line)
        line["time"]["aggregation"] = time.monotonic() - began
        run.commit(round, states, with_log(line, server.log))
        fault_point("committing", round=round)
        self.consistent = True

    def _publish(self) -> None:
        """Make the version that is evaluated now and trained on next, so that a worker fetches it once for both."""
        server, pipeline, roster = self._server, self._pipeline, self._run.roster
        server.round, server.log, self.version = self._progress.round + 1, {}, Version({})
        server.clients = clients = roster.clients(server.round)
        if clients is not self._clients:
            self._run.recount(clients_left=roster.replaces_clients(server.round))
        seed_all(derive(self._job.seed, "broadcast", server.round))
        with user_code("the algorithm's broadcast()"):
            tensors = pipeline.algorithm.broadcast(server) | pipeline.optimizer_state.broadcast(server)
        self.version = Version(tensors, checksum=self._download.publish(server, tensors) if self._download else "")
        self._clients = clients

    def _evaluate_and_record(self, meanwhile: Callable[[int], Begun] | None = None) -> Begun | None:
        """Write the newest round's line. Gives what `meanwhile` has begun of the next round, if it was called."""
        run, round, every = self._run, self._progress.round, self._job.eval.every
        line, began, begun = copy.deepcopy(self._progress.unfinished) or {}, time.monotonic(), None
        if not round:
            line |= {"seconds": 0.0} | dict.fromkeys(SUMS, 0)
            line |= self._pipeline.aggregator.opening_line()
            line |= {"epsilon": 0.0} if self._job.protects_examples() else {}
            line |= {"simulated_seconds": 0.0} if self._job.simulate else {}
        last = round == self._job.rounds or self._pipeline.aggregator.exhausted(self._server, round + 1)
        last = last or spending.exhausted(self._server.state)
        if due := every and (round % every == 0 or last):
            begun = self._evaluate(line, None if last else meanwhile)
        if run.monitor.watch(line) and self._job.stop.keep_best:
            run.save_best(self.version.tensors)
        if every and not due and run.monitor.reason:  # the round has turned out to be the last
            with contextlib.suppress(Obsolete):
                self._evaluate(line, None)
        if begun is None:
            self._note_lost_workers(line)
        now = time.monotonic()
        line |= breakdown(line.get("time", {}) | {"evaluation": now - began}, now - self._line_began)
        fault_point("recording", round=round, path=run.folder.metrics)
        run.record(line)
        self._line_began, self.last_line = now, line
        self._on_line(line)
        return begun

    def _evaluate(self, line: Line, meanwhile: Callable[[int], Begun] | None) -> Begun | None:
        self.phase, begun = "evaluating", None
        evaluation = self._evaluation(self._run, line["round"], self.version)
        evaluation.on_workers(self._dispatcher)
        # A worker in this process would share its random streams with the master's evaluation.
        if meanwhile and evaluation.master_tests and self._job.cluster.workers and self.goes_on():
            self._note_lost_workers(line)
            begun = meanwhile(line["round"] + 1)
        evaluation.on_master(line, self._halt)
        return begun

    def _note_lost_workers(self, line: Line) -> None:
        while not self._dispatcher.lost.empty():
            line.setdefault("lost_workers", []).append(self._dispatcher.lost.get())

    # Changes of the roster, between two rounds

    def _let_sites_in(self, round: int) -> None:
        roster = self._run.roster
        if roster.leaving():
            raise Obsolete
        self._run.folder.check()
        entering = roster.enter(round)
        if roster.clients(round) is not self._clients:
            self._publish()  # a broadcast may depend on the roster
        if self._run.clock:
            self._run.clock.prepare(round, roster.clients(round))
        if entering and round > 1:
            self._server.log["new_clients"] = count = sum(len(site.ids) for site in entering)
            log.info("%d new clients enter at round %d", count, round)
        if count := sum(clients for until, clients, _ in roster.retired if until == round):
            self._server.log["retired_clients"] = count

    def _retire_sites(self) -> None:
        if leaving := self._run.roster.leaving():
            self._run.checkpoint(self._dispatcher.gone, wait=True)  # no earlier round could run again without them
            self._run.roster.retire(leaving, self._progress.round + 1)
            for worker in self._dispatcher.workers:
                if worker.site in leaving:
                    self._dispatcher.dismiss(worker, Ending.FINISHED, "its site has been retired")
