"""`simulate`: how long each client takes, and whether it drops out. Nothing sleeps, and nothing here reads the time."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from statistics import NormalDist

from fedloom.config.job import Job
from fedloom.config.timing import Simulate
from fedloom.datasets.client_seconds import read_seconds
from fedloom.errors import InputError
from fedloom.model.epochs import epochs_of
from fedloom.model.seeding import derive
from fedloom.plan import Plan

DROPPED = "dropped out"

log = logging.getLogger("fedloom")


def check_seconds_file(job: Job) -> None:
    """Raises if the job names a table of clients' seconds that cannot be read."""
    if job.seconds_file:
        read_seconds(job.seconds_file)


class Clock:
    def __init__(self, plan: Plan, settings: Simulate, sizes: Callable[[int], Mapping[str, int]]) -> None:
        """`sizes` gives the examples of a round's clients."""
        self._job = plan.job
        self._sizes = sizes
        self._speeds = settings.seconds
        self._dropout = settings.dropout
        self._measured = read_seconds(self._speeds.file) if self._speeds.file else None
        self._clients: list[str] | None = None
        self._examples: Mapping[str, int] = {}
        self._needs_sizes = self._measured is None and not plan.job.client.steps
        if plan.time_limit:
            log.warning("round.timeout counts real seconds, and leaves out no client for its simulated time")
        if self._needs_sizes and not plan.reducer.sees_clients:
            self._needs_sizes = False
            log.warning(
                "%s hides the clients' sizes, so simulate times each pass as one step. Set client.steps, or give a "
                "table as simulate.seconds",
                plan.reducer.key,
            )

    def prepare(self, round: int, clients: list[str]) -> None:
        """Call before each round, with its roster."""
        if clients is self._clients:
            return
        if self._measured is not None:
            for client in clients:
                if client not in self._measured:
                    path = self._speeds.file
                    raise InputError(f"simulate.seconds: {path} has no row for the client {client!r}. Add one.")
        if self._needs_sizes:
            self._examples = self._sizes(round)
        self._clients = clients

    def play_client(self, client: str, number: int) -> tuple[float, bool]:
        """The seconds until the client answers or drops out, and whether it does the latter.

        `number` tells this time that it is sampled from the others.
        """
        chance = self._uniform("dropout", client, number)
        drops = chance < self._dropout
        share = chance / self._dropout if drops else 1.0
        return share * self._seconds(client), drops

    def play_round(self, round: int, cohort: Iterable[str]) -> tuple[float, list[str]]:
        """The seconds until the last client of a synchronous round has answered or dropped out, and those that drop."""
        played = {client: self.play_client(client, round) for client in sorted(cohort)}
        longest = max((seconds for seconds, _ in played.values()), default=0.0)
        return longest, [client for client, (_, drops) in played.items() if drops]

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
        in_a_pass = math.ceil(self._examples.get(client, 1) / (settings.batch_size * settings.accumulate))
        return max(1, epochs_of(self._job, client) * in_a_pass)

    def _uniform(self, *identity: int | str) -> float:
        """Strictly between 0 and 1."""
        return ((derive(self._job.seed, "simulate", *identity) >> 11) + 0.5) / 2**52
