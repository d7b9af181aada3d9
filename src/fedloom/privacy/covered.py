"""What client-level privacy lets a run record: the models' figures, and nothing of the clients or the sample."""

from fedloom.evaluation.history import EPSILONS, Line, logged

_COVERED = {"round", "seconds", "test", "tests", "intervals", *EPSILONS, "delta_total", "noise"}
#: The number of clients counts as public.
_PUBLIC = {"new_clients", "retired_clients"}


def keep_covered(line: Line) -> None:
    """Remove all else from the line. An algorithm sees only the noisy sum, so what it logs is covered."""
    for key in line.keys() - _COVERED - _PUBLIC - logged(line).keys():
        del line[key]
