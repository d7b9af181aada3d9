"""A master's life: wait for enough workers, run the loop, save, and say goodbye."""

import logging
import time
from collections.abc import Callable
from typing import Any

from fedloom.aggregation.formats import bytes_of
from fedloom.errors import FedloomError
from fedloom.evaluation.history import SECTIONS, Line
from fedloom.master.admission import Admission
from fedloom.master.base import BaseMaster, ending_for
from fedloom.master.cancel import Cancel
from fedloom.master.loop import Loop
from fedloom.master.sites import Sites
from fedloom.master.store.run import Run
from fedloom.task import overrides
from fedloom.transport.channel import Ending

#: For so long, workers that were launched with the master are taken to be on their way.
_START_SECONDS = 120.0

log = logging.getLogger("fedloom")


class Master(BaseMaster[Run]):
    def __init__(self, run: Run, sites: Sites, cancel: Cancel, launched: bool, on_line: Callable[[Line], None]) -> None:
        if run.plan.chooses_lockstep:
            run.plan.chosen_width = run.progress.chosen_width
        self._loop = Loop(run, sites, cancel, on_line)
        sites.relay_under(run.plan)
        admission = Admission(
            run.program, run.model, run.roster, run.progress.name, self._tries_lockstep, self._invites, launched
        )
        super().__init__(run, sites, cancel, launched, admission)

    def _tries_lockstep(self) -> bool:
        return self.store.plan.awaits_trials or self.store.plan.has_chosen_lockstep

    def _invites(self, is_with_master: bool) -> bool:
        plan = self.store.plan
        return plan.relay.invites(is_with_master, bytes_of(plan.uploads(1)))

    def run(self) -> dict[str, Any]:
        """Train to the end, and give the run's summary. Workers are told how it ended."""
        try:
            evaluates_on_workers = self._job.tests_on_workers() or overrides(self.store.task, "validation_data")
            evaluates_on_workers |= bool(self.store.plan.holdout.names or self.store.plan.tests_own_models)
            owes_an_evaluation = self.store.progress.unfinished is not None and evaluates_on_workers
            if self._loop.goes_on() or owes_an_evaluation:
                self._wait_for_workers()
            self._loop.run()
            self.summary = self._save()
        except BaseException as error:
            self._salvage(error)
            self.store.folder.check()  # a lost folder would be the cause of whatever else went wrong
            raise
        finally:
            self._loop.phase = "ending"
        self._reception.say_goodbye(Ending.FINISHED, "")
        return self.summary

    def _wait_for_workers(self) -> None:
        """A new run waits for all workers, and a resumed one for no more than a round needs."""
        is_new = not self.store.progress.round
        if is_new:
            self.store.program.check_default_workers()
        began = time.monotonic()
        while not self.is_complete(self.sites.workers):
            if not is_new and self._can_resume(seconds_waited=time.monotonic() - began):
                break
            self.cancel.wait()
        self.cancel.check()
        self.store.folder.check()
        if is_new:
            self.store.roster.enter(1)
            self.store.plan.holdout.check([client for site in self.store.roster.sites(1) for client in site.ids])
            self._job.check_cohort(len(self.store.roster.clients(1)))
        self.store.plan.choose_width(worker.group_width for worker in self.sites.workers)
        self.store.progress.chosen_width = self.store.plan.chosen_width
        self.begun = True
        self._reception.launching = False

    def _can_resume(self, seconds_waited: float) -> bool:
        plan = self.store.plan
        if plan.awaits_trials:
            return False  # or the choice would depend on who came first
        if self._launched and (plan.time_limit or plan.min_sites) and seconds_waited < _START_SECONDS:
            return False  # or the round would go on without the others
        present = {worker.site for worker in self.sites.workers}
        return sum(len(site.ids) for site in present if site) >= self._job.round.quorum

    def _save(self) -> dict[str, Any]:
        run = self.store
        self._loop.phase = "saving"
        has_trained = self._loop.recorder.last_line.get("clients")
        if has_trained and not run.server._stepped and self._job.server.optimizer.name != "sgd":
            log.warning("server.optimizer had no effect, since the algorithm never calls server.step()")
        self._loop.checkpoint(wait=True)
        run.plan.reducer.release_memory()
        with self._loop.versions.newest.open() as model:
            run.save_model(model, run.folder.model)
        return run.write_summary(self.more_summary())

    def _salvage(self, error: BaseException) -> None:
        """Keep the rounds that have counted."""
        was_stopped = ending_for(error) is Ending.LOST
        self._loop.phase = "saving"
        self._reception.say_goodbye(ending_for(error), str(error))
        if not (self._loop.consistent and self.begun):
            return
        try:
            self._loop.checkpoint(wait=True)
        except FedloomError:
            if was_stopped:  # after a failure, the first error is the one to report
                raise

    def status(self) -> dict[str, Any]:
        last = self._loop.recorder.last_line
        return self._status(self._loop.phase, self._job.rounds, {key: last[key] for key in SECTIONS if key in last})
