"""The synchronous driver. A round is: sample, hand out, add up, step, commit, evaluate, record.

`_train` is the loop, and the methods below it come in the order in which a round uses them. What it shares with
other drivers is in `driver.py`.
"""

import logging
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from fedloom.dpsgd import spending
from fedloom.errors import Finished, user_code
from fedloom.master.clock import Lap
from fedloom.master.dispatcher import Obsolete
from fedloom.master.driver import Driver
from fedloom.master.spans import SumOfSpans, in_spans
from fedloom.master.staging import early_buffers
from fedloom.master.tally import Tally, trained_clients
from fedloom.master.work import Request, Result, Work, cut_apart
from fedloom.model.seeding import derive, seed_all
from fedloom.protos import control_pb2 as pb
from fedloom.system.fault_points import fault_point
from fedloom.system.text import some_of

#: How often in a row a round starts again because a client hangs.
_MAX_RESTARTS = 3

log = logging.getLogger("fedloom")


class Cohort(NamedTuple):
    request: Request
    #: How often each client was selected.
    repeats: Counter[str]
    #: With `simulate`: how long the round takes, and who has dropped out of it.
    lap: Lap | None


class Rounds(Driver):
    #: How often the open round has started again.
    _restarts = 0

    def _train(self) -> None:
        run, progress = self._run, self._progress
        self._publish()
        # A new run records its starting model, and a resumed one may still owe its last round's line.
        # `begun` is the next round, if the workers have started on it during the evaluation.
        begun = self._evaluate_and_record(self._begin_early) if progress.unfinished is not None else None
        while self.goes_on():
            self._halt.check()
            round, self.phase = progress.round + 1, "training"
            with user_code(f"the algorithm, in round {round},"):
                self._train_round(round, *(begun.result() if begun else self._sample(round)))
            begun = None  # it holds the old version, whose memory the new one needs
            self._publish()
            begun = self._evaluate_and_record(self._begin_early)
            if progress.round < self._job.rounds and run.checkpoints.due(progress.round):
                run.checkpoint(self._dispatcher.gone)
        if begun and not begun.exception():
            self._dispatcher.withdraw(begun.result().request)

    def _sample(self, round: int) -> Cohort:
        """Choose the round's clients, and cut them into groups."""
        roster, pipeline, settings = self._run.roster, self._pipeline, self._job.round
        if spending.exhausted(self._server.state):
            raise Finished("privacy budget")
        self._let_sites_in(round)
        seed_all(derive(self._job.seed, "select", round))
        repeats = Counter(pipeline.aggregator.select(self._server, pipeline.algorithm))
        lap = self._run.clock.lap(round, repeats) if self._run.clock else None
        work = self._cut(round, repeats)
        return Cohort(Request(work, settings.timeout, settings.min_clients or 1, roster.leaving), repeats, lap)

    def _cut(self, round: int, repeats: Counter[str]) -> list[Work]:
        roster, pipeline = self._run.roster, self._pipeline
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
        return in_spans(work, pipeline, apart)

    def _train_round(self, round: int, request: Request, repeats: Counter[str], lap: Lap | None) -> None:
        run, pipeline, server = self._run, self._pipeline, self._server
        total, tally = SumOfSpans(pipeline, round), Tally(self._job, round, self._known_empty)
        states: dict[str, Path] = {}

        def add(result: Result) -> bool:
            clients = trained_clients(result, repeats)
            if not total.count(result, clients):
                return False
            tally.add(result, clients, pipeline)
            run.note_sizes(clients)
            states.update(result.states)
            result.states = {}
            fault_point("summing", round=round)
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
        line = tally.line(run.metrics, sum(self.version.sent))
        if lap:
            lap.note(line, self._progress.simulated_seconds)
        self._step_and_commit(round, total, line, states)

    def _begin_early(self, round: int) -> Future[Cohort]:
        """Let the workers train while the master evaluates. Nothing counts, or fails, unless the run gets there."""
        begun: Future[Cohort] = Future()
        try:
            with user_code(f"the algorithm, in round {round},"):
                begun.set_result(self._sample(round))
        except (Exception, Obsolete) as error:
            begun.set_exception(error)
            return begun
        # Nothing is added up yet, so past a span for each worker, only what can wait in memory goes out.
        request = begun.result().request
        largest = max((work.upload_bytes for work in request.work), default=0)
        fault_point("posting", round=round)
        self._dispatcher.post(request, max(len(self._dispatcher.workers), early_buffers(largest)))
        return begun
