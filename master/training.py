"""The training half of a round: the cohort, its groups, and the tally for its metrics line."""

import logging
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.algorithm import ClientResult
from fedloom.algorithms.master_recipe import MasterRecipe
from fedloom.errors import FedloomError
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import Totals
from fedloom.master.census import Census
from fedloom.master.collecting import Collector
from fedloom.master.groups import cut
from fedloom.master.pool import Member
from fedloom.master.roster import Site
from fedloom.master.staging import early_buffers
from fedloom.master.work import Assignment, Broadcast, Delivery
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

log = logging.getLogger("fedloom")
_Report = pb.ClientReport


class Training:
    """Gathers a round's results. Nothing here changes the model or a client's state."""

    def __init__(
        self,
        recipe: MasterRecipe,
        round: int,
        cohort: Mapping[Site, list[str]],
        broadcast: Broadcast,
        collector: Collector,
        census: Census,
    ) -> None:
        self._recipe, self._round, self._broadcast = recipe, round, broadcast
        self._collector, self._census = collector, census
        groups = cut(cohort, recipe.group_size)
        work = [Assignment(pb.Work.TRAIN, round, site, broadcast, clients) for site, clients in groups]
        self._batch = collector.batch(work, recipe.job.round.min_clients or 1)
        self._busy: Counter[str] = Counter()
        self._totals = Totals()
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._left_out: dict[str, str] = {}
        self._memory: dict[str, dict[str, int]] = {}
        self._by_client: dict[str, dict[str, float]] = {}
        #: The new states of the clients that count, to be committed with the round.
        self.states: dict[str, Path] = {}

    def start_early(self, workers: int) -> None:
        """Nothing is summed before `collect`, so past a group for each worker, only what memory can hold goes out."""
        largest = max((len(assignment.clients) for assignment in self._batch.work), default=0)
        self._batch.post_ahead(max(workers, early_buffers(self._recipe.wire_bytes(self._round, largest))))

    def collect(self) -> None:
        size = sum(len(assignment.clients) for assignment in self._batch.work)
        wanted = self._recipe.job.round.min_clients
        missing = self._collector.collect(self._batch, self._count)
        absent = [client for assignment in missing for client in assignment.clients]
        self._left_out |= dict.fromkeys(absent, "no answer")
        answered = size - sum(reason != "not finite" for reason in self._left_out.values())
        if answered < (wanted or bool(absent)):
            raise FedloomError(
                f"round {self._round} has answers from {answered} of its {size} clients, and round.min_clients asks "
                f"for {wanted or 1}. Missing: {some_of(sorted(self._left_out))}. Bring them back or raise "
                "round.timeout, then run the job again to resume."
            )
        if absent:
            log.warning("round %d closed without %s", self._round, some_of(absent))

    def _count(self, member: Member, delivery: Delivery) -> bool:
        result = delivery.result
        clients = [
            ClientResult(
                report.client, report.examples, report.steps, dict(sorted(report.metrics.items())), report.score
            )
            for report in result.clients
            if report.outcome == _Report.DONE
        ]
        if not self._recipe.add(clients, delivery.upload.tensors() if delivery.upload else {}):
            return False
        for report in result.clients:
            if report.outcome in (_Report.NOT_FINITE, _Report.RAISED):
                self._left_out[report.client] = "raised" if report.outcome == _Report.RAISED else "not finite"
                why = report.error or "its update is not finite"
                log.warning("round %d leaves out the client %r: %.4000s", self._round, report.client, why)
        self._census.add(clients)
        self._busy.update(delivery.clock.laps)
        self._totals.add(delivery.totals)
        self._counts.update(dict(sorted(result.counts.items())))
        self._sums.update(
            clients=len(clients),
            examples=sum(client.examples for client in clients),
            bytes_up=delivery.bytes_up,
            bytes_down=delivery.bytes_down,
        )
        peaks = self._memory.setdefault(member.name, {"allocated": 0, "reserved": 0})
        peaks["allocated"] = max(peaks["allocated"], result.peak_allocated)
        peaks["reserved"] = max(peaks["reserved"], result.peak_reserved)
        if self._recipe.job.eval.per_client:
            self._by_client |= {client.id: client.metrics for client in clients}
        self.states |= delivery.states
        delivery.states = {}
        return True

    def line(self, metrics: Mapping[str, Any]) -> Line:
        line: Line = {"round": self._round, "seconds": 0.0}
        line |= {key: self._sums[key] for key in ("clients", "examples", "bytes_up", "bytes_down")}
        line["bytes_down"] += sum(self._broadcast.sent)
        line["train"] = self._totals.values(metrics)
        line["time"] = {part: seconds / len(self._memory) for part, seconds in self._busy.items()}  # a worker's mean
        extras = {"left_out": self._left_out, "counts": dict(self._counts), "memory": self._memory}
        line |= {key: value for key, value in extras.items() if value}
        return line | ({"per_client": {"train": self._by_client}} if self._by_client else {})
