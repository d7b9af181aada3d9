"""When to stop early, which model is the best, and the run's summary. All follow from the metrics lines.

Values on other data cannot be compared. So the search for the best model starts afresh when the sites that are scored
change, when `eval.clients` or `eval.finetune` does, and when other clients have gone unscored for some evaluations.
"""

import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fedloom.config.job import Job
from fedloom.config.jobfile import flatten
from fedloom.config.protections import Protections
from fedloom.errors import InputError, suggest
from fedloom.evaluation.direction import lower_is_better, say_guess
from fedloom.evaluation.history import SECTIONS, STEERING, Line, logged
from fedloom.system.text import some_of

_DEFAULT_METRICS = [f"{section}.{name}" for section in STEERING[1:] for name in ("accuracy", "loss")]
#: Trouble that lasts for so many rounds or evaluations in a row is taken to stay.
_LASTING = 3
_WORST = re.compile(rf"(?:(?:{'|'.join(STEERING[1:])})\.)?worst\.(.+)")

log = logging.getLogger("fedloom")


def watches_training(job: Job) -> bool:
    """Whether `stop.metric` may name a figure of a round's training, and not of an evaluation."""
    name = job.stop.metric or "test."
    if name.startswith(("train.", "log.")):
        return True
    has_own_algorithm = ":" in job.algorithm.name  # which may log a figure of any name
    return has_own_algorithm and name.split(".")[0] not in SECTIONS


def worst_of(metric: str | None) -> str | None:
    """The `auroc` of `validation.worst.auroc`."""
    found = _WORST.fullmatch(metric or "")
    return found[1] if found else None


def _by_client(line: Line, section: str, name: str) -> dict[str, float | None]:
    """Each scored client's value, or None where that is not finite."""
    clients = line.get("per_client", {}).get(section, {})
    found = {client: values.get(name) for client, values in clients.items()}
    return {client: value if value is not None and math.isfinite(value) else None for client, value in found.items()}


def _why_no_figures(job: Job, private: bool, scores_global_model: bool) -> str:
    """Why a run has no figure of an evaluation to steer by, and what to do about it."""
    if not job.eval.every:
        return "eval.every is 0, so nothing is evaluated. Raise it."
    if private and not scores_global_model:
        return (
            "Under client-level privacy only the global model's test figures may steer a run, and with client.local "
            "that model is not scored. Remove the rules under 'stop'."
        )
    if Protections.of(job).noise_in_shares and job.tests_on_workers():
        return "Under client-level privacy with secure sums, sites give no figures. Set eval.where: master."
    if private:
        return (
            "Under client-level privacy only test figures may steer a run, and the task has no test data. Give it "
            "some, or remove the rules under 'stop'."
        )
    if not scores_global_model:
        return "With client.local only validation data is scored, and the task has none. Give it some."
    return "The task has no test or validation data."


@dataclass
class _State:
    """What the rules remember. It is JSON data, and part of each checkpoint.

    Its lists and dicts are replaced and never changed, since snapshots share them.
    """

    #: The keys under `stop` that this state depends on. The others may change on a resume.
    settings: list[Any]
    metric: str | None = None
    best: dict[str, Any] | None = None
    #: The clients whose code raised, or that had no value to be the worst, in the evaluation that made the best.
    unscored: list[str] = field(default_factory=list)
    #: The evaluations in a row in which further clients were unscored.
    lacking: int = 0
    #: The clients that the last evaluation lacked.
    lacked: list[str] = field(default_factory=list)
    #: The metric's last `stop.last` values.
    recent: list[float] = field(default_factory=list)
    #: The evaluations since the best one.
    stale: int = 0
    #: The round that first reached `stop.target`.
    reached: int | None = None
    #: The rounds in a row in which no client counted, and some had values that were not finite.
    hopeless: int = 0
    #: The losses that have ever been finite, and whether one of those is not finite now.
    finite_losses: list[str] = field(default_factory=list)
    broken: bool = False
    #: The last line's round and accuracy.
    round: int = 0
    accuracy: float | None = None


