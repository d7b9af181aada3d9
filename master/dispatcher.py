"""The dispatcher: it takes work for a site and gives back its result, whichever workers come and go meanwhile.

One thread owns its state. Other threads send it events, and read only what it publishes.
"""

import contextlib
import functools
import heapq
import itertools
import logging
import math
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, NamedTuple, ParamSpec

from fedloom.errors import FedloomError, explain
from fedloom.master import blame
from fedloom.master.halt import Halt
from fedloom.master.membership import Worker
from fedloom.master.store.sites import Site
from fedloom.master.work import Request, Result, Work
from fedloom.system.fault_points import fault_point
from fedloom.system.text import some_of
from fedloom.transport.channel import Ending

#: Limits of a bundle of work: what a lost worker costs, and what a worker holds until it uploads.
_BUNDLE_SECONDS, _BUNDLE_BYTES = 0.5, 4 << 20
#: Groups that a worker adds up need no memory, and save whole uploads, so a lost worker may cost more.
_MERGED_SECONDS = 60.0
#: Over a shorter time, a worker may seem slow by chance.
_NOISE_SECONDS = 2.0
_REMIND_SECONDS = 60.0
#: Added to a request's number, to put it behind all others.
_BACKGROUND = 1 << 60

Arguments = ParamSpec("Arguments")
#: A worker's next bundle. An empty one says that it is disconnected.
Orders = queue.SimpleQueue[list[Work]]
log = logging.getLogger("fedloom")


class Obsolete(BaseException):
    """The driver has given up a request. It passes through an algorithm's code, which must not catch it."""


class _Ticket(NamedTuple):
    """Earlier requests go first, and in each the earlier work."""

    number: int
    place: int
    request: Request

    @property
    def work(self) -> Work:
        return self.request.work[self.place]


@dataclass
class _Open:
    """What is known of a request that has not been answered in full."""

    number: int
    unanswered: set[Work]
    #: How much of it has gone out, and when its time is up once all has.
    posted: int = 0
    deadline: float = math.inf


@dataclass
class _Replica:
    """What is known of a connected worker."""

    orders: Orders
    admitted: bool = False
    held: list[_Ticket] = field(default_factory=list)
    #: By kind of work: the seconds that one piece took, the last time.
    pace: dict[int, float] = field(default_factory=dict)
    #: Whether its end was asked for, by itself or by the master.
    excused: bool = False
    #: Whether any client has run on it, and how often in a row it has failed where another did not.
    proven: bool = False
    strikes: int = 0


def _event(method: Callable[Concatenate["Dispatcher", Arguments], None]) -> Callable[..., None]:
    """A call returns at once. The dispatcher's thread runs the calls in the order in which they were made."""

    @functools.wraps(method)
    def send(self: "Dispatcher", /, *given: Arguments.args, **named: Arguments.kwargs) -> None:
        self._events.put(functools.partial(method, self, *given, **named))

    return send


