"""The dispatcher: which worker does which piece of work, with retries and time limits.

It is a state machine with no thread, socket or clock, and it knows no tensors and no rounds. Each method is an event.
After any event, `advance` gives the actions that follow from it. `sites.py` drives it with real workers, and
`tests/simulation/` with simulated ones.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedloom.aggregation.staging import Staged
from fedloom.aggregation.work import Request, Result, Work
from fedloom.errors import FedloomError
from fedloom.master import batching
from fedloom.master.membership import RemoteWorker
from fedloom.master.relay.planner import Gather, RelayOrders, RelayPlanner
from fedloom.master.relay.routes import BrokenLink, RelayedDownload
from fedloom.master.retries import Failures, RetryPolicy
from fedloom.site import Site

#: Work whose held sum has been lost so often is uploaded at once, in case the gathering is what kills its workers.
_MAX_HOLDS = 2


class Batch(NamedTuple):
    """Pieces of work that go to one worker in one message."""

    work: Sequence[Work]
    #: Whether they are a subtree, whose sum is to come back as one upload.
    as_sum: bool = False
    #: Whether the worker must say which client it begins, so that one which crashes or hangs can be named.
    names_clients: bool = False
    relay: RelayOrders = RelayOrders()


class Assign(NamedTuple):
    worker: RemoteWorker
    batch: Batch | Gather


class Discard(NamedTuple):
    """This result will never count."""

    result: Result


class Recall(NamedTuple):
    """The worker's time is up. It is no longer admitted, and must connect again."""

    worker: RemoteWorker


class Suspend(NamedTuple):
    """The worker fails where others do not. It is no longer admitted."""

    worker: RemoteWorker


class Fail(NamedTuple):
    """The run cannot go on."""

    error: FedloomError


class Warn(NamedTuple):
    text: str


Action = Assign | Discard | Recall | Suspend | Fail | Warn


@dataclass(order=True)
class _Ticket:
    """One piece of an open request. Earlier requests go out first, and in each the earlier work."""

    rank: tuple[bool, int, int]
    request: Request = field(compare=False)
    work: Work = field(compare=False)
    failures: Failures = field(compare=False, default_factory=Failures)
    #: False once it has gone out. It is then no part of a subtree or a batch again.
    fresh: bool = field(compare=False, default=True)
    answered: bool = field(compare=False, default=False)
    #: None if a time limit has left it out, or if it has been taken.
    result: Result | None = field(compare=False, default=None)
    worker: RemoteWorker | None = field(compare=False, default=None)
    #: The tickets whose updates are in its upload too.
    summed_with: Sequence["_Ticket"] = field(compare=False, default=())
    #: How often more its update may wait at its worker, to be added up on the way.
    holds_left: int = field(compare=False, default=_MAX_HOLDS)


@dataclass
class _OpenRequest:
    tickets: dict[Work, _Ticket]
    unanswered: int
    #: How many more uploads may be asked for. The tickets that are held back by this wait here.
    allowance: float
    held_back: list[_Ticket] = field(default_factory=list)
    deadline: float = math.inf
    #: When it closes, if it goes on lacking only sites that have no worker.
    patience_ends: float = math.inf
    timed_out: bool = False

    def awaited(self) -> set[Site]:
        return {work.site for work, ticket in self.tickets.items() if not ticket.answered}

    def has_enough(self, request: Request) -> bool:
        answered = [work for work, ticket in self.tickets.items() if ticket.answered]
        clients = sum(len(work.clients) for work in answered)
        return clients >= request.enough_clients and len({work.site for work in answered}) >= request.enough_sites


@dataclass
class _Replica:
    held: list[_Ticket] = field(default_factory=list)
    holds_a_subtree: bool = False
    #: The name under which it keeps their sum for the relay, if it does.
    keeps_sum_as: str = ""
    is_gathering: bool = False
    #: By kind of work: the seconds that one piece took, the last time.
    pace: dict[int, float] = field(default_factory=dict)

    @property
    def is_free(self) -> bool:
        return not (self.held or self.is_gathering)


