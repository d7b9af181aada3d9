"""All sites, as the rest of the master asks them for work, whichever workers come and go meanwhile.

This is the dispatcher's shell. It has the lock, the clock and the log, and it carries out the dispatcher's actions. The
loop and each worker's session call it on their own threads, and no other lock is taken under its lock.
"""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from fedloom.aggregation.staging import Staged
from fedloom.aggregation.work import Request, Result, Work
from fedloom.errors import FedloomError
from fedloom.master.cancel import Cancel
from fedloom.master.dispatcher import Action, Assign, Batch, Discard, Dispatcher, Fail, Recall, Suspend, Warn
from fedloom.master.membership import RemoteWorker
from fedloom.master.relay.planner import Gather
from fedloom.master.relay.routes import BrokenLink, RelayedDownload
from fedloom.plan import Plan
from fedloom.system.fault_points import fault_point
from fedloom.system.text import some_of
from fedloom.transport.channel import Ending

_REMIND_SECONDS = 60.0

Found = TypeVar("Found")
#: The queue from which a session takes its worker's next batch. None says that it is disconnected.
Batches = queue.SimpleQueue[Batch | Gather | None]
log = logging.getLogger("fedloom")


class RoundAbandoned(BaseException):
    """The open round must start again, and nothing of it has counted.

    It may pass through an algorithm's code, which must not catch it.
    """


