"""All of a run that outlasts its master: opened fresh or from a checkpoint, and saved again."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from fedloom.algorithm import Server
from fedloom.algorithms.master_recipe import MasterRecipe
from fedloom.config import yamlfile
from fedloom.errors import InputError, user_code
from fedloom.evaluation import history
from fedloom.evaluation.history import read_history
from fedloom.evaluation.metrics import metrics_of
from fedloom.evaluation.stopping import Monitor, check_settings
from fedloom.master import resuming
from fedloom.master.checkpoints import Checkpoints, Progress
from fedloom.master.client_states import ClientStates
from fedloom.master.global_model import GlobalModel
from fedloom.master.roster import Roster
from fedloom.master.run_folder import RunFolder
from fedloom.model.devices import configure_torch
from fedloom.model.seeding import derive, seed_all
from fedloom.program import Program
from fedloom.system.files import write_file
from fedloom.system.text import strict

log = logging.getLogger("fedloom")


class RunState:
    def __init__(self, program: Program, overwrite: bool, cleanup: ExitStack) -> None:
        """Checks all that it can before it changes a stored run."""
        job = program.job
        check_settings(job)
        configure_torch(job)
        self.task = program.build_task()
        with user_code("the task's metrics()"):
            self.metrics = metrics_of(self.task)
        if job.init and job.init.is_relative_to(job.out) and overwrite:
            raise InputError("--overwrite would delete the model that 'init' names. Choose another 'out'.")

        folder = self.folder = RunFolder(job.out, overwrite)
        cleanup.callback(folder.close)
        self.states = ClientStates(folder.checkpoints / "clients", folder.scratch)
        self.checkpoints = Checkpoints(folder.checkpoints, self.states, job.checkpoint)
        cleanup.callback(self.checkpoints.close)
        files = resuming.file_checksums(program)
        stored = None if overwrite else self._find_stored(program, files)
        job = self.job = resuming.settle(job, stored)
        self.program = replace(program, job=job)

        algorithm = program.algorithm.build()
        self.model = GlobalModel(job, self.task, algorithm.sends_weights, folder.checkpoints)
        self.recipe = MasterRecipe(job, algorithm, self.model.layout)
        self.server = Server(job, self.model.get, self.model.layout)
        self.roster = Roster(folder.checkpoints)
        self.monitor = Monitor(job)
        self.resumed = stored is not None
        if stored:
            self._resume(stored)
            self.progress = replace(stored, job=job.plain(), files=stored.files | files)
        else:
            self._begin(overwrite)
            self.progress = Progress(0, {"round": 0} if job.eval.every else None, None, job.plain(), files)
        self.recipe.open(folder.path, folder.scratch, self.progress.round)
        self.model.release_memory()
        write_file(folder.job, [yamlfile.dump(job.plain()).encode()])

    def _find_stored(self, program: Program, files: dict[str, int]) -> Progress | None:
        stored, finished = self.checkpoints.find(), self.folder.model.exists()
        if stored is None:
            if finished:
                raise InputError(f"{self.folder.path} holds a model but no checkpoint. Pass --overwrite to replace it.")
            if any(line["round"] for line in read_history(self.folder.metrics)):
                log.warning("the run in %s has no checkpoint, so it starts again", self.folder.path)
            return None
        if not stored.round and not finished:
            return None  # nothing was trained, so the job may still be mended in any way
        job = resuming.settle(program.job, stored)
        if changes := resuming.changes(stored, program, job, files):
            raise InputError(
                f"cannot resume the run in {self.folder.path}: {'; '.join(changes)}. "
                "Undo that, choose another 'out', or start again with --overwrite."
            )
        if job.rounds < stored.round:
            raise InputError(
                f"rounds is {job.rounds}, but the run in {self.folder.path} has done {stored.round}. "
                "Raise it, choose another 'out', or start again with --overwrite."
            )
        resuming.warn_of_edits(stored, files)
        return stored

    def _begin(self, overwrite: bool) -> None:
        self.model.begin()
        seed_all(derive(self.job.seed, "server", 0))
        with user_code("the algorithm's start()"):
            self.recipe.check_model(self.server)
            self.recipe.algorithm.start(self.server)
        self.folder.clear(keep_privacy=not overwrite)
        self.model.store()
        write_file(self.folder.metrics, [])

    def _resume(self, stored: Progress) -> None:
        self.model.restore()
        if stored.round:
            self.roster.restore(stored.gone)
        self.server.restore(self.checkpoints.roll_back(stored))
        history.roll_back(self.folder.metrics, stored.round - (stored.unfinished is not None), self.monitor.watch)
        self.folder.summary.unlink(missing_ok=True)
        chosen_by = (self.job.stop.metric, self.job.stop.mode)
        if self.folder.best.exists() and (stored.job["stop"]["metric"], stored.job["stop"]["mode"]) != chosen_by:
            log.warning("%s stays the choice of the old stop.metric, until a new round is best", self.folder.best)
        log.info("resuming %s after round %d", self.folder.path, stored.round)

    def checkpoint(self, wait: bool = False) -> None:
        self.progress.gone = self.roster.gone()
        self.checkpoints.save(self.progress, self.server.snapshot(), [self.folder.metrics], wait)

    def write_summary(self) -> dict[str, Any]:
        summary = strict(
            {"rounds": self.progress.round, **self.monitor.summary(), "confusion": self.progress.confusion}
        )
        write_file(self.folder.summary, [json.dumps(summary).encode()])
        return summary
