"""The retry policy: when failed work is tried again, and when a client or a worker is to blame.

It keeps counts and gives verdicts. The dispatcher acts on them.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from fedloom.aggregation.work import IN_SHARDS, Result, Work
from fedloom.errors import FedloomError
from fedloom.master.membership import RemoteWorker
from fedloom.system.text import some_of

#: A client that kills so many further workers in one round ends the run, or they would restart for ever.
_MAX_DEATHS = 3
#: So does a piece of work that loses so many workers, whatever they were doing.
_MAX_LOSSES = 20
#: A worker that fails so often in a row, where another does not, gets no more work.
_MAX_STRIKES = 3


@dataclass
class Failures:
    """What has gone wrong with one piece of work."""

    #: How many workers were lost on it. After the first it goes out alone, and workers say which client they begin.
    losses: int = 0
    #: By client, how many of those were lost while it was at work.
    deaths: Counter[str] = field(default_factory=Counter)
    #: Under `round.on_error: skip`: by worker, the clients that have raised there.
    raised: dict[RemoteWorker, set[str]] = field(default_factory=dict)
    #: The result in which the fewest clients have raised.
    best: Result | None = None


class RetryPolicy:
    def __init__(self) -> None:
        #: The workers on which some client has run without an error.
        self._proven: set[RemoteWorker] = set()
        self._strikes: Counter[RemoteWorker] = Counter()
        #: By kind of work and client: how often it was at work when time ran out, since it last answered.
        self._overdue: Counter[tuple[int, str]] = Counter()

    def forget(self, worker: RemoteWorker) -> None:
        self._proven.discard(worker)
        del self._strikes[worker]

    # Lost workers

    def note_loss(self, work: Work, failures: Failures, worker: RemoteWorker) -> FedloomError | None:
        """Gives the error that ends the run, if this work keeps killing its workers."""
        client = worker.client
        knows_the_culprit = failures.losses > 0 and bool(client or not work.clients)
        if knows_the_culprit and worker.phase in ("training", "evaluating"):
            failures.deaths[client] += 1
        failures.losses += 1
        without_clients = "the test data" if work.kind in IN_SHARDS else "a site's sum"
        if failures.deaths[client] >= _MAX_DEATHS:
            culprit = f"the client {client!r}" if client else without_clients
            cause = f"{culprit} killed its worker {_MAX_DEATHS + 1} times in round {work.round}"
        elif failures.losses >= _MAX_LOSSES:
            culprit = some_of(work.clients) or without_clients
            cause = f"{culprit} lost {_MAX_LOSSES} workers in round {work.round}, the last while {worker.phase}"
        else:
            return None
        where = f"in the log of the site {worker.site_name}" if worker.site_name else "with cluster.workers=0"
        return FedloomError(
            f"{cause}. If it ran out of memory, lower the batch size; otherwise look for a crash {where}."
        )

    # Clients that hang

    def note_overdue(self, kind: int, client: str) -> None:
        self._overdue[kind, client] += 1

    def overdue(self, kind: int) -> dict[str, int]:
        """The clients that may hang in this kind of work, and how often they have seemed to."""
        return {client: times for (its_kind, client), times in self._overdue.items() if its_kind == kind}

    # Clients that raise

    def note_result(self, result: Result, worker: RemoteWorker) -> None:
        work = result.work
        raised = result.raised
        if len(raised) < len(work.clients):
            self._proven.add(worker)
        if not raised:
            del self._strikes[worker]
        if len(work.clients) == 1:
            del self._overdue[work.kind, work.clients[0]]

    def note_errors(self, result: Result, failures: Failures, worker: RemoteWorker) -> Result | None:
        """Keep the result in which the fewest clients have raised. Gives the one that is no longer needed."""
        failures.raised[worker] = result.raised
        if failures.best is not None and len(failures.best.raised) <= len(result.raised):
            return result
        spare = failures.best
        failures.best = result
        return spare

    def blames_clients(self, failures: Failures) -> bool:
        """Whether the errors are the clients' own: they came on two workers, on both of which others have run."""
        assert failures.best is not None
        errors = failures.best.raised
        witnesses = [
            worker for worker, raised in failures.raised.items() if worker in self._proven and errors <= raised
        ]
        return not errors or len(witnesses) >= 2

    def strike(self, failures: Failures, workers: Collection[RemoteWorker]) -> list[RemoteWorker]:
        """Count against each of these workers on which a client raised that has run on another.

        Gives those that have failed so too often in a row.
        """
        assert failures.best is not None
        errors = failures.best.raised
        at_fault = [worker for worker, raised in failures.raised.items() if raised - errors and worker in workers]
        self._strikes.update(at_fault)
        return [worker for worker in at_fault if self._strikes[worker] >= _MAX_STRIKES]
