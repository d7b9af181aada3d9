"""A master's life: attend to the workers that come, wait for enough of them, run the driver, save, and say goodbye."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from fedloom.errors import FedloomError, InputError, Interrupted, StoppedError, explain
from fedloom.evaluation.history import SECTIONS, Line
from fedloom.master.admission import Admission
from fedloom.master.buffered import Buffered
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.halt import Halt
from fedloom.master.membership import Retired, Worker
from fedloom.master.rounds import Rounds
from fedloom.master.secure_rounds import SecureRounds
from fedloom.master.session import Session
from fedloom.master.staging import Staging
from fedloom.master.store.run import Run
from fedloom.system.text import some_of
from fedloom.task import overrides
from fedloom.transport.channel import Channel, Disconnected, Ending, Faulty

_REMIND_SECONDS, _START_SECONDS, _PARTING_SECONDS = 60.0, 120.0, 2.0

log = logging.getLogger("fedloom")


class Master:
    def __init__(
        self, run: Run, dispatcher: Dispatcher, halt: Halt, launched: bool, on_line: Callable[[Line], None]
    ) -> None:
        """`launched` says that the workers were started with this master, so nobody will mend one that is refused."""
        self.store, self._job, self._launched = run, run.job, launched
        self.dispatcher, self.halt = dispatcher, halt
        self._admission = Admission(run.program, run.model, run.roster, run.progress.name)
        self._staging = Staging(run.folder.scratch)
        driver = Buffered if run.job.asynchronous else SecureRounds if run.job.secure else Rounds
        self._driver = driver(run, dispatcher, halt, on_line)
        self._sessions: set[threading.Thread] = set()
        #: Once training has begun, even a launched worker that cannot join no longer ends the run.
        self.begun = False
        self._retired_workers = 0
        self.summary: dict[str, Any] | None = None
        #: A gate may replace these: whether round 1 has its workers, and what it adds to the status and the summary.
        self.is_complete: Callable[[Sequence[Worker]], bool] = self._has_its_count
        self.more_status: Callable[[], dict[str, Any]] = dict
        self.more_summary: Callable[[], dict[str, Any]] = self._latecomers
        self._reminded_at = time.monotonic()

    def run(self) -> dict[str, Any]:
        """Train to the end, and give the run's summary. Workers are told how it ended."""
        job, progress = self._job, self.store.progress
        try:
            evaluates_on_workers = job.tests_on_workers() or overrides(self.store.task, "validation_data")
            if self._driver.goes_on() or (progress.unfinished is not None and evaluates_on_workers):
                self._gather()
            self._driver.train()
            self.summary = self._save()
        except BaseException as error:
            self._salvage(error)
            self.store.folder.check()  # the cause of whatever else went wrong
            raise
        finally:
            self._driver.phase = "ending"
        self._say_goodbye(Ending.FINISHED, "")
        return self.summary

    def _has_its_count(self, workers: Sequence[Worker]) -> bool:
        wanted = max(1, self._job.cluster.workers - self._retired_workers)
        if len(workers) < wanted and time.monotonic() - self._reminded_at >= _REMIND_SECONDS:
            log.info("waiting for workers: %d of %d have joined", len(workers), wanted)
            self._reminded_at = time.monotonic()
        return len(workers) >= wanted

    def _gather(self) -> None:
        """Wait for all workers, or on a resume for no more than the round needs."""
        minimum = self._job.round.min_clients or 1
        patient = not self.store.progress.round
        if patient:
            self.store.program.check_default_workers()
        began = time.monotonic()
        while not self.is_complete(workers := self.dispatcher.workers):
            held = sum(len(site.ids) for site in {worker.site for worker in workers} if site)
            # Workers that were launched with this master are on their way, and should not miss a round's timeout.
            coming = self._launched and time.monotonic() - began < _START_SECONDS
            if not patient and held >= minimum and not (coming and self._job.round.timeout):
                break
            self.halt.wait()
        self.halt.check()
        self.store.folder.check()
        if patient:
            self.store.roster.enter(1)
            self._check_cohort(len(self.store.roster.clients(1)))
        self.begun = True

    def _check_cohort(self, clients: int) -> None:
        cohort, minimum = self._job.cohort_size(clients), self._job.round.min_clients or 0
        for key in ("buffer", "concurrency"):
            if (count := getattr(self._job.asynchronous, key, 0) or 0) > clients:
                raise InputError(f"asynchronous.{key} is {count}, but the workers hold {clients} clients. Lower it.")
        if cohort > clients:
            raise InputError(
                f"clients_per_round is {cohort}, but the workers hold {clients} clients. "
                "Lower it, or give a fraction such as 0.5."
            )
        if minimum > cohort:
            raise InputError(f"round.min_clients is {minimum}, but a round has {cohort} clients. Lower it.")

    def _save(self) -> dict[str, Any]:
        run, self._driver.phase = self.store, "saving"
        self._staging.release_memory()
        run.pipeline.aggregator.memory.clear()
        if not (run.server._stepped or self._job.server.optimizer.name == "sgd") and self._driver.last_line.get(
            "clients"
        ):
            log.warning("server.optimizer had no effect, since the algorithm never calls server.step()")
        run.checkpoint(self.dispatcher.gone, wait=True)
        run.save_model(self._driver.version.tensors, run.folder.model)
        return run.write_summary(self.more_summary())

    def _latecomers(self) -> dict[str, Any]:
        """Each site is named by its first client."""
        names = [site.ids[0] for site in self.store.roster.left_waiting(max(1, self.store.progress.round))]
        if not names:
            return {}
        log.warning("the sites of %s came too late, and took no part. Count them in cluster.workers", some_of(names))
        return {"missing_sites": dict.fromkeys(names, "it came too late")}

    def _salvage(self, error: BaseException) -> None:
        stopped, self._driver.phase = isinstance(error, StoppedError | KeyboardInterrupt | Interrupted), "saving"
        self._say_goodbye(Ending.LOST if stopped else Ending.FAILED, str(error))
        if self._driver.consistent and self.begun:
            # After a failure, the first error is the one to report.
            with contextlib.suppress(*() if stopped else (FedloomError,)):
                self.store.checkpoint(self.dispatcher.gone, wait=True)

    def _say_goodbye(self, ending: Ending, text: str) -> None:
        self.dispatcher.dismiss_all(ending, text)
        deadline = time.monotonic() + _PARTING_SECONDS
        for session in list(self._sessions):
            session.join(max(0, deadline - time.monotonic()))

    def linger(self, seconds: float) -> None:
        """After `run`, wait for workers that are away to come back, so that they hear of the end."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(FedloomError):  # the run has finished, whatever comes now
            while self.dispatcher.farewells < self._job.cluster.workers and time.monotonic() < deadline:
                self.halt.wait()

    # For other threads

    def accept(self, channel: Channel) -> None:
        threading.Thread(target=self._attend, args=(Worker(channel),), name="fedloom-session", daemon=True).start()

    def _attend(self, worker: Worker) -> None:
        """A worker's thread, from its first message to its last. Nothing that it sends can reach further."""
        run, dispatcher, link = self.store, self.dispatcher, None
        self._sessions.add(threading.current_thread())
        try:
            orders = dispatcher.connect(worker)
            link = self._admission.admit(worker)
            assert worker.site is not None
            worker.phase, level = "idle", logging.DEBUG if self._launched and not self.begun else logging.INFO
            log.log(level, "worker %s joined with %d clients", worker.name, len(worker.site.ids))
            dispatcher.admit(worker)
            Session(worker, link, run.pipeline, self._staging, run.states).serve(orders, dispatcher)
        except Disconnected:
            worker.channel.close()
        except Retired as reason:
            log.warning("worker %s stays out, since its site has been retired", worker.name)
            self._retired_workers += 1
            dispatcher.dismiss(worker, Ending.FINISHED, str(reason))
        except Faulty as fault:
            self._refuse(worker, InputError(str(fault)))
        except Exception as error:
            (self._refuse if link is None else dispatcher.fail)(worker, explain(error, f"serving worker {worker.name}"))
        finally:
            if link is not None:
                link.release()
            self._sessions.discard(threading.current_thread())

    def _refuse(self, worker: Worker, error: FedloomError) -> None:
        if self._launched and not self.begun:
            apart = worker.channel.peer_host
            self.halt.set(type(error)(f"worker {worker.name} cannot join: {error}") if apart else error)
        else:
            log.warning("refused worker %s: %.4000s", worker.name, error)
        self.dispatcher.dismiss(worker, Ending.REFUSED, str(error))

    def holds_folder(self) -> bool:
        """If it does not, the run ends, even while it waits."""
        try:
            self.store.folder.check()
        except FedloomError as error:
            self.halt.set(error)
            return False
        return True

    def status(self) -> dict[str, Any]:
        fields = ("name", "pid", "phase", "client", "step", "loss")
        workers = [{key: getattr(worker, key) for key in fields} for worker in self.dispatcher.workers]
        if self._job.protects_clients():  # what a worker does would tell who was sampled
            workers = [worker | {"phase": "joined", "client": "", "step": 0, "loss": None} for worker in workers]
        last = self._driver.last_line
        return {
            "phase": self._driver.phase,
            "round": self.store.progress.round,
            "rounds": self._job.rounds,
            "workers": workers,
            "waiting_for": self.dispatcher.waiting_for[:1000],
            "metrics": {key: last[key] for key in SECTIONS if key in last},
            **self.more_status(),
        }
