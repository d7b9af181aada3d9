"""What follows a round's commit: its evaluation, the rules under `stop`, the best model, and its metrics line."""

import contextlib
import time
from collections.abc import Callable

from fedloom.aggregation.work import NO_MODEL, Version
from fedloom.evaluation.history import Line
from fedloom.master.cancel import Cancel
from fedloom.master.evaluation import Evaluation
from fedloom.master.round_metrics import SUMS, breakdown
from fedloom.master.sites import RoundAbandoned, Sites
from fedloom.master.store.run import Run
from fedloom.system.fault_points import fault_point


class Recorder:
    """For each round, the loop calls `evaluate_on_workers`, `evaluate_on_master` and `record`, in that order."""

    def __init__(self, run: Run, sites: Sites, cancel: Cancel, on_line: Callable[[Line], None]) -> None:
        self._run = run
        self._sites = sites
        self._cancel = cancel
        self._on_line = on_line
        self.last_line: Line = {}
        #: Whether it is known already that no round follows the newest.
        self.is_last = False
        self._line: Line = {}
        self._version = NO_MODEL
        self._evaluation: Evaluation | None = None
        self._has_noted_losses = False
        self._seconds_evaluating = 0.0

    def start_timing(self) -> None:
        self._line_began = time.monotonic()

    @property
    def master_will_test(self) -> bool:
        return self._evaluation is not None and self._evaluation.master_tests

    def evaluate_on_workers(self, version: Version) -> None:
        """Take up the newest round, whose model is `version`."""
        run = self._run
        plan = run.plan
        round = run.progress.round
        self._began = time.monotonic()
        self._version = version
        self._has_noted_losses = False
        # The stored line must stay as it is. An evaluation adds keys to it and to its sections, and changes no deeper.
        unfinished = run.progress.unfinished or {}
        self._line = {key: dict(value) if isinstance(value, dict) else value for key, value in unfinished.items()}
        if not round:
            self._line |= {"seconds": 0.0} | dict.fromkeys(SUMS, 0)
            self._line |= plan.reducer.opening_line() | plan.budgets.opening_line()
            if plan.simulation:
                self._line["simulated_seconds"] = 0.0

        self.is_last = (
            round == run.job.rounds
            or plan.reducer.exhausted(run.server, round + 1)
            or plan.budgets.exhausted(run.server.state)
        )
        every = run.job.eval.every
        self._evaluation = None
        if every and (round % every == 0 or self.is_last):
            self._evaluation = self._start_evaluation()

    def _start_evaluation(self) -> Evaluation:
        evaluation = Evaluation(self._run, self._run.progress.round, self._version)
        evaluation.on_workers(self._sites)
        return evaluation

    def evaluate_on_master(self) -> None:
        """Afterwards the monitor knows whether the run goes on."""
        run = self._run
        if self._evaluation:
            self._evaluation.on_master(self._line, self._cancel)
        is_best = run.monitor.watch(self._line)
        if is_best and run.job.stop.keep_best:
            with self._version.open() as model:
                run.save_best(model)
        has_turned_out_last = self._evaluation is None and run.monitor.reason
        if run.job.eval.every and has_turned_out_last:
            with contextlib.suppress(RoundAbandoned):
                self._start_evaluation().on_master(self._line, self._cancel)
        self._seconds_evaluating = time.monotonic() - self._began

    def note_lost_workers(self) -> None:
        """Once for each line. Those that are lost after this call count in the next round."""
        if self._has_noted_losses:
            return
        self._has_noted_losses = True
        if lost := self._sites.take_lost():
            self._line["lost_workers"] = lost

    def record(self) -> None:
        line = self._line
        self.note_lost_workers()
        now = time.monotonic()
        line |= breakdown(line.get("time", {}) | {"evaluation": self._seconds_evaluating}, now - self._line_began)
        fault_point("recording", round=line["round"], path=self._run.folder.metrics)
        self._run.record(line)
        self._line_began = now
        self._evaluation = None
        self._version = NO_MODEL
        self.last_line = line
        self._on_line(line)
