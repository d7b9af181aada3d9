"""Who trains when, in buffered rounds. It hands out no work and writes no file, so it can run ahead of both."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from heapq import nsmallest

from fedloom.config.job import Job
from fedloom.config.timing import Asynchronous
from fedloom.master.schedules.clock import DROPPED, Clock
from fedloom.master.store.arrivals import Arrivals, Assignment
from fedloom.model.seeding import derive


class ArrivalOrder:
    def __init__(self, job: Job, settings: Asynchronous, clock: Clock | None) -> None:
        self._job = job
        self._settings = settings
        self._clock = clock
        #: The clients that have begun, and have neither arrived nor been left out.
        self.training: dict[str, Assignment] = {}
        #: The newest round, as far as it has come.
        self.latest = Arrivals(round=0)

    def follow(self, written: Arrivals) -> None:
        """Go through a round that has been written down."""
        for client in (*written.left_out, *written.arrived):
            self.training.pop(client, None)
        self.training |= written.began
        self.latest = written

    def begin(self, round: int, clients: Sequence[str]) -> None:
        """Open a new round on this sorted roster."""
        self._clients = clients
        self._concurrency = self._job.cohort_size(len(clients))
        self.latest = Arrivals(round=round, sampled=self.latest.sampled, seconds=self.latest.seconds)
        limit = self._settings.max_staleness
        for client, assignment in list(self.training.items()):
            if not holds(clients, client):
                self._leave_out(client, "retired")
            elif limit is not None and round - assignment.round > limit:
                self._leave_out(client, "too stale")
            elif assignment.drops and not self._clock:  # it is from a simulated run that was replayed up to here
                self._leave_out(client, DROPPED)
        self._sample_more()

    @property
    def buffer_is_full(self) -> bool:
        """Whether the server can step. Sites that were retired may have left fewer clients than the buffer holds."""
        return len(self.latest.arrived) >= min(self._settings.buffer, len(self._clients))

    def arrive(self, client: str) -> None:
        """The client's update is there, and another client takes its place."""
        self.latest.arrived[client] = self._remove(client).round
        if not self.buffer_is_full:  # or else the next one begins after the step, on the new version
            self._sample_more()

    def give_up(self, client: str, reason: str) -> None:
        self._leave_out(client, reason)
        self._sample_more()

    def fill_buffer(self) -> None:
        """By the simulated clock. With no clock, clients arrive in the order in which they began."""
        while not self.buffer_is_full:
            client, assignment = min(self.training.items(), key=_end)
            self.latest.seconds = assignment.ends
            if assignment.drops:
                self.give_up(client, DROPPED)
            else:
                self.arrive(client)

    def soonest(self, count: int) -> dict[str, Assignment]:
        """The clients that are likely to arrive next."""
        return dict(nsmallest(count, (item for item in self.training.items() if not item[1].drops), key=_end))

    def versions(self) -> set[int]:
        """The rounds whose versions will be trained on yet."""
        return {assignment.round for assignment in self.training.values() if not assignment.drops}

    def _leave_out(self, client: str, reason: str) -> None:
        self._remove(client)
        self.latest.left_out[client] = reason

    def _remove(self, client: str) -> Assignment:
        self.latest.began.pop(client, None)
        return self.training.pop(client)

    def _sample_more(self) -> None:
        latest = self.latest
        while len(self.training) < min(self._concurrency, len(self._clients) - len(latest.arrived)):
            client = self._draw_idle_client()
            seconds, drops = self._clock.play_client(client, latest.sampled) if self._clock else (0.0, False)
            assignment = Assignment(latest.round, latest.sampled, latest.seconds + seconds, drops)
            self.training[client] = assignment
            latest.began[client] = assignment
            latest.sampled += 1

    def _draw_idle_client(self) -> str:
        """One that neither trains nor has an update in the buffer."""
        draws = random.Random(derive(self._job.seed, "trip", self.latest.sampled))
        while True:
            client = self._clients[int(draws.random() * len(self._clients))]
            if client not in self.training and client not in self.latest.arrived:
                return client


def _end(item: tuple[str, Assignment]) -> tuple[float, int]:
    return item[1].ends, item[1].number


def holds(clients: Sequence[str], client: str) -> bool:
    """Whether the sorted `clients` have this one."""
    at = bisect_left(clients, client)
    return client in clients[at : at + 1]
