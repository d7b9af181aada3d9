"""Handing out a round's work, and counting its results in a fixed order, whenever they arrive."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

from fedloom.master.pool import Member, Pool
from fedloom.master.work import Assignment, Delivery
from fedloom.text import some_of
from fedloom.transport.channel import Ending

_REMIND_SECONDS = 60.0

log = logging.getLogger("fedloom")


class Collector:
    def __init__(self, pool: Pool, timeout: float | None) -> None:
        self._pool, self._timeout = pool, timeout
        #: The clients of the current round that no connected worker holds.
        self.waiting_for: list[str] = []
        self._said_at = 0.0

    def collect(
        self, assignments: Sequence[Assignment], count: Callable[[Member, Delivery], bool], minimum: int = 0
    ) -> list[Assignment]:
        """Call `count` on each result in order, and give the work that the timeout left out.

        If `count` refuses a result, its worker is dismissed and the work is handed out again. A site
        that is known to be gone is not waited for, once `minimum` clients have answered.
        """
        for index, assignment in enumerate(assignments):
            assignment.index, assignment.due = index, index == 0
        deadline = time.monotonic() + self._timeout if self._timeout else None
        arrived: dict[Assignment, tuple[Member, Delivery]] = {}
        unanswered = set(assignments)
        open_by_site = Counter(assignment.site for assignment in assignments)
        answered = 0
        missing: set[Assignment] | None = None
        self._pool.post(assignments)
        try:
            self._say_who_is_missed(unanswered)
            for assignment in assignments:
                assignment.due = True
                while missing is None or assignment not in missing:
                    if assignment in arrived:
                        member, delivery = arrived[assignment]
                        counted = count(member, delivery)
                        arrived.pop(assignment)[1].release()
                        if counted:
                            break
                        log.warning("refused worker %s: its update is not finite", member.name)
                        member.dismiss(Ending.REFUSED, "its update is not finite")
                        answered -= len(assignment.clients)
                        open_by_site[assignment.site] += 1
                        unanswered.add(assignment)
                        if missing is None:
                            self._pool.post([assignment])
                        else:
                            missing.add(assignment)
                    elif missing is None and deadline and self._may_close(deadline, +open_by_site, answered >= minimum):
                        missing = set(self._pool.withdraw())
                    elif news := self._pool.wait(self._patience(None if missing is not None else deadline)):
                        done = news[1].assignment
                        arrived[done] = news
                        answered += len(done.clients)
                        open_by_site[done.site] -= 1
                        unanswered.discard(done)
                    else:
                        self._say_who_is_missed(unanswered)
        finally:
            self.waiting_for = []
            for _, delivery in arrived.values():
                delivery.release()
        return [assignment for assignment in assignments if assignment in (missing or ())]

    def _may_close(self, deadline: float, open_sites: Counter, enough: bool) -> bool:
        return time.monotonic() >= deadline or (enough and all(map(self._pool.is_gone, open_sites)))

    def _patience(self, deadline: float | None) -> float:
        return _REMIND_SECONDS if deadline is None else min(_REMIND_SECONDS, max(0, deadline - time.monotonic()))

    def _say_who_is_missed(self, unanswered: set[Assignment]) -> None:
        served = {member.site for member in self._pool.members()}
        orphans = [work for work in unanswered if work.site not in served and not self._pool.is_gone(work.site)]
        clients = sorted({client for work in orphans for client in work.clients or work.site.ids[:1]})
        if clients and (clients != self.waiting_for or time.monotonic() - self._said_at >= _REMIND_SECONDS):
            log.warning("round %d is waiting for a worker that holds %s", orphans[0].round, some_of(clients))
            self._said_at = time.monotonic()
        self.waiting_for = clients
