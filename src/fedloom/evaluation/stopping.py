"""When to stop early, and the run's summary. Both follow from the metrics lines alone, so a resume replays them."""

import math
from collections import deque
from typing import Any

from fedloom.config.job import Job
from fedloom.errors import InputError, suggest
from fedloom.evaluation.direction import lower_is_better
from fedloom.evaluation.history import Line

_DEFAULT_METRICS = ("test.accuracy", "test.loss", "validation.accuracy", "validation.loss")
_HOPELESS_ROUNDS = 3


def check_settings(job: Job) -> None:
    watches = job.stop.target is not None or job.stop.patience
    if not job.eval.every and (job.stop.chance or (watches and not (job.stop.metric or "").startswith("train."))):
        raise InputError("the rules under 'stop' need evaluations, and eval.every is 0. Raise it, or remove them.")


class Monitor:
    def __init__(self, job: Job, private: bool = False) -> None:
        self._rules = job.stop
        # Clients' own metrics are outside the privacy guarantee, so they must not choose the model.
        self._sections = ("test",) if private else ("test", "validation", "train")
        self.reason: str | None = None
        self._metric: str | None = None
        self._best: dict[str, Any] | None = None
        self._recent: deque[float] = deque(maxlen=job.stop.last)
        self._stale = self._hopeless = 0
        self._finite_losses: set[str] = set()
        self._reached: int | None = None

    def _choose_metric(self, values: dict[str, Any], line: Line) -> None:
        rules, named = self._rules, self._rules.metric
        candidates = (named, f"test.{named}", f"validation.{named}") if named else _DEFAULT_METRICS
        self._metric = next((name for name in candidates if name in values), None)
        awaited = "train" not in line if (named or "").startswith("train.") else line["round"] > 0
        if self._metric is None and not awaited and (named or rules.target is not None or rules.patience):
            hint = suggest(named, values) if values else "The task has no test or validation data."
            raise InputError(f"stop.metric: the run has no metric '{named or 'test.loss'}'. {hint}")

    def watch(self, line: Line) -> bool:
        """Take in a round. True if its model is the best so far."""
        values = {
            f"{section}.{name}": math.nan if value is None else value
            for section in self._sections
            for name, value in line.get(section, {}).items()
        }
        if self._metric is None:
            self._choose_metric(values, line)
        value = values.get(self._metric or "", math.nan)
        improved = math.isfinite(value) and self._follow(line["round"], value)

        all_broke = (
            "train" in self._sections and not line.get("clients") and "not finite" in line.get("left_out", {}).values()
        )
        self._hopeless = self._hopeless + 1 if all_broke else 0
        losses = {name: math.isfinite(loss) for name, loss in values.items() if name.endswith(".loss")}
        # A loss that never was finite comes from a flaw in some data, not from training.
        broken = any(not losses.get(name, True) for name in self._finite_losses)
        self._finite_losses |= {name for name, finite in losses.items() if finite}
        if self._rules.diverged and (broken or self._hopeless >= _HOPELESS_ROUNDS):
            self.reason = "diverged"
        elif self._reached is not None:
            self.reason = "target"
        elif self._rules.patience and self._stale >= self._rules.patience:
            self.reason = "patience"
        elif self._at_chance(line, values):
            self.reason = "chance"
        else:
            self.reason = None
        return improved

    def _follow(self, round: int, value: float) -> bool:
        mode = self._rules.mode or ("min" if lower_is_better(self._metric or "") else "max")
        sign, target = 1 if mode == "max" else -1, self._rules.target
        self._recent.append(value)
        if self._reached is None and target is not None and sign * value >= sign * target:
            self._reached = round
        improved = self._best is None or sign * value > sign * self._best["value"]
        if improved:
            self._best = {"round": round, "value": value}
        self._stale = 0 if improved else self._stale + 1
        return improved

    def _at_chance(self, line: Line, values: dict[str, float]) -> bool:
        if (rule := self._rules.chance) is None:
            return False
        accuracy = values.get("test.accuracy", values.get("validation.accuracy"))
        if accuracy is None and line["round"] == 0:
            raise InputError("stop.chance needs a metric named 'accuracy' on test or validation data")
        return accuracy is not None and line["round"] >= rule.round and accuracy <= rule.accuracy

    def summary(self) -> dict[str, Any]:
        return {
            "reason": self.reason or "rounds",
            "metric": self._metric,
            "rounds_to_target": self._reached,
            "best": self._best,
            "mean_of_last": sum(self._recent) / len(self._recent) if self._recent else None,
        }
