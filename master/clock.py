"""`simulate`: how long each client takes, and whether it drops out. Nothing sleeps, and nothing here reads the time."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping
from statistics import NormalDist
from typing import NamedTuple

from fedloom.config.job import Job
from fedloom.datasets.client_seconds import read_seconds
from fedloom.errors import InputError
from fedloom.evaluation.history import Line
from fedloom.model.seeding import derive

DROPPED = "dropped out"

log = logging.getLogger("fedloom")


class Lap(NamedTuple):
    """A synchronous round on the simulated clock."""

    seconds: float
    dropped: list[str]

    def note(self, line: Line, began: float) -> None:
        line["simulated_seconds"] = began + self.seconds
        if self.dropped:
            line["left_out"] = dict.fromkeys(self.dropped, DROPPED) | line.get("left_out", {})


class Clock:
    def __init__(self, job: Job, sizes: Callable[[int], Mapping[str, int]]) -> None:
        """`sizes` gives the examples of a round's clients."""
        assert job.simulate is not None
        if job.simulate.dropout and job.round.min_clients:
            raise InputError(
                "simulate.dropout cannot work with round.min_clients, since a round that lost too many clients would "
                "lose them again at each resume. Drop one."
            )
        if job.round.timeout:
            log.warning("round.timeout counts real seconds, and leaves out no client for its simulated time")
        self._job, self._sizes, self._speeds, self._dropout = job, sizes, job.simulate.seconds, job.simulate.dropout
        self._measured = read_seconds(self._speeds.file) if self._speeds.file else None
        self._clients: list[str] | None = None

    def prepare(self, round: int, clients: list[str]) -> None:
        """Call before each round, with its roster."""
        if clients is self._clients:
            return
        if self._measured is not None and (absent := next((c for c in clients if c not in self._measured), None)):
            raise InputError(f"simulate.seconds: {self._speeds.file} has no row for the client {absent!r}. Add one.")
        if self._measured is None and not self._job.client.steps:
            self._examples = self._sizes(round)
        self._clients = clients

    def trip(self, client: str, number: int) -> tuple[float, bool]:
        """The seconds until the client answers or drops out, and whether it does the latter.

        `number` tells this time that it is sampled from the others.
        """
        chance = self._uniform("dropout", client, number)
        share = chance / self._dropout if chance < self._dropout else 1.0
        return share * self._seconds(client), chance < self._dropout

    def lap(self, round: int, cohort: Counter[str]) -> Lap:
        """It lasts until the last client has answered or dropped out. Takes those that drop out from the cohort."""
        trips = {client: self.trip(client, round) for client in sorted(cohort)}
        dropped = [client for client, (_, drops) in trips.items() if drops]
        for client in dropped:
            del cohort[client]
        return Lap(max((seconds for seconds, _ in trips.values()), default=0.0), dropped)

    def _seconds(self, client: str) -> float:
        if self._measured is not None:
            return self._measured[client]
        normal = NormalDist().inv_cdf(self._uniform("speed", client))
        return self._steps(client) * (self._speeds.median or 1) * math.exp((self._speeds.sigma or 0) * normal)

    def _steps(self, client: str) -> int:
        """As the job plans them. To wait for the count that a client reports would let only one train at a time."""
        settings = self._job.client
        if settings.steps:
            return settings.steps
        in_a_pass = math.ceil(self._examples[client] / (settings.batch_size * settings.accumulate))
        return max(1, (settings.epochs or 1) * in_a_pass)

    def _uniform(self, *identity: int | str) -> float:
        """Strictly between 0 and 1."""
        return ((derive(self._job.seed, "simulate", *identity) >> 11) + 0.5) / 2**52
