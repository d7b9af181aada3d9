"""What the loop asks of a schedule. In each round it calls `start`, `settle`, `check`, `describe` and `commit`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from fedloom.aggregation.work import Request, Sum, Version
from fedloom.evaluation.history import Line
from fedloom.master.schedules.clock import Clock
from fedloom.master.sites import Sites
from fedloom.master.sizes import SizeCounter
from fedloom.master.store.run import Run


class Schedule(ABC):
    def __init__(self, run: Run, sites: Sites) -> None:
        self._run = run
        self._plan = run.plan
        self._sites = sites
        self._clock: Clock | None = None
        if run.plan.simulation:
            # The clock may know the sizes even under client-level privacy, since the model does not depend on it there.
            sizes = SizeCounter(run.roster, run.plan, sites)
            self._clock = Clock(run.plan, run.plan.simulation, sizes.of_round)

    def rewind(self) -> None:  # noqa: B027
        """Go back to the last commit. It is called at the start, and after a round was abandoned."""

    @abstractmethod
    def start(self, round: int, version: Version) -> None:
        """Give the workers something to do, without waiting for them. The run may yet end before this round."""

    @abstractmethod
    def settle(self) -> Sequence[Request]:
        """Wait until it is certain whose updates make the round. Gives their work, in the order in which it counts."""

    @abstractmethod
    def check(self, total: Sum) -> None:
        """Raise if the round cannot do without those that have not answered."""

    @abstractmethod
    def describe(self, line: Line) -> None:
        """Add the schedule's own figures to the round's metrics line."""

    def commit(self) -> None:  # noqa: B027
        """The round has counted."""

    @abstractmethod
    def withdraw(self) -> None:
        """Take back all the work that is still out."""

    def needs_checkpoint(self) -> bool:
        """Whether the round that has just counted must be on disk before the run goes on."""
        return False

    def unsynced_files(self) -> list[Path]:
        """The schedule's own files that a checkpoint taken now must flush to disk."""
        return []