class Dispatcher:
    def __init__(self) -> None:
        self.retries = RetryPolicy()
        self.relay = RelayPlanner()
        #: The digests of the sites that missed a time limit, and have sent no worker since.
        self.gone: frozenset[str] = frozenset()
        self._replicas: dict[RemoteWorker, _Replica] = {}
        self._open: dict[Request, _OpenRequest] = {}
        #: The open requests whose time is running.
        self._timed: dict[Request, _OpenRequest] = {}
        #: By site, a heap of the tickets that wait for a worker.
        self._waiting: dict[Site | None, list[_Ticket]] = defaultdict(list)
        #: The tickets on which a client has raised, and which wait for another replica.
        self._to_retry: list[_Ticket] = []
        self._numbers = itertools.count()
        self._actions: list[Action] = []

    # Requests

    def start(self, request: Request, allowance: float = math.inf) -> None:
        """Let workers do the request's work, up to so many uploads. A later call may lift that limit."""
        if state := self._open.get(request):
            state.allowance = allowance
            tickets = state.held_back
            state.held_back = []
        else:
            number = next(self._numbers)
            tickets = [_Ticket((request.background, number, at), request, work) for at, work in enumerate(request.work)]
            self._open[request] = _OpenRequest({ticket.work: ticket for ticket in tickets}, len(tickets), allowance)
        for ticket in tickets:
            self._queue(ticket)

    def start_clock(self, request: Request, now: float) -> None:
        if request.timeout or request.patience is not None:
            state = self._timed[request] = self._open[request]
            state.deadline = now + (request.timeout or math.inf)

    def is_answered(self, request: Request, work: Work) -> bool:
        return self._open[request].tickets[work].answered

    def has_result(self, request: Request, work: Work) -> bool:
        return self._open[request].tickets[work].result is not None

    def peek(self, request: Request) -> list[Result]:
        """The results that have come and have not been taken, in order."""
        return [ticket.result for ticket in self._open[request].tickets.values() if ticket.result]

    def take(self, request: Request, work: Work) -> Result | None:
        """The result of answered work, which is now the caller's. None if a time limit has left it out."""
        ticket = self._open[request].tickets[work]
        result = ticket.result
        ticket.result = None
        return result

    def refuse(self, request: Request, work: Work) -> RemoteWorker | None:
        """The result that was taken is not sound, so the work goes out again. Gives the worker that is to blame.

        A sum of sound groups can overflow. Each then goes out alone, which shows whether the worker is at fault.
        """
        state = self._open[request]
        ticket = state.tickets[work]
        culprit = None if ticket.summed_with else ticket.worker
        for refused in (ticket, *ticket.summed_with):
            self._discard(refused.result)
            refused.result = None
            refused.holds_left = 0
            if not state.timed_out:
                refused.answered = False
                state.unanswered += 1
                self._queue(refused)
        ticket.summed_with = ()
        return culprit

    def withdraw(self, request: Request) -> None:
        """Hand out no more of it, and drop what has come or is still to come."""
        state = self._open.pop(request, None)
        if state is None:
            return
        self._timed.pop(request, None)
        self.relay.withdraw(request)
        if state.unanswered:
            self._unqueue(request)
        for ticket in state.tickets.values():
            self._discard(ticket.result)
            self._discard(ticket.failures.best)

    # Workers

    @property
    def workers(self) -> list[RemoteWorker]:
        """Those that are admitted."""
        return list(self._replicas)

    def held_by(self, worker: RemoteWorker) -> list[Work]:
        replica = self._replicas.get(worker)
        return [ticket.work for ticket in replica.held] if replica else []

    def admit(self, worker: RemoteWorker) -> None:
        assert worker.site is not None
        self._replicas[worker] = _Replica()
        # The workers of one host then get neighbouring leaves, and can add those up before anything leaves it.
        self._replicas = dict(sorted(self._replicas.items(), key=lambda entry: entry[0].contact.host))
        self.relay.admit(worker)
        self.gone -= {worker.site.digest}

    def remove(self, worker: RemoteWorker, crashed: bool) -> None:
        """Its work goes to other replicas."""
        replica = self._replicas.pop(worker, _Replica())
        self.retries.forget(worker)
        self.relay.remove(worker)
        for ticket in filter(self._is_wanted, replica.held):
            error = self.retries.note_loss(ticket.work, ticket.failures, worker) if crashed else None
            if error:
                self._actions.append(Fail(error))
            self._queue(ticket)

    def deliver(self, worker: RemoteWorker, results: Sequence[Result]) -> None:
        """The results of a worker's batch. If that has been taken back, they are dropped, so nothing counts twice."""
        replica = self._replicas.get(worker)
        if replica is None or not replica.held:
            self._actions += map(Discard, results)
            return
        self._hear_from(worker)
        tickets = replica.held
        replica.held = []
        replica.pace[results[0].work.kind] = results[0].seconds["training"] / len(results)
        if replica.keeps_sum_as and self._is_wanted(tickets[0]):
            for ticket in tickets:
                ticket.worker = worker
                ticket.holds_left -= 1
            self.relay.hold(worker, replica.keeps_sum_as, tickets[0].request, results)
            return
        if replica.holds_a_subtree:
            tickets[0].summed_with = tickets[1:]
        for ticket, result in zip(tickets, results, strict=True):
            self.retries.note_result(result, worker)
            ticket.worker = worker
            if not self._is_wanted(ticket):
                self._discard(result)
            elif result.raised or ticket.failures.raised:
                spare = self.retries.note_errors(result, ticket.failures, worker)
                self._discard(spare)
                self._to_retry.append(ticket)
            else:
                self._answer(ticket, result)

    def note_download(self, download: RelayedDownload, outcome: float | BrokenLink, now: float) -> None:
        self.relay.note_download(download, outcome, now)

    def deliver_sum(self, gather: Gather, outcome: Staged | BrokenLink, now: float) -> None:
        if replica := self._replicas.get(gather.worker):
            replica.is_gathering = False
        self.relay.note_gather(gather, outcome, now)
        self._hear_from(gather.worker)

    # What follows from the events

    def advance(self, now: float) -> list[Action]:
        self._settle_held_sums(now)
        for request, state in list(self._timed.items()):
            if not state.unanswered:
                continue
            self._run_down_patience(request, state, now)
            if now >= min(state.deadline, state.patience_ends) or self._can_close_early(request, state):
                self._time_out(request, state)
        self._retry()
        for worker, replica in self._replicas.items():
            if not replica.is_free:
                continue
            if gather := self.relay.take_gather(worker, now):
                replica.is_gathering = True
                self._actions.append(Assign(worker, gather))
            elif self._waiting[worker.site]:
                self._hand_out(worker, replica)
        actions = self._actions
        self._actions = []
        return actions

    @property
    def next_deadline(self) -> float:
        waiting = (state for state in self._timed.values() if state.unanswered)
        return min((min(state.deadline, state.patience_ends) for state in waiting), default=math.inf)

    def orphans(self) -> list[tuple[Request, Work]]:
        """The work that waits for a site which has no worker."""
        served = {worker.site for worker in self._replicas}
        unserved = (waiting for site, waiting in self._waiting.items() if site not in served)
        return [(ticket.request, ticket.work) for waiting in unserved for ticket in waiting]

    def _is_wanted(self, ticket: _Ticket) -> bool:
        return ticket.request in self._open and not ticket.answered

    def _queue(self, ticket: _Ticket) -> None:
        heapq.heappush(self._waiting[ticket.work.site], ticket)

    def _unqueue(self, request: Request) -> list[_Ticket]:
        """Gives the request's tickets that were waiting for any worker."""
        removed = []
        for site in {work.site for work in request.work}:
            waiting = self._waiting[site]
            removed += [ticket for ticket in waiting if ticket.request is request]
            waiting[:] = sorted(ticket for ticket in waiting if ticket.request is not request)
        return removed

    def _discard(self, result: Result | None) -> None:
        if result is not None:
            self._actions.append(Discard(result))

    def _hear_from(self, worker: RemoteWorker) -> None:
        if warning := self.relay.take_warning(worker):
            self._actions.append(Warn(warning))

    def _settle_held_sums(self, now: float) -> None:
        for request, results, arrived in self.relay.advance(now, lambda request: self._open[request].unanswered):
            state = self._open.get(request)
            tickets = [state.tickets[result.work] for result in results] if state else []
            if tickets and arrived:
                tickets[0].summed_with = tickets[1:]
                for ticket, result in zip(tickets, results, strict=True):
                    self._answer(ticket, result)
                continue
            self._actions += map(Discard, results)
            for ticket in tickets:
                self._queue(ticket)

    def _answer(self, ticket: _Ticket, result: Result | None) -> None:
        ticket.answered = True
        ticket.result = result
        ticket.failures.best = None
        ticket.failures.raised = {}
        self._open[ticket.request].unanswered -= 1

    def _replicas_of(self, site: Site | None) -> list[RemoteWorker]:
        return [worker for worker in self._replicas if worker.site is site]

    def _assign(self, worker: RemoteWorker, tickets: list[_Ticket], as_sum: bool, keeps_sum: bool = False) -> None:
        replica = self._replicas[worker]
        replica.held = tickets
        replica.holds_a_subtree = as_sum
        for ticket in tickets:
            ticket.fresh = False
        first = tickets[0]
        names_clients = first.failures.losses > 0 or first.request.timeout is not None
        orders = self.relay.orders(worker, first.work.version, keeps_sum)
        replica.keeps_sum_as = orders.hold_as
        self._actions.append(Assign(worker, Batch([ticket.work for ticket in tickets], as_sum, names_clients, orders)))

    def _hand_out(self, worker: RemoteWorker, replica: _Replica) -> None:
        """A free worker gets its site's earliest work."""
        waiting = self._waiting[worker.site]
        first = waiting[0]
        state = self._open[first.request]
        kind = first.work.kind
        replicas = [self._replicas[other] for other in self._replicas_of(worker.site)]
        keeps_sum = first.holds_left > 0 and self.relay.may_hold(worker, first.request)
        left = len(waiting)
        if keeps_sum and not self.relay.count_held(worker, first.request):
            # Each further sum crosses a link by itself, so a worker's first is its whole share.
            left += sum(len(other.held) for other in replicas if other.keeps_sum_as)
        load = batching.Load(left, replica.pace.get(kind), [other.pace.get(kind) for other in replicas])

        # Work goes out in order, so all of a site's tickets after a fresh one are waiting too.
        size = batching.subtree_size(first.work, load) if first.fresh else 1
        as_sum = size > 1 or keeps_sum
        # At a time limit, one slow client would take the finished groups of its batch with it.
        if not as_sum and first.fresh and not first.request.timeout:
            size = int(min(batching.batch_size(first.work, load), max(state.allowance, 1)))
        tickets = [heapq.heappop(waiting)]
        while len(tickets) < size and waiting and waiting[0].request is first.request:
            tickets.append(heapq.heappop(waiting))
        self._assign(worker, tickets, as_sum, keeps_sum)

        state.allowance -= 1 if as_sum else len(tickets)
        if state.allowance <= 0:
            state.held_back += self._unqueue(first.request)

    def _retry(self) -> None:
        """Work on which a client has raised goes to other replicas, before the client is blamed."""
        tickets = filter(self._is_wanted, self._to_retry)
        self._to_retry = []
        for ticket in tickets:
            failures = ticket.failures
            replicas = self._replicas_of(ticket.work.site)
            untried = [worker for worker in replicas if worker not in failures.raised]
            free = [worker for worker in untried if self._replicas[worker].is_free]
            if not untried or self.retries.blames_clients(failures):
                for worker in self.retries.strike(failures, replicas):
                    self._suspend(worker)
                self._answer(ticket, failures.best)
            elif free:
                self._assign(free[0], [ticket], as_sum=False)
            else:
                self._to_retry.append(ticket)

    def _suspend(self, worker: RemoteWorker) -> None:
        if len(self._replicas_of(worker.site)) > 1:
            self.remove(worker, crashed=False)
            self._actions.append(Suspend(worker))

    def _can_close_early(self, request: Request, state: _OpenRequest) -> bool:
        """Whether only sites that are gone have yet to answer, and the request can do without them."""
        if not self.gone:
            return False
        return all(site.digest in self.gone for site in state.awaited()) and state.has_enough(request)

    def _run_down_patience(self, request: Request, state: _OpenRequest, now: float) -> None:
        if request.patience is None:
            return
        only_the_lost = state.awaited().isdisjoint(worker.site for worker in self._replicas)
        if only_the_lost and (request.background or state.has_enough(request)):
            state.patience_ends = min(state.patience_ends, now + request.patience)
        else:
            state.patience_ends = math.inf

    def _time_out(self, request: Request, state: _OpenRequest) -> None:
        """Take back all that has not been delivered."""
        present = {worker.site for worker in self._replicas}
        state.timed_out = True
        state.held_back = []
        self._unqueue(request)
        for ticket in filter(self._is_wanted, state.tickets.values()):
            site = ticket.work.site
            if site in present:  # its worker was only late and comes back, so it is worth waiting for once more
                self.gone -= {site.digest}
            else:
                self.gone |= {site.digest}
            self._answer(ticket, ticket.failures.best)

        for worker, replica in list(self._replicas.items()):
            if not replica.held:
                continue
            held = replica.held[0]
            # The work of a withdrawn request has no limit of its own, and may hang too.
            if held.request is request or held.request not in self._open:
                if worker.client:
                    self.retries.note_overdue(held.work.kind, worker.client)
                self.remove(worker, crashed=False)
                self._actions.append(Recall(worker))
