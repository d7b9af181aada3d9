"""A round's metrics line: who counted, what moved, and where the time went."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.algorithm import ClientResult
from fedloom.config.job import Job
from fedloom.errors import FedloomError
from fedloom.evaluation.history import Line
from fedloom.evaluation.metrics import Totals
from fedloom.master.work import Result, Work
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

_WORKERS, _MASTER = ("download", "training", "upload"), ("aggregation", "evaluation")
_Report = pb.ClientReport

log = logging.getLogger("fedloom")


def trained_clients(result: Result) -> list[ClientResult]:
    return [
        ClientResult(report.client, report.examples, report.steps, dict(sorted(report.metrics.items())), report.score)
        for report in result.message.clients
        if report.outcome == _Report.DONE
    ]


class Tally:
    def __init__(self, job: Job, round: int) -> None:
        self._job, self._round = job, round
        self._busy: Counter[str] = Counter()
        self._totals = Totals()
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._left_out: dict[str, str] = {}
        self._memory: dict[str, dict[str, int]] = {}
        self._by_client: dict[str, dict[str, float]] = {}

    def add(self, result: Result, clients: Sequence[ClientResult]) -> None:
        message = result.message
        for report in message.clients:
            if report.outcome in (_Report.NOT_FINITE, _Report.RAISED):
                self._left_out[report.client] = "raised" if report.outcome == _Report.RAISED else "not finite"
                why = report.error or "its update is not finite"
                log.warning("round %d leaves out the client %r: %.4000s", self._round, report.client, why)
        self._busy.update(result.seconds)
        self._totals.add(result.totals)
        self._counts.update(dict(sorted(message.counts.items())))
        self._sums.update(clients=len(clients), examples=sum(client.examples for client in clients))
        self._sums.update(bytes_up=result.bytes_up, bytes_down=result.bytes_down)
        peaks = self._memory.setdefault(result.worker.name, {"allocated": 0, "reserved": 0})
        peaks["allocated"] = max(peaks["allocated"], message.peak_allocated)
        peaks["reserved"] = max(peaks["reserved"], message.peak_reserved)
        if self._job.eval.per_client:
            self._by_client |= {client.id: client.metrics for client in clients}

    def close(self, cohort: int, missing: Sequence[Work]) -> None:
        """Raises if too few of the cohort have answered."""
        absent, wanted = [client for work in missing for client in work.clients], self._job.round.min_clients
        self._left_out |= dict.fromkeys(absent, "no answer")
        answered = cohort - sum(reason != "not finite" for reason in self._left_out.values())
        if answered < (wanted or bool(absent)):
            raise FedloomError(
                f"round {self._round} has answers from {answered} of its {cohort} clients, and round.min_clients asks "
                f"for {wanted or 1}. Missing: {some_of(sorted(self._left_out))}. Bring them back or raise "
                "round.timeout, then run the job again to resume."
            )
        if absent:
            log.warning("round %d closed without %s", self._round, some_of(absent))

    def line(self, metrics: Mapping[str, Any], model_bytes: int) -> Line:
        line: Line = {"round": self._round, "seconds": 0.0}
        line |= {key: self._sums[key] for key in ("clients", "examples", "bytes_up", "bytes_down")}
        line["bytes_down"] += model_bytes
        line["train"] = self._totals.values(metrics)
        line["time"] = {part: seconds / len(self._memory) for part, seconds in self._busy.items()}  # a worker's mean
        extras = {"left_out": self._left_out, "counts": dict(self._counts), "memory": self._memory}
        line |= {key: value for key, value in extras.items() if value}
        return line | ({"per_client": {"train": self._by_client}} if self._by_client else {})


def breakdown(parts: Mapping[str, float], seconds: float) -> Line:
    """What the parts leave of `seconds` is waiting: for work, for the slowest worker, or for a lost one."""
    times = {part: parts.get(part, 0.0) for part in (*_WORKERS, *_MASTER)}
    busy, room = sum(times[part] for part in _WORKERS), max(0.0, seconds - sum(times[part] for part in _MASTER))
    if busy > room:  # the rest ran during the last round's evaluation
        times |= {part: times[part] * room / busy for part in _WORKERS}
    times["waiting"] = max(0.0, seconds - sum(times.values()))
    return {"seconds": round(seconds, 6), "time": {part: round(value, 6) for part, value in times.items()}}
