"""The relay's state machine: which sums wait at workers, when they are gathered, and what a failure costs.

A worker holds the sum of its batch, and sends the rest of its results. Once all of a request has been trained, the
worker at the root of each branch is asked for that branch's sum, and it asks the others. A worker keeps its sum until
the master has the branch's. So a gather that fails is planned again, and only a lost worker's groups train again.

The dispatcher calls it, and like that it has no thread, socket or clock.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fedloom.aggregation.formats import bytes_of
from fedloom.aggregation.staging import Staged
from fedloom.aggregation.sums import Weight, subtree_weight
from fedloom.aggregation.tree import Subtree, number_leaves, width_for
from fedloom.aggregation.work import Request, Result, Version, Work, trained_clients
from fedloom.master.membership import RemoteWorker
from fedloom.master.relay.routes import BrokenLink, RelayedDownload, Routes
from fedloom.master.relay.sum_tree import Branch, HeldSum, plan_branches
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb

#: A worker that holds so many sums of a request has them gathered, without waiting for the rest.
_MOST_HELD = 4


class RelayOrders(NamedTuple):
    """What the relay adds to a batch."""

    download: RelayedDownload | None = None
    #: The name under which the worker is to hold the batch's sum. Empty if it uploads that.
    hold_as: str = ""
    #: The sums that it must go on holding.
    keep: Sequence[str] = ()


@dataclass(eq=False)
class Gather:
    """The order to upload a branch's sum."""

    worker: RemoteWorker
    request: Request
    branch: Branch
    sent_at: float | None = None


class SettledResults(NamedTuple):
    """Results whose sum is no longer held. Unless it has `arrived`, they will never count."""

    request: Request
    #: In the order of the work. If the sum has arrived, the first has it.
    results: Sequence[Result]
    arrived: bool


@dataclass
class _Holdings:
    """What workers hold of one request."""

    leaves: dict[Work, int]
    #: All that is held, and the part of it that belongs to no gather.
    held: list[HeldSum] = field(default_factory=list)
    unplanned: list[HeldSum] = field(default_factory=list)