class Dispatcher:
    def __init__(self, halt: Halt, on_lost: Callable[[int], None]) -> None:
        """`on_lost` is told the process id of each worker that is lost, or too late."""
        self._halt, self._on_lost = halt, on_lost
        self._events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._connected: dict[Worker, _Replica] = {}
        self._waiting: dict[Site | None, list[_Ticket]] = defaultdict(list)
        #: Work that has raised on some workers, and waits for another.
        self._retries: list[_Ticket] = []
        self._served: Counter[Site | None] = Counter()
        self._open: dict[Request, _Open] = {}
        self._numbers, self._said_at = itertools.count(), 0.0
        self._farewell: tuple[Ending, str] | None = None
        #: False where nobody may learn who was sampled. A site that is missed is then known by its first client.
        self.names_clients = True
        # Published for other threads. Each value is replaced whole, and never changed.
        self.workers: tuple[Worker, ...] = ()
        self.connected = self.farewells = 0
        #: The clients with open work that no connected worker holds.
        self.waiting_for: list[str] = []
        #: The digests of the sites that missed a time limit, and have sent no worker since.
        self.gone: frozenset[str] = frozenset()
        #: By kind of work and client: how often it was at work when time ran out, since it last answered.
        self._overdue: dict[tuple[object, ...], int] = {}
        #: The names of the workers that were lost.
        self.lost: queue.SimpleQueue[str] = queue.SimpleQueue()

    # For the driver

    def collect(self, request: Request, count: Callable[[Result], bool]) -> list[Work]:
        """Start the request's clock, call `count` on each result in order, and give the work that came too late.

        If `count` refuses a result, its worker is dismissed and the work is handed out again.
        """
        fault_point("posting", round=max((work.round for work in request.work), default=0))
        self.post(request, len(request.work), timed=True)
        answers: dict[Work, Result | None] = {}
        try:
            return [work for work in request.work if not self._settle(request, work, answers, count)]
        finally:
            self.withdraw(request)
            for result in filter(None, answers.values()):
                result.release()

    def overdue(self, kind: int) -> dict[str, int]:
        """The clients that may hang in this kind of work, and how often they have seemed to."""
        return {str(client): times for (other, client), times in self._overdue.items() if other == kind}

    def _settle(
        self, request: Request, work: Work, answers: dict[Work, Result | None], count: Callable[[Result], bool]
    ) -> bool:
        """Wait until the work has counted, or has been left out."""
        work.due = not work.before  # a span's first upload keeps the buffer for the span's sum
        while True:
            while work not in answers:
                self._halt.check()
                if not request.answers.empty():
                    answers.update([request.answers.get()])
                elif not self._halt.wait() and request.obsolete():
                    raise Obsolete
            if (result := answers.pop(work)) is None:
                return False
            try:
                if count(result):
                    answers.update((other.work, other) for other in result.merged)
                    result.merged = []
                    return True
            finally:
                result.release()
            # A sum of finite groups can overflow. Each then goes out alone, which shows whether the worker is at fault.
            if not result.merged:
                log.warning("refused worker %s: its update is not finite", result.worker.name)
                self.dismiss(result.worker, Ending.REFUSED, "its update is not finite")
            for refused in (result, *result.merged):
                refused.work.mergeable = False
                self._again(request, request.work.index(refused.work))

    @_event
    def post(self, request: Request, count: int, timed: bool = False) -> None:
        """Let workers start on the request's first `count` pieces. The groups of a span are one piece here."""
        number = next(self._numbers) + _BACKGROUND * request.background
        state = self._open.setdefault(request, _Open(number, set(request.work)))
        ends = [0, *(place for place, work in enumerate(request.work, 1) if not work.after)]
        for place in range(state.posted, ends[min(count, len(ends) - 1)]):
            self._queue(_Ticket(state.number, place, request))
            state.posted += 1
        for work in () if request.background else request.work[:1]:
            work.due = True
        if timed and request.timeout:
            state.deadline = time.monotonic() + request.timeout

    @_event
    def withdraw(self, request: Request) -> None:
        """Hand out no more of it, and drop what has come or is still to come."""
        for work in self._forget(request) if request in self._open else ():
            request.answers.put((work, work.fallback))
        while not request.answers.empty():
            if result := request.answers.get()[1]:
                result.release()

    @_event
    def _again(self, request: Request, place: int) -> None:
        if state := self._open.get(request):
            state.unanswered.add(request.work[place])
            self._queue(_Ticket(state.number, place, request))
        else:
            self._answer(request, request.work[place], None)

    @_event
    def give_up_on(self, sites: Collection[str]) -> None:
        """Count the sites with these digests as gone."""
        self.gone = frozenset(sites)

    @_event
    def dismiss_all(self, ending: Ending, text: str) -> None:
        """Also those that come later."""
        self._farewell = (ending, text)
        for worker in self._connected:
            self.dismiss(worker, ending, text)

    # For sessions

    def connect(self, worker: Worker) -> Orders:
        self._connect(worker, orders := Orders())
        worker.channel.on_close(lambda: self._disconnect(worker))
        worker.channel.on_close(lambda: orders.put([]))
        return orders

    def dismiss(self, worker: Worker, ending: Ending, text: str) -> None:
        self._excuse(worker)
        worker.channel.close(ending, text)

    @_event
    def admit(self, worker: Worker) -> None:
        if worker in self._connected and worker.site:
            self._connected[worker].admitted = True
            self.gone -= {worker.site.digest}
            self._publish_workers()

    @_event
    def deliver(self, worker: Worker, results: Sequence[Result]) -> None:
        """Hand in results, unless their work has been taken back: then they can never count twice."""
        if not ((replica := self._connected.get(worker)) and replica.held):
            for result in results:
                result.release()
            return
        tickets, replica.held = replica.held, []
        replica.pace[results[0].work.kind] = results[0].seconds["training"] / len(results)
        for ticket, result in zip(tickets, results, strict=True):
            work, raised = ticket.work, result.raised
            replica.proven |= len(raised) < len(work.clients)
            replica.strikes *= bool(raised)
            if self._overdue and (key := (work.kind, *work.clients)) in self._overdue:
                self._overdue = {other: times for other, times in self._overdue.items() if other != key}
            if ticket.request in self._open and (raised or work.raised):
                blame.note_errors(result)
                self._retries.append(ticket)
            elif results[0].merged and result is not results[0]:  # it reaches the driver with the first
                if state := self._open.get(ticket.request):
                    state.unanswered.remove(work)
            else:
                self._answer(ticket.request, work, result)

    @_event
    def fail(self, worker: Worker, error: FedloomError) -> None:
        """End the run, unless the worker's work has been taken back."""
        if worker in self._connected and not self._connected[worker].excused:
            self._halt.set(error)

    @_event
    def _connect(self, worker: Worker, orders: Orders) -> None:
        self._connected[worker] = _Replica(orders)
        self._publish_workers()
        if self._farewell:
            self.dismiss(worker, *self._farewell)

    @_event
    def _excuse(self, worker: Worker) -> None:
        if worker in self._connected:
            self._connected[worker].excused = True

    @_event
    def _disconnect(self, worker: Worker) -> None:
        replica = self._connected.pop(worker)
        self.farewells += self._farewell is not None
        if worker.channel.left:
            log.info("worker %s left", worker.name)
        elif not replica.excused:
            at = f" in round {replica.held[0].work.round}" if replica.held else ""
            log.warning("lost worker %s while %s%s", worker.name, worker.phase, at)
            self._on_lost(worker.pid)
            if replica.admitted:
                self.lost.put(worker.name)
            for ticket in replica.held:
                if error := blame.note_loss(ticket.work, worker):
                    self._halt.set(error)
        for ticket in replica.held:
            if ticket.request in self._open:
                self._queue(ticket)
        self._publish_workers()

    # The dispatcher's own thread

    def __enter__(self) -> "Dispatcher":
        self._thread = threading.Thread(target=self._run, name="fedloom-dispatcher", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._events.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            deadline = min((state.deadline for state in self._open.values()), default=math.inf)
            try:
                with contextlib.suppress(queue.Empty):
                    event = self._events.get(timeout=max(0, min(deadline - time.monotonic(), _REMIND_SECONDS)))
                    if event is None:
                        return
                    event()
                    del event  # or it keeps an old version alive
                self._close_overdue()
                self._retry()
                self._hand_out()
                self._say_who_is_missed()
            except Exception as error:
                self._halt.set(explain(error, "the dispatcher"))

    def _publish_workers(self) -> None:
        self.workers = tuple(worker for worker, replica in self._connected.items() if replica.admitted)
        self.connected, self._served = len(self._connected), Counter(worker.site for worker in self.workers)
        self._halt.wake()

    def _queue(self, ticket: _Ticket) -> None:
        heapq.heappush(self._waiting[ticket.work.site], ticket)

    def _answer(self, request: Request, work: Work, result: Result | None) -> None:
        if request in self._open:
            self._open[request].unanswered.remove(work)
        elif result:
            return result.release()
        request.answers.put((work, result))
        self._halt.wake()

    def _retry(self) -> None:
        """Work on which a client has raised goes to other replicas, before the client is blamed."""
        for ticket in list(self._retries):
            work, proven = ticket.work, [worker for worker in self.workers if self._connected[worker].proven]
            untried = [worker for worker in self.workers if worker.site is work.site and worker not in work.raised]
            if not untried or blame.is_settled(work, proven):
                self._retries.remove(ticket)
                for worker in blame.at_fault(work):
                    self._strike(worker)
                result, work.fallback, work.raised = work.fallback, None, {}
                self._answer(ticket.request, work, result)
            elif free := [worker for worker in untried if not (self._connected[worker].held or worker.channel.closed)]:
                self._retries.remove(ticket)
                self._connected[free[0]].held = [ticket]
                self._connected[free[0]].orders.put([work])

    def _strike(self, worker: Worker) -> None:
        if (replica := self._connected.get(worker)) and replica.admitted:
            replica.strikes += 1
            if replica.strikes >= blame.MAX_STRIKES and self._served[worker.site] > 1:
                log.warning("worker %s fails where others do not, so it gets no more work. Check its data", worker.name)
                replica.admitted = False
                self._publish_workers()

    def _hand_out(self) -> None:
        """A free worker gets its site's earliest work."""
        for worker, replica in self._connected.items():
            free = replica.admitted and not (replica.held or worker.channel.closed)
            if free and (waiting := self._waiting[worker.site]):
                # Bundles shrink as the work runs out, so that replicas end together.
                if waiting[0].work.opens_span:
                    size, fits = self._merge_limit(waiting, replica), _continues
                else:
                    size = min(_bundle_limit(waiting[0], replica), len(waiting) / (2 * self._served[worker.site]))
                    fits = _may_share
                held = replica.held = [heapq.heappop(waiting)]
                while waiting and len(held) < size and fits(waiting[0], held[-1]):
                    held.append(heapq.heappop(waiting))
                replica.orders.put([ticket.work for ticket in held])

    def _merge_limit(self, waiting: list[_Ticket], replica: _Replica) -> float:
        """A replica's part of its site's groups that have yet to go out. A slower one has less."""
        request, kind, site = waiting[0].request, waiting[0].work.kind, waiting[0].work.site
        left = len(waiting) + sum(work.site is site for work in request.work[self._open[request].posted :])
        if not (pace := replica.pace.get(kind)):
            return left / self._served[site]
        speeds = sum(1 / (self._connected[w].pace.get(kind) or pace) for w in self.workers if w.site is site)
        seconds = min(max(left / speeds, _NOISE_SECONDS), _MERGED_SECONDS)
        return min(left / self._served[site], seconds / pace)

    def _close_overdue(self) -> None:
        for request, state in list(self._open.items()):
            if state.deadline < math.inf and (time.monotonic() >= state.deadline or self._is_hopeless(request)):
                self._close(request)

    def _is_hopeless(self, request: Request) -> bool:
        """Whether only sites that are gone have yet to answer, and the request can do without them."""
        unanswered = self._open[request].unanswered
        if not unanswered or any(work.site.digest not in self.gone for work in unanswered):
            return False
        return sum(len(work.clients) for work in request.work if work not in unanswered) >= request.enough

    def _close(self, request: Request) -> None:
        """Take back all that has not been delivered. Workers that are still at it must reconnect."""
        present = {worker.site for worker in self.workers}
        for worker, replica in self._connected.items():
            # Work of a withdrawn request has no limit of its own, and may hang too.
            if replica.held and (replica.held[0].request is request or replica.held[0].request not in self._open):
                if worker.client:
                    key = (replica.held[0].work.kind, worker.client)
                    self._overdue = self._overdue | {key: self._overdue.get(key, 0) + 1}
                replica.held, replica.excused = [], True
                worker.channel.close(Ending.LOST, "the round closed without this worker")
                self._on_lost(worker.pid)
        for work in self._forget(request):
            # A site whose worker was only late comes back, and is worth waiting for once more.
            self.gone = self.gone - {work.site.digest} if work.site in present else self.gone | {work.site.digest}
            request.answers.put((work, work.fallback))
        self._halt.wake()

    def _forget(self, request: Request) -> set[Work]:
        """Gives its unanswered work."""
        for waiting in self._waiting.values():
            waiting[:] = sorted(ticket for ticket in waiting if ticket.request is not request)
        self._retries = [ticket for ticket in self._retries if ticket.request is not request]
        return self._open.pop(request).unanswered

    def _say_who_is_missed(self) -> None:
        orphans = [ticket for site, waiting in self._waiting.items() if not self._served[site] for ticket in waiting]
        missed = (ticket.work.owners if self.names_clients else ticket.work.site.ids[:1] for ticket in orphans)
        clients = sorted(set(itertools.chain.from_iterable(missed)))
        awaited = any(not (ticket.request.timeout and ticket.work.site.digest in self.gone) for ticket in orphans)
        if awaited and (clients != self.waiting_for or time.monotonic() - self._said_at >= _REMIND_SECONDS):
            log.warning("round %d is waiting for a worker that holds %s", orphans[0].work.round, some_of(clients))
            if self._said_at and clients == self.waiting_for:
                log.warning("if that site is gone for good, `fedloom retire RUN CLIENT` lets the run go on without it")
            self._said_at = time.monotonic()
        self.waiting_for = clients


def _bundle_limit(ticket: _Ticket, replica: _Replica) -> int:
    """Short pieces of work share their messages. Each still has its own sum, so no bit changes."""
    work = ticket.work
    # At a time limit, one slow client would take the finished groups of its bundle with it.
    if work.kind not in replica.pace or work.stateful or work.losses or ticket.request.timeout:
        return 1
    return int(min(_BUNDLE_SECONDS / max(replica.pace[work.kind], 1e-6), _BUNDLE_BYTES / max(work.upload_bytes, 1)))


def _may_share(ticket: _Ticket, last: _Ticket) -> bool:
    work = ticket.work
    return ticket.request is last.request and work.kind == last.work.kind and not (work.losses or work.opens_span)


def _continues(ticket: _Ticket, last: _Ticket) -> bool:
    return ticket.work.span is last.work.span and ticket.place == last.place + 1 and not ticket.work.losses
