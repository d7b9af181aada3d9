"""The synchronous driver. A round is: sample, hand out, add up, step, commit, evaluate, record.

`_train` is the loop, and the methods below it come in the order in which a round uses them.
"""

import contextlib
import copy
import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from fedloom.aggregation.pipeline import RoundSum
from fedloom.errors import FedloomError, Finished, user_code
from fedloom.evaluation.history import Line
from fedloom.master.dispatcher import Dispatcher, Obsolete
from fedloom.master.evaluation import Evaluation
from fedloom.master.halt import Halt
from fedloom.master.staging import early_buffers
from fedloom.master.store.run import Run
from fedloom.master.tally import SUMS, Tally, breakdown, trained_clients, with_log
from fedloom.master.work import Request, Result, Version, Work, cut_apart
from fedloom.model.seeding import derive, seed_all
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of
from fedloom.transport.channel import Ending

#: How often in a row a round starts again because a client hangs.
_MAX_RESTARTS = 3

log = logging.getLogger("fedloom")


class Cohort(NamedTuple):
    request: Request
    #: How often each client was selected.
    repeats: Counter[str]


class Rounds:
    #: The newest global model, as workers receive it.
    version: Version

    def __init__(self, run: Run, dispatcher: Dispatcher, halt: Halt, on_line: Callable[[Line], None]) -> None:
        self._run, self._dispatcher, self._halt, self._on_line = run, dispatcher, halt, on_line
        self._job, self._pipeline, self._server, self._progress = run.job, run.pipeline, run.server, run.progress
        self.phase = "waiting for workers"
        self.last_line: Line = {}
        #: The roster that `version` was made for.
        self._clients: list[str] | None = None
        self._known_empty: set[str] = set()
        self._restarts = 0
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

    def _train(self) -> None:
        run, progress = self._run, self._progress
        self._publish()
        # A new run records its starting model, and a resumed one may still owe its last round's line.
        # `begun` is the next round, if the workers have started on it during the evaluation.
        begun = self._evaluate_and_record() if progress.unfinished is not None else None
        while self.goes_on():
            self._halt.check()
            round, self.phase = progress.round + 1, "training"
            with user_code(f"the algorithm, in round {round},"):
                self._train_round(round, *(begun.result() if begun else self._sample(round)))
            begun = None  # it holds the old version, whose memory the new one needs
            self._publish()
            begun = self._evaluate_and_record()
            if progress.round < self._job.rounds and run.checkpoints.due(progress.round):
                run.checkpoint(self._dispatcher.gone)
        if begun and not begun.exception():
            self._dispatcher.withdraw(begun.result().request)

    def _sample(self, round: int) -> Cohort:
        """Choose the round's clients, and cut them into groups."""
        roster, pipeline, settings = self._run.roster, self._pipeline, self._job.round
        self._let_sites_in(round)
        seed_all(derive(self._job.seed, "select", round))
        repeats = Counter(pipeline.aggregator.select(self._server, pipeline.algorithm))
        # A client that repeats needs a sum of its own, and one that has hung must not hold up others again.
        # These go last, in the order of how often they have hung.
        apart = {client: 0 for client, times in repeats.items() if times > 1} | self._dispatcher.overdue(pb.Work.TRAIN)
        work = [
            Work(
                *(pb.Work.TRAIN, round, site, self.version, clients),
                upload_bytes=pipeline.wire_bytes(round, len(clients)),
                stateful=pipeline.keeps_client_state,
            )
            for site, clients in cut_apart(roster.by_site(sorted(repeats), round), apart, pipeline.group_size)
        ]
        return Cohort(Request(work, settings.timeout, settings.min_clients or 1, roster.leaving), repeats)

    def _train_round(self, round: int, request: Request, repeats: Counter[str]) -> None:
        run, pipeline, server = self._run, self._pipeline, self._server
        total, tally = RoundSum(pipeline, round), Tally(self._job, round, self._known_empty)
        states: dict[str, Path] = {}

        def add(result: Result) -> bool:
            clients = trained_clients(result, repeats)
            if not total.add(clients, result.upload.tensors() if result.upload else {}):
                return False
            tally.add(result, clients, pipeline.client_bytes(round, clients))
            run.note_sizes(clients)
            states.update(result.states)
            result.states = {}
            return True

        # Hand out and add up. Groups count in their own order, whenever they arrive.
        overdue = self._dispatcher.overdue(pb.Work.TRAIN).keys()
        missing = self._dispatcher.collect(request, add)
        hung = self._dispatcher.overdue(pb.Work.TRAIN).keys() - overdue
        if hung and tally.has_too_few(len(repeats), missing) and self._restarts < _MAX_RESTARTS:
            log.warning("round %d starts again with %s last, since it held up the others", round, some_of(sorted(hung)))
            self._restarts += 1
            for path in states.values():
                path.unlink()
            raise Obsolete
        self._restarts = 0
        tally.close(len(repeats), missing)
        tally.refuse_futility(self._progress, len(server.clients), pipeline.private)
        line, began = tally.line(run.metrics, sum(self.version.sent)), time.monotonic()
        if pipeline.private:  # what a round spends is written before it is used
            run.folder.check()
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
        line["time"]["aggregation"] = time.monotonic() - began
        run.commit(round, states, with_log(line, server.log))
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
            self.version = Version(pipeline.algorithm.broadcast(server) | pipeline.optimizer_state.broadcast(server))
        self._clients = clients

    def _evaluate_and_record(self) -> Future[Cohort] | None:
        """Write the newest round's line. Gives the next round, if the workers have begun it meanwhile."""
        run, round, every = self._run, self._progress.round, self._job.eval.every
        line, began, begun = copy.deepcopy(self._progress.unfinished) or {}, time.monotonic(), None
        if not round:
            line |= {"seconds": 0.0} | dict.fromkeys(SUMS, 0)
            line |= self._pipeline.aggregator.opening_line()
        last = round == self._job.rounds or self._pipeline.aggregator.exhausted(self._server, round + 1)
        if due := every and (round % every == 0 or last):
            begun = self._evaluate(line, overlap=not last)
        if run.monitor.watch(line) and self._job.stop.keep_best:
            run.save_best(self.version.tensors)
        if every and not due and run.monitor.reason:  # the round has turned out to be the last
            with contextlib.suppress(Obsolete):
                self._evaluate(line, overlap=False)
        if begun is None:
            self._note_lost_workers(line)
        now = time.monotonic()
        line |= breakdown(line.get("time", {}) | {"evaluation": now - began}, now - self._line_began)
        run.record(line)
        self._line_began, self.last_line = now, line
        self._on_line(line)
        return begun

    def _evaluate(self, line: Line, overlap: bool) -> Future[Cohort] | None:
        self.phase, begun = "evaluating", None
        evaluation = Evaluation(self._run, line["round"], self.version)
        evaluation.on_workers(self._dispatcher)
        # A worker in this process would share its random streams with the master's evaluation.
        if overlap and evaluation.master_tests and self._job.cluster.workers and self.goes_on():
            self._note_lost_workers(line)
            begun = self._begin_early(line["round"] + 1)
        evaluation.on_master(line, self._halt)
        return begun

    def _begin_early(self, round: int) -> Future[Cohort]:
        """Let the workers train while the master evaluates. Nothing counts, or fails, unless the run gets there."""
        begun: Future[Cohort] = Future()
        try:
            with user_code(f"the algorithm, in round {round},"):
                begun.set_result(self._sample(round))
        except (Exception, Obsolete) as error:
            begun.set_exception(error)
            return begun
        # Nothing is added up yet, so past a group for each worker, only what can wait in memory goes out.
        request = begun.result().request
        largest = max((work.upload_bytes for work in request.work), default=0)
        self._dispatcher.post(request, max(len(self._dispatcher.workers), early_buffers(largest)))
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
