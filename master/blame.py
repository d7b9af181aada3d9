"""Work that keeps killing its workers ends the run, or they would restart for ever."""

from fedloom.errors import FedloomError
from fedloom.master.work import Assignment
from fedloom.system.text import some_of

#: Of workers while one client was at work, in one round; and of workers on one piece of work, in any phase.
MAX_DEATHS, MAX_LOSSES = 3, 20


def blame(assignment: Assignment, phase: str, client: str) -> FedloomError | None:
    """Note a worker's death. The first makes the work suspect, and from then on workers say which client they begin."""
    named = assignment.suspect and (client or not assignment.clients)
    if named and phase in ("training", "evaluating"):
        assignment.deaths[client] += 1
    assignment.losses += 1
    if assignment.deaths[client] >= MAX_DEATHS:
        culprit = f"the client {client!r}" if client else "the test data"
        cause = f"{culprit} killed its worker {MAX_DEATHS} times in round {assignment.round}"
    elif assignment.losses >= MAX_LOSSES:
        work = some_of(assignment.clients) or "the test data"
        cause = f"{work} lost {MAX_LOSSES} workers in round {assignment.round}, the last while {phase}"
    else:
        return None
    advice = "If it ran out of memory, lower the batch size; otherwise look for a crash with cluster.workers=0."
    return FedloomError(f"{cause}. {advice}")
