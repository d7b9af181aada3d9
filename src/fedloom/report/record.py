"""One pass over a run's metrics, keeping what the report shows."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedloom.config.jobfile import flatten
from fedloom.evaluation.direction import lower_is_better
from fedloom.evaluation.history import ANSWERS, EPSILONS, SECTIONS, Line, logged
from fedloom.report.run import RunReader, numbers_in
from fedloom.system.text import some_of

_MAX_EVENTS = 100
_LATEST_ANSWERS = 3
_MAX_LOGGED = 20  # charts from an algorithm's log, which may have a value for each client


@dataclass(frozen=True)
class Moment:
    """The end of a round: what the run had spent by then, and what it measured."""

    seconds: float
    bytes: float
    metrics: dict[str, float]
    #: The seconds on the clock of `simulate`.
    simulated: float | None = None


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _events(line: Line) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for client, reason in _mapping(line.get("left_out")).items():
        by_reason.setdefault(str(reason), []).append(client)
    events = [f"left out {some_of(clients)} ({reason})" for reason, clients in by_reason.items()]
    for reason, count in _mapping(line.get("uncounted")).items():
        if reason != "empty":
            events.append(f"left out {count} of the clients ({reason})")
    for section, clients in _mapping(line.get("unscored")).items():
        events.append(f"{section} lacks {some_of(list(_mapping(clients)))}")
    if line.get("retired_clients"):
        events.append("a site was retired")
    lost = line.get("lost_workers")
    if isinstance(lost, list) and lost:
        noun = "worker" if len(lost) == 1 else "workers"
        events.append(f"lost the {noun} {some_of(lost)}")
    if line.get("updated") is False:
        events.append("no client counted, so the model stayed as it was")
    broken = [
        f"{part} {name}" for part in SECTIONS for name, value in _mapping(line.get(part)).items() if value is None
    ]
    if broken:
        events.append(f"not finite: {', '.join(broken)}")
    return events


def charted(line: Line) -> dict[str, float]:
    """The numbers of a line that get a curve."""
    metrics = numbers_in({key: line.get(key) for key in EPSILONS})
    for section in SECTIONS:
        metrics |= numbers_in(flatten(_mapping(line.get(section))), f"{section}/")
    metrics |= numbers_in(logged(line), "log/")
    return metrics


def chart_order(names: Collection[str]) -> list[str]:
    """Those of evaluations come first."""
    too_many = [name for name in names if name.startswith("log/")][_MAX_LOGGED:]
    evaluated = tuple(f"{section}/" for section in SECTIONS[1:])
    return sorted(set(names) - set(too_many), key=lambda name: (not name.startswith(evaluated), name))


class RunHistory:
    def __init__(self, run: RunReader, name: str) -> None:
        self.run = run
        self.name = name
        self.moments: dict[int, Moment] = {}
        self.seconds = self.bytes = 0.0
        #: Seconds by what they were spent on.
        self.time: Counter[str] = Counter()
        #: The first rounds with a failure, and how many there were in all.
        self.events: list[tuple[int, str]] = []
        self.troubled_rounds = 0
        #: By section, the latest metrics of each client.
        self.by_client: dict[str, dict[str, Any]] = {}
        #: Each metric's last value, unless that is not finite.
        self.latest: dict[str, float] = {}
        #: By prompt and reference: the round and the text of the first answer, and of the latest few.
        self.answers: dict[tuple[str, str], list[tuple[int, str]]] = {}
        self._newest: Line = {}
        for line in run.lines():
            self._add(line)
            self._newest |= line

    @cached_property
    def last(self) -> dict[str, float]:
        """Each number in the lines under its dotted path, from the last line that has the path's first part."""
        metrics = {name.replace("/", ".", 1): value for name, value in self.latest.items()}
        return numbers_in(flatten(self._newest)) | metrics

    @property
    def intervals(self) -> Any:
        """Those of the last evaluation, by section and metric."""
        return self._newest.get("intervals")

    def series(self, metric: str) -> list[tuple[int, float]]:
        """The rounds that measured a metric, such as `test.loss`, with its values."""
        key = metric.replace(".", "/", 1)
        return [(round, moment.metrics[key]) for round, moment in sorted(self.moments.items()) if key in moment.metrics]

    def value(self, name: str) -> float | None:
        """One of `last`, the best of a series as `best.test.loss`, or the worst client's as `test.worst.loss`."""
        if name.startswith("best."):
            metric = name.removeprefix("best.")
            values = [value for _, value in self.series(metric)]
            best = min if lower_is_better(metric) else max
            return best(values, default=None)
        section, of_worst, metric = name.partition(".worst.")
        if of_worst and self.by_client.get(section):
            clients = [numbers_in(figures) for figures in self.by_client[section].values()]
            worst = max if lower_is_better(metric) else min
            return worst((figures[metric] for figures in clients if metric in figures), default=None)
        return self.last.get(name)

    def _add(self, line: Line) -> None:
        spent = numbers_in({key: value for key, value in line.items() if "seconds" in key or "bytes_" in key})
        self.seconds += spent.get("seconds", 0)
        # The clients' bytes are preferred, since the workers' depend on how many workers there were.
        self.bytes += sum(spent.get(f"client_{key}", spent.get(key, 0)) for key in ("bytes_up", "bytes_down"))
        metrics = charted(line)
        self.moments[line["round"]] = Moment(self.seconds, self.bytes, metrics, spent.get("simulated_seconds"))
        self.latest = {name: value for name, value in self.latest.items() if name.split("/")[0] not in line} | metrics
        self.time.update(numbers_in(line.get("time")))
        for section, clients in _mapping(line.get("per_client")).items():
            self.by_client.setdefault(section, {}).update(_mapping(clients))
        if isinstance(line.get(ANSWERS), list):
            self._add_answers(line["round"], line[ANSWERS])
        if events := _events(line):
            self.troubled_rounds += 1
            if len(self.events) < _MAX_EVENTS:
                self.events.append((line["round"], "; ".join(events)))

    def _add_answers(self, round: int, answers: list[Any]) -> None:
        for said in map(_mapping, answers):
            if "answer" in said:
                question = str(said.get("prompt")), str(said.get("reference"))
                kept = self.answers.setdefault(question, [])
                kept.append((round, str(said["answer"])))
                del kept[1:-_LATEST_ANSWERS]