class RelayPlanner:
    def __init__(self) -> None:
        self._routes = Routes()
        #: By open request, None if its sums are not relayed.
        self._requests: dict[Request, _Holdings | None] = {}
        self._gathers: list[Gather] = []
        self._settled: list[SettledResults] = []
        #: By a failed link's sender: what to say once it has shown that it is not lost. None after the first time.
        self._warnings: dict[RemoteWorker, str] | None = {}

    def open(self, plan: Plan) -> None:
        """Call it before a worker that relays is admitted."""
        self._plan = plan
        self._routes.hides_sample = plan.private

    # Workers

    def admit(self, worker: RemoteWorker) -> None:
        self._routes.admit(worker)

    def remove(self, worker: RemoteWorker) -> None:
        """A gather that is under way may have had the worker's sum already, so its own outcome decides."""
        self._routes.remove(worker)
        if self._warnings:
            self._warnings.pop(worker, None)
        for gather in list(self._gathers):
            is_needed = any(one.worker is worker for one in gather.branch.held)
            if gather.worker is worker or (is_needed and gather.sent_at is None):
                self._give_up(gather)

    # Handing out

    def may_hold(self, worker: RemoteWorker, request: Request) -> bool:
        if not self._routes.is_attached(worker):
            return False
        if request not in self._requests:
            self._requests[request] = self._open(request)
        has_room = self.count_held(worker, request) < _MOST_HELD
        return self._requests[request] is not None and has_room and self._routes.has_company(worker)

    def count_held(self, worker: RemoteWorker, request: Request) -> int:
        holdings = self._requests.get(request)
        return sum(one.worker is worker for one in holdings.held) if holdings else 0

    def _open(self, request: Request) -> _Holdings | None:
        plan = self._plan
        first = request.work[0]
        if first.kind != pb.Work.TRAIN or plan.buffering or not plan.workers_add_up(first.round):
            return None
        uploads = sum(work.upload_bytes for work in request.work)
        if not plan.relay.adds_up(bytes_of(plan.uploads(first.round)), uploads):
            return None
        numbers = number_leaves([work.site for work in request.work])
        return _Holdings(dict(zip(request.work, numbers, strict=True)))

    def orders(self, worker: RemoteWorker, version: Version, holds: bool) -> RelayOrders:
        if not self._routes.relays(worker):
            return RelayOrders()
        download = self._routes.route(worker, version, self._plan.relay.passes_on(version.nbytes))
        all_held = (one for holdings in self._requests.values() if holdings for one in holdings.held)
        keep = [one.name for one in all_held if one.worker is worker]
        return RelayOrders(download, secrets.token_hex(16) if holds else "", keep)

    def take_gather(self, worker: RemoteWorker, now: float) -> Gather | None:
        """For a free worker. It comes before any other work."""
        for gather in self._gathers:
            if gather.worker is worker and gather.sent_at is None:
                gather.sent_at = now
                return gather
        return None

    # What comes back

    def hold(self, worker: RemoteWorker, name: str, request: Request, results: Sequence[Result]) -> None:
        holdings = self._requests[request]
        assert holdings is not None
        weights = [
            self._plan.format.group_weight(trained_clients(result.message)) * result.work.repeats for result in results
        ]
        subtree = Subtree(holdings.leaves[results[0].work], width_for(len(results)))
        held = HeldSum(worker, name, subtree, results, subtree_weight(weights))
        holdings.held.append(held)
        holdings.unplanned.append(held)

    def note_download(self, download: RelayedDownload, outcome: float | BrokenLink, now: float) -> None:
        """`outcome` is its seconds if all went well."""
        source = download.source
        if not isinstance(outcome, BrokenLink):
            download.seconds = outcome
        if source and isinstance(outcome, BrokenLink):
            self._detach(download.worker, source.worker, outcome.cause, now)
        elif source and self._routes.is_slow(download):
            cause = f"the model took {download.seconds:.1f} s there, and {source.seconds:.1f} s on the link before"
            self._detach(download.worker, source.worker, cause, now)

    def note_gather(self, gather: Gather, outcome: Staged | BrokenLink, now: float) -> None:
        """Takes over the sum."""
        if gather not in self._gathers:
            if isinstance(outcome, Staged):
                outcome.release()
        elif isinstance(outcome, Staged):
            self._gathers.remove(gather)
            for result in {one.worker: one.results[0] for one in gather.branch.held}.values():
                result.seconds["upload"] += now - (gather.sent_at or now)
            self._arrive(gather.request, gather.branch, outcome)
        else:
            self._give_up(gather)
            workers = {one.worker.contact.address: one.worker for one in gather.branch.held}
            # A report that names no link of this gather counts against the reporter, so that the next plan differs.
            receiver = workers.get(outcome.receiver, gather.worker)
            self._detach(receiver, workers.get(outcome.sender, gather.worker), outcome.cause, now)

    def _detach(self, receiver: RemoteWorker, sender: RemoteWorker, cause: str, now: float) -> None:
        if not (self._routes.relays(receiver) and self._routes.relays(sender)):
            return  # a lost worker is no fault of the network
        self._routes.detach(receiver, sender, now)
        if self._warnings is not None:
            self._warnings[sender] = (
                f"the link from worker {sender.name} to worker {receiver.name} is of no use ({cause}). Workers whose "
                "links fail send and receive through the master, which gives the same model. If workers cannot reach "
                "each other here, set cluster.relay: false"
            )

    def take_warning(self, worker: RemoteWorker) -> str | None:
        """For a worker that has just been heard from. There is at most one warning in a run."""
        warning = self._warnings.get(worker) if self._warnings else None
        if warning:
            self._warnings = None
        return warning

    def withdraw(self, request: Request) -> None:
        if holdings := self._requests.pop(request, None):
            self._gathers = [gather for gather in self._gathers if gather.request is not request]
            self._settled += [SettledResults(request, one.results, arrived=False) for one in holdings.held]

    # What follows from the events

    def advance(self, now: float, unanswered: Callable[[Request], int]) -> list[SettledResults]:
        """`unanswered` counts a request's pieces of work that have no result yet, with those whose sums are held."""
        self._routes.advance(now)
        for request, holdings in self._requests.items():
            if holdings and holdings.unplanned:
                self._advance_request(request, holdings, unanswered(request))
        settled = self._settled
        self._settled = []
        return settled

    def _advance_request(self, request: Request, holdings: _Holdings, unanswered: int) -> None:
        for one in list(holdings.unplanned):
            if one.weight.size and not self._routes.relays(one.worker):
                holdings.unplanned.remove(one)
                holdings.held.remove(one)
                self._settled.append(SettledResults(request, one.results, arrived=False))
        has_arrived = sum(len(one.results) for one in self._settled if one.request is request and one.arrived)
        is_trained = unanswered - has_arrived == sum(len(one.results) for one in holdings.held)
        most = max(Counter(one.worker for one in holdings.unplanned).values(), default=0)
        if not (is_trained or most >= _MOST_HELD):
            return
        for branch in plan_branches(holdings.unplanned, sorted(holdings.leaves.values()), self._routes.circle):
            if branch.root is None:
                self._arrive(request, branch, None)
            else:
                self._gathers.append(Gather(branch.root.worker, request, branch))
        holdings.unplanned = []

    def _give_up(self, gather: Gather) -> None:
        holdings = self._requests[gather.request]
        assert holdings is not None
        self._gathers.remove(gather)
        holdings.unplanned += gather.branch.held

    def _arrive(self, request: Request, branch: Branch, upload: Staged | None) -> None:
        holdings = self._requests[request]
        assert holdings is not None
        arrived = set(branch.held)
        holdings.held = [one for one in holdings.held if one not in arrived]
        # The lowest leaf of a subtree is also the earliest of its pieces of work.
        first, *others = (result for one in branch.held for result in one.results)
        first.upload = upload
        first.bytes_up += upload.size if upload else 0
        first.gathered = branch.subtree, branch.root.weight if branch.root else Weight()
        for result in others:
            result.is_summed = True
        self._settled.append(SettledResults(request, [first, *others], arrived=True))
