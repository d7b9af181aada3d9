"""A round's metrics line: who counted, what moved, and where the time went."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedloom.aggregation.download import Download
from fedloom.aggregation.pipeline import Pipeline
from fedloom.algorithm import ClientResult
from fedloom.config.job import Job
from fedloom.errors import FedloomError, InputError
from fedloom.evaluation.history import RESERVED, SECTIONS, Line
from fedloom.evaluation.metrics import Totals
from fedloom.master.store.progress import Progress
from fedloom.master.work import Result, Work
from fedloom.model.tensors import payload
from fedloom.protos import control_pb2 as pb
from fedloom.system.text import some_of

_WORKERS, _MASTER = ("download", "training", "upload"), ("aggregation", "evaluation")
SUMS = ("clients", "examples", "bytes_up", "bytes_down", "client_bytes_up", "client_bytes_down")
_Report = pb.ClientReport
_NAMED_EMPTY = 20  # in the log; the lines name all
#: After so many rounds in which nobody counts, and so many clients raise, an error is no one client's.
_IDLE_ROUNDS, _FAILING_CLIENTS = 3, 10

log = logging.getLogger("fedloom")


def trained_clients(result: Result, repeats: Mapping[str, int]) -> list[ClientResult]:
    return [
        ClientResult(
            report.client,
            report.examples,
            report.steps,
            dict(sorted(report.metrics.items())),
            report.score,
            repeats[report.client],
        )
        for report in result.message.clients
        if report.outcome == _Report.DONE
    ]


def _say_nothing(*message: object) -> None:
    pass


class Tally:
    def __init__(self, job: Job, round: int, known_empty: set[str]) -> None:
        """`known_empty` has the empty clients that earlier rounds have named."""
        self._job, self._round, self._known_empty = job, round, known_empty
        # Under client-level privacy, a warning would tell who was sampled.
        self._warn: Callable[..., None] = _say_nothing if job.protects_clients() else log.warning
        self._busy: Counter[str] = Counter()
        self._totals = Totals()
        self._sums: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._empty: list[str] = []
        self._raised: dict[str, str] = {}
        self._left_out: dict[str, str] = {}
        self._memory: dict[str, dict[str, int]] = {}
        self._epsilon, self._budget_spent = 0.0, False
        self._by_client: dict[str, dict[str, float]] = {}

    def add(self, result: Result, clients: Sequence[ClientResult], pipeline: Pipeline) -> None:
        message, client_bytes = result.message, pipeline.client_bytes(self._round, clients)
        saved = download.saved_bytes() if (download := pipeline.stage(Download)) else 0
        for report in message.clients:
            if report.outcome == _Report.EMPTY:
                self._empty.append(report.client)
                if report.client not in self._known_empty and len(self._known_empty) < _NAMED_EMPTY:
                    self._known_empty.add(report.client)
                    self._warn("the client %r has no examples, so it never counts", report.client)
            elif report.outcome == _Report.RAISED:
                self._raised[report.client] = report.error
            if report.outcome in (_Report.NOT_FINITE, _Report.RAISED):
                self._left_out[report.client] = "raised" if report.outcome == _Report.RAISED else "not finite"
                why = report.error or "its update is not finite"
                self._warn("round %d leaves out the client %r: %.4000s", self._round, report.client, why)
        self._busy.update(result.seconds)
        self._totals.add(result.totals)
        self._epsilon = max(self._epsilon, message.epsilon)
        self._budget_spent |= message.budget_spent
        self._counts.update(dict(sorted(message.counts.items())))
        self._sums.update(clients=len(clients), examples=sum(client.examples for client in clients))
        self._sums.update(bytes_up=result.bytes_up, bytes_down=result.bytes_down, client_bytes_up=client_bytes)
        self._sums.update(client_bytes_down=len(result.work.clients) * (payload(result.work.version.tensors) - saved))
        peaks = self._memory.setdefault(result.worker.name, {"allocated": 0, "reserved": 0})
        peaks["allocated"] = max(peaks["allocated"], message.peak_allocated)
        peaks["reserved"] = max(peaks["reserved"], message.peak_reserved)
        if self._job.eval.per_client:
            self._by_client |= {client.id: client.metrics for client in clients}

    def add_sums(self, totals: Totals, counts: Mapping[str, int], examples: int) -> None:
        """Of all clients together, where their results hold none."""
        self._totals.add(totals)
        self._counts.update(counts)
        self._sums["examples"] += examples

    def leave_out(self, clients: Sequence[str], reason: str) -> None:
        self._left_out |= dict.fromkeys(clients, reason)

    def _answered(self, cohort: int, missing: Sequence[Work]) -> int:
        return cohort - len(self._raised) - sum(len(work.clients) for work in missing)

    def has_too_few(self, cohort: int, missing: Sequence[Work]) -> bool:
        return self._answered(cohort, missing) < (self._job.round.min_clients or bool(missing))

    def close(self, cohort: int, missing: Sequence[Work]) -> None:
        """Raises if too few of the cohort have answered."""
        absent, wanted = [client for work in missing for client in work.clients], self._job.round.min_clients
        self._left_out |= dict.fromkeys(absent, "no answer")
        if self.has_too_few(cohort, missing):
            answered = self._answered(cohort, missing)
            raise FedloomError(
                f"round {self._round} has answers from {answered} of its {cohort} clients, and round.min_clients asks "
                f"for {wanted or 1}. Missing: {some_of(sorted(self._left_out))}. Bring them back or raise "
                "round.timeout, then run the job again to resume."
            )
        if absent:
            self._warn("round %d closed without %s", self._round, some_of(absent))

    def refuse_futility(self, progress: Progress, clients: int, private: bool) -> None:
        """Skipping clients must not end in a model that nobody trained. `clients` is the roster's size."""
        if self._sums["clients"]:
            progress.trained, progress.idle_rounds, progress.failing = True, 0, []
            return
        failing = sorted({*progress.failing, *self._raised})[:_FAILING_CLIENTS]
        everyone = progress.idle_rounds + 1 >= _IDLE_ROUNDS and len(failing) >= min(clients, _FAILING_CLIENTS)
        # With privacy, clients' errors must not choose the round at which a run that has trained ends.
        untrained = not progress.trained and (everyone or self._round == self._job.rounds)
        # Updates that are not finite are a matter for `stop.diverged`.
        causes = self._raised or ({} if self._left_out else dict.fromkeys(self._empty, "it has no examples"))
        if (causes or failing) and (untrained or (everyone and not private)):
            client, reason = next(iter(causes.items())) if causes else (failing[0], "it raised an error")
            since = f"since round {self._round - progress.idle_rounds}" if progress.trained else "in any round"
            progress.futile = not progress.trained
            raise FedloomError(
                f"no client has counted {since}. Mend the cause, and run the job again. "
                f"By round {self._round}, it had left out the client {client!r}: {reason}"
            )
        progress.idle_rounds, progress.failing = progress.idle_rounds + 1, failing

    def line(self, metrics: Mapping[str, Any], model_bytes: int) -> Line:
        line: Line = {"round": self._round, "seconds": 0.0}
        line |= {key: self._sums[key] for key in SUMS}
        line["bytes_down"] += model_bytes
        line["train"] = self._totals.values(metrics)
        if self._job.protects_examples():
            line |= {"epsilon": self._epsilon, "budget_spent": self._budget_spent}
        elif self._round == 1 and self._sums["clients"] and not line["train"]:
            self._warn("no training metrics: they come from client.backward(), or from what train_client() returns")
        line["time"] = {part: seconds / len(self._memory) for part, seconds in self._busy.items()}  # a worker's mean
        extras = {
            "left_out": self._left_out,
            "empty": self._empty,
            "counts": dict(self._counts),
            "memory": self._memory,
        }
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


def with_log(line: Line, added: Mapping[str, Any]) -> Line:
    """The line with what the algorithm has put in `server.log`, as JSON data."""
    if taken := sorted(added.keys() & {*RESERVED, *SECTIONS, *(line.keys() & {"staleness", "simulated_seconds"})}):
        raise InputError(f"server.log[{taken[0]!r}] would replace a figure of the metrics line. Choose another name.")
    try:
        return line | json.loads(json.dumps(added, default=lambda value: value.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"server.log can hold only JSON values, tensors and arrays ({error})") from None
