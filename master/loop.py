"""The one loop. Each turn records the newest round, lets the next one start, adds up its updates and steps.

The schedule decides who trains on which version, the reducer how their updates become one, and `Sites` which worker
does what. Nothing of a round counts before `Run.commit`.
"""

import contextlib
import logging
import time
from collections.abc import Callable

from fedloom.aggregation.part import DELTA
from fedloom.aggregation.work import Sum
from fedloom.algorithm import Updates, replaces, update_buffers
from fedloom.errors import FedloomError, Finished, user_code
from fedloom.evaluation.history import Line
from fedloom.master.cancel import Cancel
from fedloom.master.progress_checks import check_progress
from fedloom.master.recording import Recorder
from fedloom.master.round_metrics import RoundMetrics, with_log
from fedloom.master.schedules.buffered import BufferedSchedule
from fedloom.master.schedules.buffered_sites import BufferedSitesSchedule
from fedloom.master.schedules.schedule import Schedule
from fedloom.master.schedules.synchronous import SynchronousSchedule
from fedloom.master.sites import RoundAbandoned, Sites
from fedloom.master.stepping import StreamedStep, can_stream
from fedloom.master.store.run import Run
from fedloom.master.versions import Versions
from fedloom.model.seeding import derive, seed_all
from fedloom.system.fault_points import fault_point
from fedloom.transport.channel import Ending

log = logging.getLogger("fedloom")


