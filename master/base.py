"""What a master does whether it trains or analyses: it takes in workers, tells its status, and says goodbye."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from fedloom.errors import FedloomError, Interrupted, StoppedError
from fedloom.master.admission import Admission
from fedloom.master.cancel import Cancel
from fedloom.master.membership import RemoteWorker
from fedloom.master.reception import Reception
from fedloom.master.session import MasterSession
from fedloom.master.sites import Sites
from fedloom.master.store.analysis import AnalysisRun
from fedloom.master.store.run import Run
from fedloom.system.text import counted, some_of
from fedloom.transport.channel import Channel, Ending
from fedloom.transport.link import Link

_REMIND_SECONDS = 60.0

Store = TypeVar("Store", bound=Run | AnalysisRun, covariant=True)

log = logging.getLogger("fedloom")


def ending_for(error: BaseException) -> Ending:
    """The workers of a run that was only stopped wait for its next master."""
    return Ending.LOST if isinstance(error, StoppedError | KeyboardInterrupt | Interrupted) else Ending.FAILED


class BaseMaster(ABC, Generic[Store]):
    def __init__(self, run: Store, sites: Sites, cancel: Cancel, launched: bool, admission: Admission) -> None:
        """`launched` says that the workers were started together with this master."""
        self.store = run
        self.sites = sites
        self.cancel = cancel
        self._job = run.job
        self._launched = launched
        self._reception = Reception(sites, cancel, admission.admit, self._open_session, launched)
        #: Whether the workers have come, so that the work has begun.
        self.begun = False
        self.summary: dict[str, Any] | None = None
        #: A federation replaces these: whether round 1 has its workers, and what it adds to the status and the summary.
        self.is_complete: Callable[[Sequence[RemoteWorker]], bool] = self._has_its_count
        self.more_status: Callable[[], dict[str, Any]] = dict
        self.more_summary: Callable[[], dict[str, Any]] = self._latecomers
        self._reminded_at = time.monotonic()

    @abstractmethod
    def run(self) -> dict[str, Any]:
        """Go on to the end, and give the run's summary. Workers are told how it ended."""

    def _open_session(self, worker: RemoteWorker, link: Link) -> MasterSession:
        assert worker.site is not None
        level = logging.DEBUG if self._reception.launching else logging.INFO
        if not self._job.rounds and worker.site.party:  # such a site may announce all its clients as one
            log.log(level, "the site %s has joined", worker.site_name)
        else:
            log.log(level, "worker %s joined with %s", worker.name, counted(len(worker.site.ids), "client"))
        return MasterSession(worker, link, self.store.plan, self.store.states)

    def _has_its_count(self, workers: Sequence[RemoteWorker]) -> bool:
        wanted = max(1, self._job.cluster.workers - self._reception.retired_workers)
        if len(workers) < wanted and time.monotonic() - self._reminded_at >= _REMIND_SECONDS:
            log.info("waiting for workers: %d of %d have joined", len(workers), wanted)
            self._reminded_at = time.monotonic()
        return len(workers) >= wanted

    def _latecomers(self) -> dict[str, Any]:
        """Each site is named by its first client."""
        names = [site.ids[0] for site in self.store.roster.left_waiting(max(1, self.store.progress.round))]
        if not names:
            return {}
        log.warning("the sites of %s came too late, and took no part. Count them in cluster.workers", some_of(names))
        return {"missing_sites": dict.fromkeys(names, "it came too late")}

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

    @abstractmethod
    def status(self) -> dict[str, Any]:
        """What `fedloom status` shows."""

    def _status(self, phase: str, rounds: int, metrics: dict[str, Any]) -> dict[str, Any]:
        fields = ("name", "pid", "phase", "client", "step", "loss")
        workers = [{key: getattr(worker, key) for key in fields} for worker in self.sites.workers]
        if self.store.plan.private:  # what a worker does would tell who was sampled
            workers = [worker | {"phase": "joined", "client": "", "step": 0, "loss": None} for worker in workers]
        waiting_for = self.sites.waiting_for[:1000]
        return {
            "phase": phase,
            "round": self.store.progress.round,
            "rounds": rounds,
            "workers": workers,
            "waiting_for": waiting_for,
            "choices": list(self.store.plan.reducer.choices_while_waiting) if waiting_for else [],
            "metrics": metrics,
            **self.more_status(),
        }


#: For code that serves a master of either kind.
AnyMaster = BaseMaster[Run | AnalysisRun]
