"""An open run: its parts, and how a round is committed, recorded and saved. `opening.py` makes one."""

import json
import logging
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.algorithm import Algorithm
from fedloom.errors import user_code
from fedloom.evaluation import history
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import Metric
from fedloom.master.membership import Roster
from fedloom.master.sites import Sites
from fedloom.master.sizes import SizeCounter
from fedloom.master.store.best import BestModel
from fedloom.master.store.checkpoints import Checkpoints
from fedloom.master.store.client_states import ClientStates
from fedloom.master.store.folder import RunFolder
from fedloom.master.store.model import MasterModel, with_server
from fedloom.master.store.progress import Progress
from fedloom.master.store.spent import open_spent
from fedloom.model.seeding import draws_kept
from fedloom.model.tensors import Tensors, under
from fedloom.plan import Plan
from fedloom.privacy.covered import keep_covered
from fedloom.program import Program
from fedloom.system.files import write_file
from fedloom.system.results import note_results
from fedloom.system.state_files import NewState
from fedloom.system.text import strict
from fedloom.task import Task

#: The most clients whose sizes are kept for reports. A sample is enough, and memory stays flat.
_MAX_SIZES = 10_000

log = logging.getLogger("fedloom")


class Run:
    def __init__(
        self,
        program: Program,
        task: Task,
        metrics: dict[str, Metric],
        algorithm: Algorithm,
        folder: RunFolder,
        states: ClientStates,
        checkpoints: Checkpoints,
        sites: Sites,
        resumes: bool,
    ) -> None:
        """Builds the parts as they are before round 1, and writes nothing."""
        job = self.job = program.job
        self.program = program
        self.task = task
        self.metrics = metrics
        self.folder = folder
        self.states = states
        self.checkpoints = checkpoints
        self.plan = Plan(job, algorithm, lambda: self.model.layout())
        self.model: MasterModel = MasterModel(self.plan, task, folder.checkpoints)
        self.roster = Roster(folder.path, self.plan.holdout)
        if self.plan.private:
            self.roster.files.hides_sizes = True
            sites.names_clients = False
            log.info("with client-level privacy, no figure of the clients or of their data is recorded")
        sizes = SizeCounter(self.roster, self.plan, sites)
        self.server = self.plan.server(draws_kept()(self.model.get), sizes.for_algorithm)
        self.monitor = self.plan.monitor()
        self.best = BestModel(folder.best, folder.checkpoints / "best")
        self.spent = open_spent(self.plan, resumes)
        unfinished = {"round": 0} if job.eval.every else None  # the starting model is evaluated too
        self.progress = Progress(0, unfinished, None, job.plain(), {}, history_crc=0, trained=False)
        self._sizes_written = 0
        self._has_committed = False

    def recount(self, clients_left: bool) -> None:
        """Let the algorithm mend what it sums up of the clients' states."""
        states = None
        if not self.plan.state_stays_at_site:
            stored = self.states.read(self.roster.clients(self.server.round))
            states = ((client, under("algorithm", state)) for client, state in stored)
        with user_code("the algorithm"):
            self.plan.algorithm.recount_states(self.server, states, clients_left)

    def commit(self, round: int, states: Mapping[str, NewState], line: Line) -> None:
        """Make the round count: the server has stepped, and these are its clients' new states.

        It survives a crash from the next checkpoint on. Until its evaluation is recorded, its line is `unfinished`.
        """
        self.server._separate()
        self.folder.check()
        best = self.best.needed(self.checkpoints.rounds) if self.plan.own_models else []
        self.states.commit(round, states, [*self.checkpoints.rounds, *best])
        if self.plan.private:
            keep_covered(line)
        self.progress.round = round
        self.progress.unfinished = line
        self.progress.simulated_seconds = line.get("simulated_seconds", 0.0) if self.plan.simulation else 0.0
        if not self._has_committed:
            self.folder.model.unlink(missing_ok=True)  # a run that had finished before has left its final model
            self._has_committed = True

    def record(self, line: Line) -> None:
        """Append the line to `metrics.jsonl`. It is changed in place to what was written, which anyone may see."""
        self.folder.check()
        if self.spent:
            self.spent.note(line["epsilon"])
            line |= self.spent.figures()
        if self.plan.private:
            keep_covered(line)
        self.progress.history_crc = history.append(self.folder.metrics, line, self.progress.history_crc or 0)
        self.progress.unfinished = None
        self.progress.monitor = self.monitor.snapshot()

    def save_best(self, message: Tensors) -> None:
        self.folder.check()
        if self.plan.own_models:  # the best model's clients can be exported even after a kill
            self.states.write_held()
        write = partial(self.save_model, message)
        self.progress.best = self.best.save(self.progress.round, write, self.checkpoints.rounds)

    def load_model(self, message: Tensors) -> None:
        """Make the master's own module the model that a broadcast stands for."""
        self.model.load(self.plan.algorithm, message)

    def save_model(self, message: Tensors, path: Path) -> None:
        with user_code("the algorithm's load()"):
            self.load_model(message)
        self.folder.check()
        self.model.save(path)
        if self.plan.sends_messages:
            message = with_server(message, self.server)
        self.model.keep_broadcast(self.plan.algorithm, message, self.progress.round)
        self.model.release_memory()

    def note_sizes(self, sizes: Mapping[str, int]) -> None:
        if self.plan.private:
            return
        for client, examples in sizes.items():
            if len(self.progress.client_sizes) < _MAX_SIZES:
                self.progress.client_sizes[client] = examples

    def checkpoint(self, gone: Collection[str], unsynced: Iterable[Path], wait: bool = False) -> None:
        self.folder.check()
        progress = self.progress
        progress.gone = sorted(gone)
        progress.roster_changes = self.roster.changes
        needed = [self.folder.metrics, *unsynced]
        self.checkpoints.save(self.to_store(progress), self.server.snapshot(), needed, wait)
        has_new_sizes = len(progress.client_sizes) != self._sizes_written
        if not self.plan.private and (wait or has_new_sizes):
            write_file(self.folder.clients, [json.dumps(progress.client_sizes, sort_keys=True).encode()])
            self._sizes_written = len(progress.client_sizes)

    def to_store(self, progress: Progress) -> Progress:
        """Under client-level privacy, a checkpoint must not even show that a round's sample was empty."""
        if not self.plan.private:
            return progress
        trained = progress.round > 0 and not progress.futile
        return replace(progress, client_sizes={}, trained=trained, idle_rounds=0, failing=[], simulated_seconds=0.0)

    def write_summary(self, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
        summary = {"rounds": self.progress.round, **self.monitor.summary(), "confusion": self.progress.confusion}
        if self.progress.curves:
            summary["curves"] = self.progress.curves
        if self.spent:
            summary |= self.spent.figures()
        summary = strict({**summary, **(more or {})})
        text = json.dumps(summary).encode()
        note_results(self.folder.path, zlib.crc32(text), [self.folder.model, self.folder.clients])
        write_file(self.folder.summary, [text])
        return summary
