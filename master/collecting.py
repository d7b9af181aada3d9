"""Handing out a round's work, and counting its results in a fixed order, whenever they arrive."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence

from fedloom.master.pool import Member, Pool
from fedloom.master.work import Assignment, Delivery
from fedloom.system.text import some_of
from fedloom.transport.channel import Ending

_REMIND_SECONDS = 60.0

log = logging.getLogger("fedloom")


class Batch:
    """Work to be done. Once posted, each piece is open, has arrived, or has been left out."""

    def __init__(self, pool: Pool, work: Sequence[Assignment], minimum: int) -> None:
        self._pool, self.work = pool, work
        self._deadline = math.inf
        #: How many clients may be missing when the batch closes before its deadline.
        self._spare = sum(len(assignment.clients) for assignment in work) - minimum
        self._closed = False
        self.open: set[Assignment] = set()
        self.arrived: dict[Assignment, tuple[Member, Delivery]] = {}
        for index, assignment in enumerate(work):
            assignment.index, assignment.due = index, index == 0
        self._ahead = 0

    def post_ahead(self, count: int) -> None:
        """Let workers start on the first pieces before anyone collects them."""
        self._ahead = count
        self.post(self.work[:count])

    def begin(self, timeout: float | None) -> None:
        self._deadline = time.monotonic() + (timeout or math.inf)
        self.post(self.work[self._ahead :])

    def post(self, work: Sequence[Assignment]) -> None:
        if work and not self._closed:
            self.open.update(work)
            self._pool.post(work)

    def advance(self) -> bool:
        """Wait for a result, or close if it is time to. False if neither happened."""
        if not self._closed and self._may_close():
            self._closed = True
            self.open -= set(self._pool.withdraw())  # what stays open has been delivered already
            return True
        news = self._pool.wait(None if self._closed else self._deadline - time.monotonic())
        if news:
            self.open.remove(news[1].assignment)
            self.arrived[news[1].assignment] = news
        return news is not None

    def _may_close(self) -> bool:
        if self._deadline == math.inf:
            return False
        hopeless = all(assignment.site.gone for assignment in self.open)
        enough = hopeless and sum(len(assignment.clients) for assignment in self.open) <= self._spare
        return enough or time.monotonic() >= self._deadline


class Collector:
    def __init__(self, pool: Pool, timeout: float | None) -> None:
        self._pool, self._timeout = pool, timeout
        #: The clients of the current round that no connected worker holds.
        self.waiting_for: list[str] = []
        self._said_at = 0.0

    def batch(self, work: Sequence[Assignment], minimum: int = 0) -> Batch:
        """A site that is known to be gone is not waited for, once `minimum` clients have answered."""
        return Batch(self._pool, work, minimum)

    def collect(self, batch: Batch, count: Callable[[Member, Delivery], bool]) -> list[Assignment]:
        """Post the work, call `count` on each result in order, and give the work that the timeout left out.

        If `count` refuses a result, its worker is dismissed and the work is handed out again.
        """
        try:
            batch.begin(self._timeout)
            self._say_who_is_missed(batch.open)
            return [assignment for assignment in batch.work if not self._settle(batch, assignment, count)]
        finally:
            self.waiting_for = []
            for _, delivery in batch.arrived.values():
                delivery.release()

    def _settle(self, batch: Batch, assignment: Assignment, count: Callable[[Member, Delivery], bool]) -> bool:
        """Wait until the work has counted, or has been left out."""
        assignment.due = True
        while True:
            while assignment in batch.open:
                if not batch.advance():
                    self._say_who_is_missed(batch.open)
            if assignment not in batch.arrived:
                return False
            member, delivery = batch.arrived.pop(assignment)
            try:
                if count(member, delivery):
                    return True
            finally:
                delivery.release()
            log.warning("refused worker %s: its update is not finite", member.name)
            member.dismiss(Ending.REFUSED, "its update is not finite")
            batch.post([assignment])

    def _say_who_is_missed(self, unanswered: Iterable[Assignment]) -> None:
        served = {member.site for member in self._pool.members()}
        orphans = [work for work in unanswered if work.site not in served]
        clients = sorted({client for work in orphans for client in work.owners})
        news = clients != self.waiting_for or time.monotonic() - self._said_at >= _REMIND_SECONDS
        if news and not (self._timeout and all(work.site.gone for work in orphans)) and clients:
            log.warning("round %d is waiting for a worker that holds %s", orphans[0].round, some_of(clients))
            self._said_at = time.monotonic()
        self.waiting_for = clients