class Sites:
    def __init__(
        self,
        cancel: Cancel,
        on_lost: Callable[[int], None] = lambda pid: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`on_lost` is told the process id of each worker that is lost, or too late."""
        self._cancel = cancel
        self._on_lost = on_lost
        self._clock = clock
        self._lock = threading.Lock()
        self._dispatcher = Dispatcher()
        self._batches: dict[RemoteWorker, Batches] = {}
        #: The workers whose end was asked for, by themselves or by the master.
        self._excused: set[RemoteWorker] = set()
        self._farewell: tuple[Ending, str] | None = None
        self._reminded_at: float | None = None
        #: Asked now and then during a wait. If it gives anything, the wait ends with `RoundAbandoned`.
        self.must_abandon: Callable[[], object] = tuple
        #: False where nobody may learn who was sampled. A site that is missed is then known by its first client.
        self.names_clients = True
        #: Logs which clients a round waits for, when that changes and then now and again. It runs under the lock.
        self.say_missed: Callable[[int, Sequence[str], bool], None] = _say_missed

        # Any thread, and a signal's handler, may read these without the lock. Each is replaced whole.
        self.workers: tuple[RemoteWorker, ...] = ()
        self.connected = 0
        #: How many workers have heard of the run's end.
        self.farewells = 0
        #: The clients with open work that no connected worker holds.
        self.waiting_for: list[str] = []
        self._lost: queue.SimpleQueue[str] = queue.SimpleQueue()

    def relay_under(self, plan: Plan) -> None:
        """Call it before a worker that relays is admitted."""
        self._dispatcher.relay.open(plan)

    # For the loop and the reducer

    def collect(
        self, request: Request, count: Callable[[Result], bool], early: Callable[[Result], None] | None = None
    ) -> list[Work]:
        """Start the request's clock, call `count` on each result in order, and give the work that came too late.

        If `count` refuses a result, its worker is dismissed and the work is handed out again. `early` may be shown a
        result with an upload before its turn, once.
        """
        shown: set[Result] = set()

        def wait_for(work: Work) -> None:
            def find() -> Result | bool | None:
                if self._dispatcher.is_answered(request, work):
                    return True
                ahead = self._dispatcher.peek(request) if early else []
                return next((result for result in ahead if result.upload and result not in shown), None)

            while isinstance(found := self._wait(find), Result) and early:
                shown.add(found)
                early(found)

        try:
            self.start(request, timed=True)
            return [work for work in request.work if not self._count(request, work, wait_for, count)]
        finally:
            self.withdraw(request)

    def start(self, request: Request, allowance: float = math.inf, timed: bool = False) -> None:
        """Let workers begin before `collect` is called, on as much as makes so many uploads."""
        fault_point("posting", round=max((work.round for work in request.work), default=0))
        with self._event() as dispatcher:
            dispatcher.start(request, allowance)
            if timed:
                dispatcher.start_clock(request, self._clock())

    def withdraw(self, request: Request) -> None:
        with self._event() as dispatcher:
            dispatcher.withdraw(request)

    def wait_for_any(self, requests: Collection[Request]) -> tuple[Request, bool]:
        """Of started requests for one piece each: the first that has ended, and whether it did so with a result."""

        def find() -> tuple[Request, bool] | None:
            for request in requests:
                if self._dispatcher.is_answered(request, request.work[0]):
                    return request, self._dispatcher.has_result(request, request.work[0])
            return None

        return self._wait(find)

    def overdue(self, kind: int) -> dict[str, int]:
        """The clients that may hang in this kind of work, and how often they have seemed to."""
        with self._lock:
            return self._dispatcher.retries.overdue(kind)

    @property
    def gone(self) -> frozenset[str]:
        """The digests of the sites that missed a time limit, and have sent no worker since."""
        return self._dispatcher.gone

    def count_as_gone(self, digests: Collection[str]) -> None:
        with self._event() as dispatcher:
            dispatcher.gone = frozenset(digests)

    def take_lost(self) -> list[str]:
        """The names of the workers that were lost since the last call."""
        return [self._lost.get() for _ in range(self._lost.qsize())]

    def dismiss_all(self, ending: Ending, text: str) -> None:
        """This holds for those that come later too."""
        with self._lock:
            self._farewell = (ending, text)
            workers = list(self._batches)
        for worker in workers:
            self.dismiss(worker, ending, text)

    def _count(
        self, request: Request, work: Work, wait_for: Callable[[Work], None], count: Callable[[Result], bool]
    ) -> bool:
        """Wait until the work has counted, or has been left out."""
        while True:
            wait_for(work)
            with self._lock:
                result = self._dispatcher.take(request, work)
            if result is None:
                return False
            try:
                if count(result):
                    return True
            finally:
                result.release()
            with self._lock:
                culprit = self._dispatcher.refuse(request, work)
                if culprit:
                    self._dispatcher.remove(culprit, crashed=False)
            if culprit:
                log.warning("refused worker %s: its update is not finite", culprit.name)
                self.dismiss(culprit, Ending.REFUSED, "its update is not finite")
            self._advance()

    def _wait(self, find: Callable[[], Found | None]) -> Found:
        """Until `find` gives something. Meanwhile this thread keeps the time limits."""
        while True:
            self._cancel.check()
            with self._lock:
                found = find()
                deadline = self._dispatcher.next_deadline
            if found:
                return found
            if not self._cancel.wait(deadline - self._clock()):
                if self.must_abandon():
                    raise RoundAbandoned
                self._advance()

    # For sessions

    def connect(self, worker: RemoteWorker) -> Batches:
        batches = Batches()
        with self._event():
            self._batches[worker] = batches
            farewell = self._farewell
        worker.channel.on_close(lambda: self._disconnect(worker))
        if farewell:
            self.dismiss(worker, *farewell)
        return batches

    def admit(self, worker: RemoteWorker) -> None:
        with self._event() as dispatcher:
            if worker in self._batches:
                dispatcher.admit(worker)
        self._cancel.wake()

    def deliver(self, worker: RemoteWorker, results: Sequence[Result]) -> None:
        with self._event() as dispatcher:
            dispatcher.deliver(worker, results)
        self._cancel.wake()

    def note_download(self, download: RelayedDownload, outcome: float | BrokenLink) -> None:
        with self._event() as dispatcher:
            dispatcher.note_download(download, outcome, self._clock())

    def deliver_sum(self, gather: Gather, outcome: Staged | BrokenLink) -> None:
        with self._event() as dispatcher:
            dispatcher.deliver_sum(gather, outcome, self._clock())
        self._cancel.wake()

    def dismiss(self, worker: RemoteWorker, ending: Ending, text: str) -> None:
        with self._lock:
            if worker in self._batches:
                self._excused.add(worker)
        worker.channel.close(ending, text)

    def fail(self, worker: RemoteWorker, error: FedloomError) -> None:
        """End the run, unless the worker's work has been taken back."""
        with self._lock:
            counts = worker in self._batches and worker not in self._excused
        if counts:
            self._cancel.set(error)

    def _disconnect(self, worker: RemoteWorker) -> None:
        with self._event() as dispatcher:
            batches = self._batches.pop(worker)
            crashed = worker not in self._excused and not worker.channel.left
            self._excused.discard(worker)
            if self._farewell:
                self.farewells += 1
            if crashed:
                held = dispatcher.held_by(worker)
                round = held[0].round if held else 0
                when = f" in round {round}" if round else ""
                log.warning("lost worker %s while %s%s", worker.name, worker.phase, when)
            if crashed and worker in dispatcher.workers:
                self._lost.put(worker.name)
            dispatcher.remove(worker, crashed)
        batches.put(None)
        if crashed:
            self._on_lost(worker.pid)
        elif worker.channel.left:
            log.info("worker %s left", worker.name)
        self._cancel.wake()

    # The dispatcher's events and actions

    def _advance(self) -> None:
        with self._event():
            pass

    @contextmanager
    def _event(self) -> Iterator[Dispatcher]:
        """Gives the dispatcher under the lock, and then does what follows from the block."""
        with self._lock:
            yield self._dispatcher
            actions = self._dispatcher.advance(self._clock())
            for action in actions:
                if isinstance(action, Assign):
                    self._batches[action.worker].put(action.batch)
                elif isinstance(action, Recall):
                    self._excused.add(action.worker)
            self.workers = tuple(self._dispatcher.workers)
            self.connected = len(self._batches)
            self._say_who_is_missed()
        for action in actions:
            self._act(action)

    def _act(self, action: Action) -> None:
        """These may take other locks, or lead to further events."""
        match action:
            case Discard(result):
                result.release()
            case Recall(worker):
                worker.channel.close(Ending.LOST, "the round closed without this worker")
                self._on_lost(worker.pid)
            case Suspend(worker):
                log.warning("worker %s fails where others do not, so it gets no more work. Check its data", worker.name)
            case Warn(text):
                log.warning("%s", text)
            case Fail(error):
                self._cancel.set(error)

    def _say_who_is_missed(self) -> None:
        orphans = self._dispatcher.orphans()
        if not orphans:
            self.waiting_for = []
            return
        present = {worker.site for worker in self.workers}
        missed: set[str] = set()
        is_awaited = False
        for request, work in orphans:
            missed.update(work.owners if self.names_clients else work.site.ids[:1])
            has_enough = request.patience is not None and len(present) >= request.enough_sites
            is_awaited |= not ((request.timeout or has_enough) and work.site.digest in self.gone)
        clients = sorted(missed)
        now = self._clock()
        is_news = clients != self.waiting_for
        self.waiting_for = clients
        if not is_awaited:
            return
        if is_news or self._reminded_at is None or now - self._reminded_at >= _REMIND_SECONDS:
            _, work = orphans[0]
            is_reminder = not is_news and self._reminded_at is not None
            self.say_missed(work.round, clients, is_reminder)
            self._reminded_at = now


def _say_missed(round: int, clients: Sequence[str], is_reminder: bool) -> None:
    log.warning("round %d is waiting for a worker that holds %s", round, some_of(clients))
    if is_reminder:
        log.warning("if that site is gone for good, `fedloom retire RUN CLIENT` lets the run go on without it")
