"""Who is at fault when work fails: the client, or the worker that it ran on."""

from collections.abc import Collection

from fedloom.errors import FedloomError
from fedloom.master.membership import Worker
from fedloom.master.work import Result, Work
from fedloom.system.text import some_of

#: Of workers while one client was at work, in one round; and of workers on one piece of work, in any phase.
MAX_DEATHS, MAX_LOSSES = 3, 20
#: A worker that fails so often in a row, where another does not, gets no more work.
MAX_STRIKES = 3


def note_loss(work: Work, worker: Worker) -> FedloomError | None:
    """Work that keeps killing its workers ends the run, or they would restart for ever.

    After its first loss it goes out alone, and workers say which client they begin.
    """
    phase, client = worker.phase, worker.client
    if work.losses and (client or not work.clients) and phase in ("training", "evaluating"):
        work.deaths[client] += 1
    work.losses += 1
    if work.deaths[client] >= MAX_DEATHS:
        culprit = f"the client {client!r}" if client else "the test data"
        cause = f"{culprit} killed its worker {MAX_DEATHS + 1} times in round {work.round}"
    elif work.losses >= MAX_LOSSES:
        culprit = some_of(work.clients) or "the test data"
        cause = f"{culprit} lost {MAX_LOSSES} workers in round {work.round}, the last while {phase}"
    else:
        return None
    where = f"in the log of the site {worker.channel.party}" if worker.channel.party else "with cluster.workers=0"
    return FedloomError(f"{cause}. If it ran out of memory, lower the batch size; otherwise look for a crash {where}.")


def note_errors(result: Result) -> None:
    """Under `round.on_error: skip`, keep the result in which the fewest clients have raised."""
    work = result.work
    work.raised[result.worker] = result.raised
    if work.fallback is not None:
        work.fallback, result = sorted((work.fallback, result), key=lambda one: len(one.raised))
        result.release()
    else:
        work.fallback = result


def is_settled(work: Work, proven: Collection[Worker]) -> bool:
    """Whether the errors are the clients' own: they came on two workers, on both of which other clients have run."""
    assert work.fallback is not None
    errors = work.fallback.raised
    return not errors or sum(worker in proven and errors <= raised for worker, raised in work.raised.items()) >= 2


def at_fault(work: Work) -> list[Worker]:
    """The workers on which a client raised that has run on another."""
    assert work.fallback is not None
    return [worker for worker, raised in work.raised.items() if raised - work.fallback.raised]
