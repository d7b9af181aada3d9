"""The workers that are connected, and the work that waits for them."""

import contextlib
import heapq
import logging
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fedloom.errors import FedloomError, StoppedError
from fedloom.master.blame import blame
from fedloom.master.roster import Site
from fedloom.master.work import Assignment, Delivery
from fedloom.transport.channel import Channel, Ending

#: Python runs a signal's handler only when the main thread wakes, and another thread may take the signal.
_NAP_SECONDS = 0.5

log = logging.getLogger("fedloom")


@dataclass(eq=False)
class Member:
    channel: Channel
    name: str = "(unnamed)"
    pid: int = 0
    site: Site | None = None
    validates: bool = False
    sharded: bool = False
    assignments: list[Assignment] = field(default_factory=list)
    phase: str = "joining"
    client: str = ""
    step: int = 0
    loss: float | None = None
    #: Whether its end was asked for, by itself or by the master.
    excused: bool = False
    #: Whether a round closed while it was at work.
    late: bool = False

    def dismiss(self, ending: Ending, text: str = "") -> None:
        self.excused = True
        self.channel.close(ending, text)


class Pool:
    """Workers' threads call the first half of the methods, and the master's main thread the second."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._connected: list[Member] = []
        self._waiting: dict[Site, list[tuple[int, int, Assignment]]] = defaultdict(list)
        self._news: queue.SimpleQueue[tuple[Member, Delivery] | None] = queue.SimpleQueue()
        self._error: FedloomError | None = None
        self._stop: StoppedError | None = None
        self._farewell: tuple[Ending, str] | None = None
        self._told = 0
        #: What any worker so far has announced. A death must not change where a round is evaluated.
        self.sharded = self.validates = False
        self._lost: list[str] = []

    def connect(self, member: Member) -> None:
        with self._changed:
            self._connected.append(member)
            farewell = self._farewell
        member.channel.on_close(lambda: self._disconnect(member))
        if farewell:
            member.dismiss(*farewell)

    def admit(self, member: Member) -> None:
        assert member.site is not None
        with self._changed:
            if not member.channel.closed:
                member.phase, member.site.admitted, member.site.gone = "idle", True, False
                self.sharded |= member.sharded
                self.validates |= member.validates
        self._news.put(None)

    def _disconnect(self, member: Member) -> None:
        with self._changed:
            self._connected.remove(member)
            self._told += self._farewell is not None
            held, member.assignments = member.assignments, []
            if member.channel.left:
                member.excused = True
                log.info("worker %s left", member.name)
            if not member.excused:
                at = f" in round {held[0].round}" if held else ""
                log.warning("lost worker %s while %s%s", member.name, member.phase, at)
                if member.phase != "joining":
                    self._lost.append(member.name)
            for assignment in held:
                if not member.excused and (error := blame(assignment, member.phase, member.client)):
                    self.abort(error)
                self._push(assignment)
            self._changed.notify_all()
        self._news.put(None)

    def _push(self, assignment: Assignment) -> None:
        heapq.heappush(self._waiting[assignment.site], (assignment.index, id(assignment), assignment))

    def take(self, member: Member, limit: Callable[[Assignment], int]) -> list[Assignment]:
        """Wait for the earliest work at the member's site. Empty once it is disconnected.

        It gets up to `limit` pieces, and fewer as the work runs out, so that workers end together.
        """
        assert member.site is not None
        with self._changed:
            waiting = self._waiting[member.site]
            self._changed.wait_for(lambda: member.channel.closed or waiting)
            if member.channel.closed:
                return []
            taken = [heapq.heappop(waiting)[2]]
            if waiting and not taken[0].suspect and (most := limit(taken[0])) > 1:
                replicas = sum(other.site is member.site for other in self._connected)
                share = min(most, (len(waiting) + 1) / (2 * replicas))
                while len(taken) < share and not waiting[0][2].suspect and waiting[0][2].kind == taken[0].kind:
                    taken.append(heapq.heappop(waiting)[2])
            member.assignments, member.phase = taken, "downloading"
            return taken

    def deliver(self, member: Member, deliveries: Sequence[Delivery]) -> None:
        """Hand in results, unless their work has been taken back: then they can never count twice."""
        with self._changed:
            if member.assignments:
                member.assignments, member.phase = [], "idle"
                member.client, member.step, member.loss = "", 0, None
                for delivery in deliveries:
                    self._news.put((member, delivery))
                return
        for delivery in deliveries:
            delivery.release()

    def abort(self, error: FedloomError) -> None:
        """End the run. Safe in a signal handler."""
        self._error = self._error or error
        if isinstance(error, StoppedError):
            self._stop = error
        self._news.put(None)

    @property
    def aborted(self) -> bool:
        return self._error is not None

    def raise_if_aborted(self) -> None:
        if self._error:
            raise self._error

    def raise_if_stopped(self) -> None:
        """For work that must end whatever happens in the next round meanwhile."""
        if self._stop:
            raise self._stop

    def wait(self, timeout: float | None) -> tuple[Member, Delivery] | None:
        """The next result, or None after a change of members or at most `timeout`."""
        self.raise_if_aborted()
        with contextlib.suppress(queue.Empty):
            return self._news.get(timeout=_NAP_SECONDS if timeout is None else max(0, min(timeout, _NAP_SECONDS)))
        return None

    def post(self, assignments: Iterable[Assignment]) -> None:
        with self._changed:
            for assignment in assignments:
                self._push(assignment)
            self._changed.notify_all()

    def drop_waiting(self) -> None:
        with self._changed:
            for waiting in self._waiting.values():
                waiting.clear()

    def withdraw(self) -> list[Assignment]:
        """Take back all work that has not been delivered. Workers that are still at it must reconnect."""
        with self._changed:
            withdrawn = [entry[2] for waiting in self._waiting.values() for entry in waiting]
            self.drop_waiting()
            busy = [member for member in self._connected if member.assignments]
            for member in busy:
                withdrawn += member.assignments
                member.assignments, member.late = [], True
            present = {member.site for member in self.members() if not member.late}
            for assignment in withdrawn:
                assignment.site.gone = assignment.site not in present
        for member in busy:
            member.dismiss(Ending.LOST, "the round closed without this worker")
        return withdrawn

    def take_lost(self) -> list[str]:
        """The names of the workers that were lost since the last call."""
        with self._changed:
            lost, self._lost = self._lost, []
        return lost

    def connected(self) -> list[Member]:
        with self._changed:
            return list(self._connected)

    def members(self) -> list[Member]:
        return [member for member in self.connected() if member.phase != "joining"]

    def serves(self, site: Site) -> bool:
        return any(member.site is site for member in self.connected())

    def close(self, ending: Ending, text: str) -> None:
        """Dismiss every worker, and those that come later."""
        with self._changed:
            self._farewell = (ending, text)
        for member in self.connected():
            member.dismiss(ending, text)
        while not self._news.empty():
            if news := self._news.get():
                news[1].release()

    def await_farewells(self, workers: int, timeout: float) -> None:
        """After `close`, wait until this many workers have been told."""
        with self._changed:
            self._changed.wait_for(lambda: self._told >= workers, timeout)
