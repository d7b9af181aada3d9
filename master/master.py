"""A master's life: wait for enough workers, run the loop, save, and say goodbye."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from fedloom.aggregation.formats import bytes_of
from fedloom.errors import FedloomError, Interrupted, StoppedError
from fedloom.evaluation.history import SECTIONS, Line
from fedloom.master.admission import Admission
from fedloom.master.cancel import Cancel
from fedloom.master.loop import Loop
from fedloom.master.membership import RemoteWorker
from fedloom.master.reception import Reception
from fedloom.master.session import MasterSession
from fedloom.master.sites import Sites
from fedloom.master.store.run import Run
from fedloom.system.text import counted, some_of
from fedloom.task import overrides
from fedloom.transport.channel import Channel, Ending
from fedloom.transport.link import Link

_REMIND_SECONDS = 60.0
#: For so long, workers that were launched with the master are taken to be on their way.
_START_SECONDS = 120.0

log = logging.getLogger("fedloom")


class Master:
    def __init__(self, run: Run, sites: Sites, cancel: Cancel, launched: bool, on_line: Callable[[Line], None]) -> None:
        """`launched` says that the workers were started together with this master."""
        self.store = run
        self.sites = sites
        self.cancel = cancel
        self._job = run.job
        self._launched = launched
        if run.plan.chooses_lockstep:
            run.plan.chosen_width = run.progress.chosen_width
        self._loop = Loop(run, sites, cancel, on_line)
        sites.relay_under(run.plan)
        admission = Admission(
            run.program, run.model, run.roster, run.progress.name, self._tries_lockstep, self._invites, launched
        )
        self._reception = Reception(sites, cancel, admission.admit, self._open_session, launched)
        #: Whether the workers have come, so that training has begun.
        self.begun = False
        self.summary: dict[str, Any] | None = None
        #: A federation replaces these: whether round 1 has its workers, and what it adds to the status and the summary.
        self.is_complete: Callable[[Sequence[RemoteWorker]], bool] = self._has_its_count
        self.more_status: Callable[[], dict[str, Any]] = dict
        self.more_summary: Callable[[], dict[str, Any]] = self._latecomers
        self._reminded_at = time.monotonic()

    def _tries_lockstep(self) -> bool:
        return self.store.plan.awaits_trials or self.store.plan.has_chosen_lockstep

    def _invites(self, is_with_master: bool) -> bool:
        plan = self.store.plan
        return plan.relay.invites(is_with_master, bytes_of(plan.uploads(1)))

    def _open_session(self, worker: RemoteWorker, link: Link) -> MasterSession:
        assert worker.site is not None
        level = logging.DEBUG if self._reception.launching else logging.INFO
        log.log(level, "worker %s joined with %s", worker.name, counted(len(worker.site.ids), "client"))
        return MasterSession(worker, link, self.store.plan, self.store.states)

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

    def _has_its_count(self, workers: Sequence[RemoteWorker]) -> bool:
        wanted = max(1, self._job.cluster.workers - self._reception.retired_workers)
        if len(workers) < wanted and time.monotonic() - self._reminded_at >= _REMIND_SECONDS:
            log.info("waiting for workers: %d of %d have joined", len(workers), wanted)
            self._reminded_at = time.monotonic()
        return len(workers) >= wanted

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
        run.plan.reducer.release_memory()
        has_trained = self._loop.recorder.last_line.get("clients")
        if has_trained and not run.server._stepped and self._job.server.optimizer.name != "sgd":
            log.warning("server.optimizer had no effect, since the algorithm never calls server.step()")
        self._loop.checkpoint(wait=True)
        with self._loop.versions.newest.open() as model:
            run.save_model(model, run.folder.model)
        return run.write_summary(self.more_summary())

    def _latecomers(self) -> dict[str, Any]:
        """Each site is named by its first client."""
        names = [site.ids[0] for site in self.store.roster.left_waiting(max(1, self.store.progress.round))]
        if not names:
            return {}
        log.warning("the sites of %s came too late, and took no part. Count them in cluster.workers", some_of(names))
        return {"missing_sites": dict.fromkeys(names, "it came too late")}

    def _salvage(self, error: BaseException) -> None:
        """Keep the rounds that have counted."""
        was_stopped = isinstance(error, StoppedError | KeyboardInterrupt | Interrupted)
        self._loop.phase = "saving"
        self._reception.say_goodbye(Ending.LOST if was_stopped else Ending.FAILED, str(error))
        if not (self._loop.consistent and self.begun):
            return
        try:
            self._loop.checkpoint(wait=True)
        except FedloomError:
            if was_stopped:  # after a failure, the first error is the one to report
                raise

    def linger(self, seconds: float) -> None:
        """After `run`, wait for workers that are away to come back, so that they hear of the end."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(FedloomError):  # the run has finished, whatever comes now
            while self.sites.farewells < self._job.cluster.workers and time.monotonic() < deadline:
                self.cancel.wait()

    # For other threads

    def accept(self, channel: Channel) -> None:
        self._reception.accept(channel)

    def holds_folder(self) -> bool:
        """If it does not, the run ends, even while it waits."""
        try:
            self.store.folder.check()
        except FedloomError as error:
            self.cancel.set(error)
            return False
        return True

    def status(self) -> dict[str, Any]:
        fields = ("name", "pid", "phase", "client", "step", "loss")
        workers = [{key: getattr(worker, key) for key in fields} for worker in self.sites.workers]
        if self.store.plan.private:  # what a worker does would tell who was sampled
            workers = [worker | {"phase": "joined", "client": "", "step": 0, "loss": None} for worker in workers]
        last = self._loop.recorder.last_line
        waiting_for = self.sites.waiting_for[:1000]
        return {
            "phase": self._loop.phase,
            "round": self.store.progress.round,
            "rounds": self._job.rounds,
            "workers": workers,
            "waiting_for": waiting_for,
            "choices": list(self.store.plan.reducer.choices_while_waiting) if waiting_for else [],
            "metrics": {key: last[key] for key in SECTIONS if key in last},
            **self.more_status(),
        }
