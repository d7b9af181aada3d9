"""Who trains when, in buffered rounds. It hands out no work and writes no file, so it can run ahead of both."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from heapq import nsmallest

from fedloom.config.job import Job
from fedloom.master.clock import DROPPED, Clock
from fedloom.master.store.arrivals import Arrivals, Trip
from fedloom.model.seeding import derive


class Schedule:
    def __init__(self, job: Job, clock: Clock | None) -> None:
        assert job.asynchronous is not None
        self._job, self._settings, self._clock = job, job.asynchronous, clock
        #: The clients that have begun, and have neither arrived nor been left out.
        self.training: dict[str, Trip] = {}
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
        self._clients, limit = clients, self._settings.max_staleness
        self._concurrency = self._job.cohort_size(len(clients))
        self.latest = Arrivals(round=round, trips=self.latest.trips, seconds=self.latest.seconds)
        for client, trip in list(self.training.items()):
            if not holds(clients, client):
                self._leave_out(client, "retired")
            elif limit is not None and round - trip.round > limit:
                self._leave_out(client, "too stale")
            elif trip.drops and not self._clock:  # it is from a simulated run that was replayed up to here
                self._leave_out(client, DROPPED)
        self._fill()

    @property
    def full(self) -> bool:
        """Whether the server can step. Sites that were retired may have left fewer clients than the buffer holds."""
        return len(self.latest.arrived) >= min(self._settings.buffer, len(self._clients))

    def end(self, client: str, why_not: str = "") -> None:
        """The client's delta has arrived, unless `why_not` says otherwise. Another client takes its place."""
        if why_not:
            self._leave_out(client, why_not)
        else:
            self.latest.arrived[client] = self._remove(client).round
        if not self.full:  # or else the next one begins after the step, on the new version
            self._fill()

    def run_out(self) -> None:
        """Fill the buffer by the simulated clock. With no clock, clients arrive in the order in which they began."""
        while not self.full:
            client, trip = min(self.training.items(), key=_end)
            self.latest.seconds = trip.ends
            self.end(client, DROPPED if trip.drops else "")

    def soonest(self, count: int) -> dict[str, Trip]:
        """The clients that are likely to arrive next."""
        return dict(nsmallest(count, (item for item in self.training.items() if not item[1].drops), key=_end))

    def versions(self) -> set[int]:
        """The rounds whose versions will be trained on yet."""
        return {trip.round for trip in self.training.values() if not trip.drops}

    def _leave_out(self, client: str, why: str) -> None:
        self._remove(client)
        self.latest.left_out[client] = why

    def _remove(self, client: str) -> Trip:
        self.latest.began.pop(client, None)
        return self.training.pop(client)

    def _fill(self) -> None:
        """Sample from the clients that neither train nor have a delta in the buffer."""
        latest, clients = self.latest, self._clients
        while len(self.training) < min(self._concurrency, len(clients) - len(latest.arrived)):
            draw = random.Random(derive(self._job.seed, "trip", latest.trips)).random
            while (client := clients[int(draw() * len(clients))]) in self.training or client in latest.arrived:
                pass
            seconds, drops = self._clock.trip(client, latest.trips) if self._clock else (0.0, False)
            trip = Trip(latest.round, latest.trips, latest.seconds + seconds, drops)
            self.training[client] = latest.began[client] = trip
            latest.trips += 1


def _end(item: tuple[str, Trip]) -> tuple[float, int]:
    return item[1].ends, item[1].number


def holds(clients: Sequence[str], client: str) -> bool:
    """Whether the sorted `clients` have this one."""
    at = bisect_left(clients, client)
    return client in clients[at : at + 1]