class Loop:
    def __init__(self, run: Run, sites: Sites, cancel: Cancel, on_line: Callable[[Line], None]) -> None:
        self._run = run
        self._plan = run.plan
        self._sites = sites
        self._cancel = cancel
        self._schedule: Schedule
        if run.plan.buffering:
            buffered = BufferedSchedule if run.plan.reducer.sees_clients else BufferedSitesSchedule
            self._schedule = buffered(run, sites, run.plan.buffering)
        else:
            self._schedule = SynchronousSchedule(run, sites)
        self._metrics = RoundMetrics(run.plan, run.metrics)
        self.versions = Versions(run.plan, run.server)
        self.recorder = Recorder(run, sites, cancel, on_line)
        self.phase = "waiting for workers"
        #: False while the model and the clients' state are between two rounds, and must not be checkpointed.
        self.consistent = True
        #: The roster that the newest version was made for.
        self._clients: list[str] | None = None
        #: Whether the next round has been started, and the error that this gave.
        self._next_has_started = False
        self._start_error: BaseException | None = None
        #: The newest round's step, if it was streamed. It may still be running.
        self._step: StreamedStep | None = None

    def goes_on(self) -> bool:
        return self._run.progress.round < self._run.job.rounds and not self._run.monitor.reason

    def run(self) -> None:
        """Train until `rounds` is reached, or a rule under `stop` holds."""
        self.recorder.start_timing()
        while True:
            self._retire_sites()
            try:
                self._schedule.rewind()
                self._publish()
                self._loop()
                return
            except RoundAbandoned:  # a site is leaving, or a client hangs
                if not self.consistent:
                    raise FedloomError("a site was retired during the algorithm's update. Run the job again.") from None
            except Finished as reason:
                self._run.monitor.reason = str(reason)
                return
            finally:
                self._schedule.withdraw()

    def _loop(self) -> None:
        run = self._run
        recorder = self.recorder
        self._next_has_started = False
        while True:
            # The newest round has yet to be recorded. In a new run that is the starting model's evaluation.
            if run.progress.unfinished is not None:
                self.phase = "evaluating"
                recorder.evaluate_on_workers(self.versions.newest)
                if recorder.master_will_test:
                    self._start_ahead()  # the workers train while the master tests
                recorder.evaluate_on_master()
                self._start_ahead()  # or at least while it writes
                recorder.record()
                if 0 < run.progress.round < run.job.rounds and run.checkpoints.due(run.progress.round):
                    self.checkpoint()
            if not self.goes_on():
                return

            self._cancel.check()
            self.phase = "training"
            round = run.progress.round + 1
            with user_code(f"the algorithm, in round {round},"):
                self._start(round)
                requests = self._schedule.settle()
                total = self._plan.reducer.collect(round, requests, self._sites)
                self._schedule.check(total)
                self._step_and_commit(round, total)
            self._publish()

    def _start_ahead(self) -> None:
        """Start the next round before the run gets there. Nothing of it counts, or fails, unless the run does."""
        # A worker in this process shares its random streams with the master, so the two must take turns.
        may_overlap = self._run.job.cluster.workers > 0 and not self._cancel.error
        if self._next_has_started or not (may_overlap and self.goes_on()) or self.recorder.is_last:
            return
        self.recorder.note_lost_workers()
        round = self._run.progress.round + 1
        self._next_has_started = True
        self._start_error = None
        try:
            with user_code(f"the algorithm, in round {round},"):
                self._plan_round(round)
        except (Exception, RoundAbandoned) as error:
            self._start_error = error

    def _start(self, round: int) -> None:
        if not self._next_has_started:
            self._plan_round(round)
        elif self._start_error:
            raise self._start_error
        self._next_has_started = False

    def _plan_round(self, round: int) -> None:
        if self._plan.budgets.exhausted(self._run.server.state):
            raise Finished("privacy budget")
        self._let_sites_in(round)
        self._schedule.start(round, self.versions.newest)

    def _step_and_commit(self, round: int, total: Sum) -> None:
        run = self._run
        plan = self._plan
        server = run.server
        line = self._metrics.line(round, total)
        self._schedule.describe(line)
        check_progress(round, total, run)
        run.note_sizes(total.sizes)
        began = time.monotonic()
        if plan.private:  # the reducer is about to write down what the round spends
            run.folder.check()
        self._finish_step()
        run.checkpoints.snapshot.detach()  # its writer may still be reading the state
        mean = plan.reducer.mean_in_chunks() if total.clients and can_stream(plan, server) else None
        updates = Updates(total.clients, mean.others) if mean else plan.reducer.updates(total, server)

        # Up to here, a failure has changed nothing.
        self.consistent = False
        self.versions.close_newest()
        if updates is None:
            line["updated"] = False
            log.warning("too few clients count in round %d, so the model stays as it was", round)
        elif mean:
            self._step = StreamedStep(server.state[DELTA], mean.chunks)
            plan.optimizer_state.update(server, updates.tensors)
            update_buffers(server, updates)
        else:
            if replaces(plan.algorithm, "update"):  # the usual step draws nothing
                seed_all(derive(run.job.seed, "update", round))
            plan.optimizer_state.update(server, updates.tensors)
            with plan.download.stepping(server) if plan.download else contextlib.nullcontext():
                plan.algorithm.update(server, updates)
        plan.budgets.note(total, server.state, line)
        line["time"]["aggregation"] = time.monotonic() - began
        run.commit(round, total.states, with_log(line, server.log))
        fault_point("committing", round=round)
        self._schedule.commit()
        self.consistent = True

        if plan.reducer.checkpoints_each_round:
            self.checkpoint()
        elif self._schedule.needs_checkpoint():
            self.checkpoint(wait=True)

    def _finish_step(self) -> None:
        if self._step:
            self._step.wait()
            self._step = None

    def _publish(self) -> None:
        server = self._run.server
        roster = self._run.roster
        server.round = self._run.progress.round + 1
        server.log = {}
        clients = roster.clients(server.round)
        server.clients = clients
        if clients is not self._clients:
            self._run.checkpoints.snapshot.detach()
            self._run.recount(clients_left=roster.replaces_clients(server.round))
        self.versions.publish(self._step)
        self._clients = clients

    def checkpoint(self, wait: bool = False) -> None:
        self._finish_step()
        self._run.checkpoint(self._sites.gone, self._schedule.unsynced_files(), wait)

    # Changes of the roster, between two rounds

    def _let_sites_in(self, round: int) -> None:
        roster = self._run.roster
        if roster.leaving():
            raise RoundAbandoned
        self._run.folder.check()
        entering = roster.enter(round)
        if roster.clients(round) is not self._clients:
            self._publish()  # a broadcast may depend on the roster
        line = self._run.server.log
        if entering and round > 1:
            line["new_clients"] = sum(len(site.ids) for site in entering)
            log.info("%d new clients enter at round %d", line["new_clients"], round)
        if retired := sum(clients for until, clients, _ in roster.retired if until == round):
            line["retired_clients"] = retired

    def _retire_sites(self) -> None:
        roster = self._run.roster
        leaving = roster.leaving()
        if not leaving:
            return
        self.checkpoint(wait=True)  # no earlier round could run again without them
        roster.retire(leaving, self._run.progress.round + 1)
        for worker in self._sites.workers:
            if worker.site in leaving:
                self._sites.dismiss(worker, Ending.FINISHED, "its site has been retired")
