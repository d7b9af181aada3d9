"""A round's metrics line: who counted, what moved, and where the time went."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.aggregation.absences import Absences
from fedloom.aggregation.work import Result, Sum
from fedloom.algorithm import ClientResult
from fedloom.errors import InputError
from fedloom.evaluation.history import RESERVED, SECTIONS, Line
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.secure import census
from fedloom.system.text import some_of

_ON_WORKERS = ("download", "training", "upload")
_ON_THE_MASTER = ("aggregation", "evaluation")
SUMS = ("clients", "examples", "bytes_up", "bytes_down", "client_bytes_up", "client_bytes_down")
#: The log names at most so many empty clients in a run. The lines name all.
_NAMED_EMPTY = 20
_REASONS = {pb.ClientReport.RAISED: "raised", pb.ClientReport.NOT_FINITE: "not finite"}

log = logging.getLogger("fedloom")


class RoundMetrics:
    def __init__(self, plan: Plan, metrics: Mapping[str, Any]) -> None:
        self._plan = plan
        self._metrics = metrics
        self._absences = Absences()
        self._named_empty: set[str] = set()

    def line(self, round: int, total: Sum) -> Line:
        """It also logs the clients that do not count."""
        results = total.results
        memory = _peak_memory(results)
        line: Line = {
            "round": round,
            "seconds": 0.0,
            "clients": len(total.clients),
            "examples": total.examples,
            "bytes_up": sum(result.bytes_up for result in results),
            "bytes_down": sum(result.bytes_down for result in results),
            "client_bytes_up": self._plan.format.client_bytes(round, total.clients),
            "client_bytes_down": self._client_bytes_down(results),
            "train": total.totals.values(self._metrics),
        }
        has_no_metrics = total.clients and not line["train"] and not self._plan.budgets.hides_training_metrics
        if round == 1 and has_no_metrics:
            self._warn("no training metrics: they come from client.backward(), or from what train_client() returns")

        busy: dict[str, float] = {}
        for result in results:
            for part, seconds in result.seconds.items():
                busy[part] = busy.get(part, 0.0) + seconds
        line["time"] = {part: seconds / len(memory) for part, seconds in busy.items()}  # a worker's mean

        extras = {
            "left_out": self._left_out(round, total),
            "empty": self._empty(results),
            "uncounted": self._uncounted(round, total),
            "counts": dict(total.counts),
            "attackers": self._attackers(total),
            "memory": memory,
        }
        line |= {key: value for key, value in extras.items() if value}
        if self._plan.records_each_client and self._plan.reducer.sees_clients and total.clients:
            line["per_client"] = {"train": {client.id: self._of_client(client) for client in total.clients}}
        return line

    def _attackers(self, total: Sum) -> list[str]:
        """Those that count in the round, unless its cohort is hidden."""
        attack = self._plan.adversary
        if attack is None or self._plan.private or not self._plan.reducer.sees_clients:
            return []
        sites = {result.work.site for result in total.results}
        return [client.id for client in total.clients if any(client.id in attack.at_site(site) for site in sites)]

    def _of_client(self, client: ClientResult) -> dict[str, float]:
        return client.metrics | {"model": client.model} if self._plan.has_several_models else client.metrics

    def _warn(self, text: str, *values: object) -> None:
        if not self._plan.private:  # or it would tell who was sampled
            log.warning(text, *values)

    def _client_bytes_down(self, results: Sequence[Result]) -> int:
        """What the clients would download if each were a device."""
        download = self._plan.download
        saved = download.saving if download else 0
        total = 0
        for result in results:
            work = result.work
            if work.messages:
                total += sum(work.messages.device_bytes(client, saved) for client in work.clients)
            else:
                total += len(work.clients) * (work.version.nbytes - saved)
        return total

    def _left_out(self, round: int, total: Sum) -> dict[str, str]:
        left_out = {}
        for result in total.results:
            for report in result.message.clients:
                if report.outcome in _REASONS:
                    left_out[report.client] = _REASONS[report.outcome]
                    why = report.error or "its update is not finite"
                    self._warn("round %d leaves out the client %r: %.4000s", round, report.client, why)
        if news := [client for work in self._absences.news(total) for client in work.clients]:
            self._warn("round %d closed without %s", round, some_of(news))
        absent = [client for work in total.missing for client in work.clients]
        return left_out | dict.fromkeys(absent, "no answer") | total.left_out

    def _uncounted(self, round: int, total: Sum) -> dict[str, int]:
        """Under masks, the master knows only their number."""
        for reason, count in total.census.uncounted.items():
            if reason != census.EMPTY:
                self._warn(
                    "round %d leaves out %d of its clients (%s). Their sites' logs name them", round, count, reason
                )
        return dict(total.census.uncounted)

    def _empty(self, results: Sequence[Result]) -> list[str]:
        reports = (report for result in results for report in result.message.clients)
        empty = [report.client for report in reports if report.outcome == pb.ClientReport.EMPTY]
        for client in empty:
            if client not in self._named_empty and len(self._named_empty) < _NAMED_EMPTY:
                self._named_empty.add(client)
                self._warn("the client %r has no examples, so it never counts", client)
        return empty


def _peak_memory(results: Sequence[Result]) -> dict[str, dict[str, int]]:
    """By worker."""
    memory: dict[str, dict[str, int]] = {}
    for result in results:
        peaks = memory.setdefault(result.worker, {"allocated": 0, "reserved": 0})
        peaks["allocated"] = max(peaks["allocated"], result.message.peak_allocated)
        peaks["reserved"] = max(peaks["reserved"], result.message.peak_reserved)
    return memory


def breakdown(parts: Mapping[str, float], seconds: float) -> Line:
    """What the parts leave of `seconds` is waiting: for work, for the slowest worker, or for a lost one."""
    times = {part: parts.get(part, 0.0) for part in (*_ON_WORKERS, *_ON_THE_MASTER)}
    busy = sum(times[part] for part in _ON_WORKERS)
    room = max(0.0, seconds - sum(times[part] for part in _ON_THE_MASTER))
    if busy > room:  # the rest ran during the last round's evaluation
        times |= {part: times[part] * room / busy for part in _ON_WORKERS}
    times["waiting"] = max(0.0, seconds - sum(times.values()))
    return {"seconds": round(seconds, 6), "time": {part: round(value, 6) for part, value in times.items()}}


def with_log(line: Line, added: Mapping[str, Any]) -> Line:
    """The line with what the algorithm has put in `server.log`, as JSON data."""
    if not added:
        return line
    of_the_schedule = line.keys() & {"staleness", "simulated_seconds"}
    if taken := sorted(added.keys() & {*RESERVED, *SECTIONS, *of_the_schedule}):
        raise InputError(f"server.log[{taken[0]!r}] would replace a figure of the metrics line. Choose another name.")
    try:
        return line | json.loads(json.dumps(added, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"server.log can hold only JSON values, tensors and arrays ({error})") from None