class Monitor:
    def __init__(self, job: Job, private: bool = False, scores_global_model: bool = True) -> None:
        rules = self._rules = job.stop
        # Clients' own metrics are outside the privacy guarantee, so they must not choose the model.
        self._sections = ("test",) if private else STEERING
        self._why_no_figures = _why_no_figures(job, private, scores_global_model)
        self._last_round = job.rounds
        self._after_training = watches_training(job)
        #: How the names of the figures begin that are measured on the sites' data.
        self._at_sites: tuple[str, ...] = ("validation.", "personal.")
        if job.tests_on_workers():
            self._at_sites += ("test.",)
        #: Such figures would choose the luckiest noise, so unless the job asks for that, the last model is the best.
        self._is_noisy_at_sites = bool(Protections.of(job).noise_at_site) and not (rules.metric or rules.patience)
        self._state = _State([rules.metric, rules.mode, rules.target, rules.last])
        self.reason: str | None = None
        self._warned = False
        self._worst_of = worst_of(rules.metric)
        #: The clients that a warning has named for having no value.
        self._valueless: set[str] = set()

    def snapshot(self) -> dict[str, Any]:
        return dict(vars(self._state))

    def restore(self, snapshot: Mapping[str, Any] | None) -> bool:
        """False if it was made under other settings, so that the lines must be watched again."""
        if not snapshot or snapshot["settings"] != self._state.settings:
            return False
        self._state = _State(**snapshot)
        self._decide()
        return True

    @property
    def best_round(self) -> int | None:
        return self._state.best["round"] if self._state.best else None

    @property
    def metric(self) -> str | None:
        """The full name of the metric that chooses the best model, once a line has had it."""
        return self._state.metric

    def _choose_metric(self, values: dict[str, Any], line: Line) -> None:
        rules = self._rules
        named = self._rules.metric
        candidates = _DEFAULT_METRICS
        if named:
            candidates = [named] + [f"{section}.{named}" for section in (*STEERING[1:], "log")]
        metric = next((name for name in candidates if name in values), None)
        self._state.metric = metric
        if metric and named and not rules.mode:
            say_guess(metric, "stop.mode")
        is_needed = named or rules.target is not None or rules.patience
        if metric is None and is_needed and self._should_have_metric(line):
            hint = suggest(named, values) if values else self._why_no_figures
            if self._worst_of:
                hint = f"It needs the metric '{self._worst_of}' on data that is divided by client. {hint}"
            raise InputError(f"stop.metric: the run has no metric '{named or 'test.loss'}'. {hint}")

    def _should_have_metric(self, line: Line) -> bool:
        """Whether a line without the metric shows that the run will never have it."""
        if "unscored" in line or line.get("updated") is False:
            return False
        if self._worst_of:  # lines from before a resume may lack the clients' own figures
            return "per_client" in line and any(section in line for section in STEERING[1:])
        if (self._rules.metric or "").startswith("log."):  # an algorithm may log it in some rounds only
            return False
        return "train" in line if self._after_training else line["round"] == 0

    def watch(self, line: Line) -> bool:
        """Take in a round. True if its model is the best so far."""
        state = self._state
        values = self._values(line)
        if state.metric is None:
            self._choose_metric(values, line)
        clients_changed = "new_clients" in line or "retired_clients" in line
        if clients_changed and (state.metric or "").startswith(self._at_sites):
            self.start_afresh(line["round"], "the clients have changed")
        improved = state.metric in values and self._follow(line, values[state.metric])
        self._watch_divergence(line, values)
        self._watch_accuracy(line, values)
        state.round = line["round"]
        self._decide()
        return improved

    def _values(self, line: Line) -> dict[str, float]:
        """The line's figures that may steer the run, under their dotted names."""
        values = self._worst_values(line)
        for section in self._sections:
            for name, value in line.get(section, {}).items():
                values[f"{section}.{name}"] = math.nan if value is None else value
        for name, value in flatten(logged(line), "log.").items():
            if type(value) in (int, float):
                values[name] = value
        return values

    def _worst_values(self, line: Line) -> dict[str, float]:
        name = self._worst_of
        if not name:
            return {}
        worst = max if lower_is_better(name, self._rules.mode) else min
        values = {}
        for section in self._sections:
            if section == "train" or name not in line.get(section, {}):
                continue
            if by_client := _by_client(line, section, name):
                finite = [value for value in by_client.values() if value is not None]
                values[f"{section}.worst.{name}"] = worst(finite, default=math.nan)
        return values

    def _watch_divergence(self, line: Line, values: dict[str, float]) -> None:
        state = self._state
        reasons = [*line.get("left_out", {}).values(), *line.get("uncounted", {})]
        all_broke = "train" in self._sections and not line.get("clients") and "not finite" in reasons
        state.hopeless = state.hopeless + 1 if all_broke else 0
        losses = {name for name in values if name.endswith(".loss") and not name.startswith("log.")}
        finite = {name for name in losses if math.isfinite(values[name])}
        # A loss that never was finite comes from a flaw in some data, not from training.
        state.broken = any(name in state.finite_losses for name in losses - finite)
        state.finite_losses = sorted(finite.union(state.finite_losses))

    def _watch_accuracy(self, line: Line, values: dict[str, float]) -> None:
        """For `stop.chance`."""
        section = next((section for section in STEERING[1:] if f"{section}.accuracy" in values), None)
        if section:
            self._state.accuracy = None if _absent(line, section) else values[f"{section}.accuracy"]
            return
        self._state.accuracy = None
        if self._rules.chance and line["round"] == 0 and not any(_absent(line, other) for other in STEERING):
            raise InputError("stop.chance needs a metric named 'accuracy' on test or validation data")

    def _without_value(self, line: Line, section: str) -> set[str]:
        """The clients with no value. They count as unscored, or a model could win by giving its worst client none."""
        found = _by_client(line, section, self._worst_of) if self._worst_of else {}
        clients = {client for client, value in found.items() if value is None}
        if new := sorted(clients - self._valueless):
            log.warning("%s leaves out %s, for which it has no value", self._state.metric, some_of(new))
            self._valueless |= clients
        return clients

    def _decide(self) -> None:
        rules = self._rules
        state = self._state
        if rules.diverged and (state.broken or state.hopeless >= _LASTING):
            self.reason = "diverged"
        elif state.reached is not None:
            self.reason = "target"
        elif rules.patience and state.stale >= rules.patience:
            self.reason = "patience"
        elif self._is_at_chance():
            self.reason = "chance"
        else:
            self.reason = None

    def _is_at_chance(self) -> bool:
        chance = self._rules.chance
        state = self._state
        if chance is None or state.accuracy is None:
            return False
        return state.round >= chance.round and state.accuracy <= chance.accuracy

    def start_afresh(self, round: int, why: str) -> None:
        """Forget the best value, since the values from `round` on are measured on other data."""
        if self._state.best:
            log.info("from round %d on, the best model is chosen afresh, since %s", round, why)
            self._state.best = None
            self._state.recent = []
            self._state.stale = 0

    def _passes_over(self, round: int, unscored: list[str], lacks_a_site: bool) -> bool:
        """An evaluation that lacks further clients is passed over. If that lasts, the rest become the new measure."""
        state = self._state
        if lacks_a_site and unscored != state.lacked:  # sites that come and go are no lasting loss
            state.lacking = 0
        state.lacked = unscored
        lacks_more = (lacks_a_site or state.best is not None) and not set(unscored) <= set(state.unscored)
        state.lacking = state.lacking + 1 if lacks_more else 0
        # The starting model must not stay the best merely because no other was compared with it.
        is_last_chance = lacks_a_site and round == self._last_round and not (self.best_round or state.stale)
        return 0 < state.lacking < _LASTING and not is_last_chance

    def _follow(self, line: Line, value: float) -> bool:
        """Take in the metric's value. True if it is the best so far."""
        state = self._state
        rules = self._rules
        round = line["round"]
        section = (state.metric or "").partition(".")[0]
        unscored = sorted({*line.get("unscored", {}).get(section, {}), *self._without_value(line, section)})
        if self._passes_over(round, unscored, _absent(line, section)):
            return False
        if not math.isfinite(value):
            if round and not (state.best or self._warned):
                log.warning("%s has had no finite value so far, so there is no best model", state.metric)
                self._warned = True
            return False
        if state.best and unscored != state.unscored:
            self.start_afresh(round, "other clients are scored now")
        state.lacking = 0
        sign = -1 if lower_is_better(state.metric or "", rules.mode) else 1
        state.recent = [*state.recent, value][-rules.last :]
        if state.reached is None and rules.target is not None and sign * value >= sign * rules.target:
            state.reached = round
        is_noisy = self._is_noisy_at_sites and (state.metric or "").startswith(self._at_sites)
        improved = is_noisy or state.best is None or sign * value > sign * state.best["value"]
        if improved:
            state.best = {"round": round, "value": value} | ({"noisy": True} if is_noisy else {})
            state.unscored = unscored
        state.stale = 0 if improved else state.stale + 1
        return improved

    def summary(self) -> dict[str, Any]:
        state = self._state
        rules = self._rules
        if state.best is None and (rules.metric or rules.target is not None or rules.patience):
            name = state.metric or rules.metric or "stop.metric"
            log.warning("%s never had a value, so there is no best model, and the rules under 'stop' did nothing", name)
        elif state.best and state.lacking:
            log.warning("the last evaluation lacked %s, so it had no say in the best model", some_of(state.lacked))
        return {
            "reason": self.reason or "rounds",
            "metric": state.metric,
            "rounds_to_target": state.reached,
            "best": state.best,
            "mean_of_last": sum(state.recent) / len(state.recent) if state.recent else None,
        }


def _absent(line: Line, section: str) -> bool:
    """Whether a site was missing from the evaluation, which then decides nothing unless that lasts."""
    return any(reason != "raised" for reason in line.get("unscored", {}).get(section, {}).values())
