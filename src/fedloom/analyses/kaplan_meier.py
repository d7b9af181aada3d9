"""Kaplan-Meier curves and the log-rank test, from counts of events and censorings on a public grid of times."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, FiniteFloat

from fedloom.analyses.columns import (
    Columns,
    check_events,
    check_pooled_counts,
    check_survival,
    check_two_levels,
    complete_rows,
    objection_to_column,
    survival_keys,
    table_of,
)
from fedloom.analyses.design import ROWS_PER_PARAMETER
from fedloom.analyses.newton import Z
from fedloom.analysis import MAX_VALUES, Analysis, PooledSites, SiteLimits
from fedloom.errors import InputError

#: A column of groups that task.categories does not list has whole numbers below this.
_NUMBERED_GROUPS = 100
#: The first sum counts the rows by the power of two that their time is below, in steps. The last takes all the rest.
_POWERS = MAX_VALUES.bit_length() + 1


class _Rows(NamedTuple):
    groups: np.ndarray
    #: The times, in steps of the grid.
    cells: np.ndarray
    events: np.ndarray
    #: The places of the rows with a gap.
    left_out: np.ndarray


class KaplanMeier(Analysis):
    max_sums = 2

    def __init__(self, time: str, event: str, step: Annotated[FiniteFloat, Field(gt=0)], by: str | None = None) -> None:
        self.time = time
        self.event = event
        self.step = step
        self.by = by
        self._others = [event, by] if by else [event]

    def task_keys(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        return survival_keys(keys, self.time, self._others)

    def start(self) -> None:
        task = table_of(self.task)
        check_two_levels(task, self.event, "analysis.event")
        numbered = [str(number) for number in range(_NUMBERED_GROUPS)]
        self._names = task.levels.get(self.by, numbered) if self.by else ["all"]

    # At a site

    def prepare(self, data: Columns) -> _Rows:
        complete = complete_rows(data, [self.time, *self._others])
        times = data[self.time][complete]
        events = data[self.event][complete]
        check_survival(times, events, self.time, self.event)
        groups = data[self.by][complete] if self.by else np.zeros(len(times))
        if not np.isin(groups, np.arange(len(self._names))).all():
            raise InputError(
                f"analysis.by: '{self.by}' has other values than whole numbers from 0 to {_NUMBERED_GROUPS - 1}. List "
                "its values in task.categories."
            )
        # The factor keeps 1.1 in the eleventh step of 0.1, although the quotient is a little more.
        cells = np.ceil(times / self.step * (1 - 1e-14)).clip(max=2 ** (_POWERS - 2))
        return _Rows(groups.astype(int), cells.astype(int), events.astype(int), np.flatnonzero(~complete))

    def sums(self, data: _Rows, **question: Any) -> dict[str, Any]:
        if not question:
            return {
                "left_out": len(data.left_out),
                "events": data.events.sum(),
                "groups": np.bincount(data.groups, minlength=len(self._names)),
                "powers": np.bincount(np.frexp(data.cells)[1], minlength=_POWERS),
            }
        groups = question["groups"]
        cells = question["cells"]
        if 2 * len(groups) * cells > MAX_VALUES:
            raise self._too_fine()
        counts = np.zeros((2, len(groups), cells))
        for at, group in enumerate(groups):
            for event in (0, 1):
                own = data.cells[(data.groups == group) & (data.events == event)]
                counts[event, at] = np.bincount(own, minlength=cells)[:cells]
        return {"censored": counts[0], "events": counts[1]}

    def _too_fine(self) -> InputError:
        return InputError(
            f"analysis.step: {self.step:g} makes too fine a grid for the longest time, since groups times steps "
            f"must be under {MAX_VALUES // 2:,}. Raise it."
        )

    def left_out(self, data: _Rows) -> np.ndarray:
        return data.left_out

    def objection_to_data(self, clients: Sequence[_Rows], limits: SiteLimits) -> str | None:
        groups = np.concatenate([rows.groups for rows in clients])
        events = np.concatenate([rows.events for rows in clients])
        minimum = limits.min_examples
        if len(groups) < minimum:
            return f"the site has too few rows: it needs {minimum} without a gap."
        if limits.masked:
            return None
        of_groups = objection_to_column(groups, self.by or "", True, minimum)
        return of_groups or objection_to_column(events, self.event, True, minimum)

    # On the master

    def run(self, sites: PooledSites) -> dict[str, Any]:
        totals = sites.sum()
        examples = int(totals["groups"].sum())
        groups = np.flatnonzero(totals["groups"])
        if examples < ROWS_PER_PARAMETER * max(1, len(groups)):
            raise InputError(
                f"there are too few rows: {examples:,} have no gap, and each curve needs {ROWS_PER_PARAMETER}. Add "
                "rows, or join groups."
            )
        check_events(float(totals["events"]), self.event)
        check_pooled_counts(totals["events"], self.event, sites.min_examples)
        check_pooled_counts(totals["groups"], self.by or self.time, sites.min_examples)
        above_longest = 2 ** int(np.flatnonzero(totals["powers"])[-1])
        cells = min(above_longest, MAX_VALUES // (2 * len(groups)))
        if cells <= above_longest // 2:
            raise self._too_fine()

        counts = sites.sum(groups=groups, cells=cells)
        events = counts["events"]
        censored = counts["censored"]
        at_risk = (events + censored)[:, ::-1].cumsum(1)[:, ::-1]
        if at_risk[:, 0].sum() < examples:
            raise self._too_fine()
        curves = map(self._curve, at_risk, events, censored)
        return {
            "examples": examples,
            "left_out": int(totals["left_out"]),
            "events": int(totals["events"]),
            "curves": {self._names[group]: curve for group, curve in zip(groups, curves, strict=True)},
            "log_rank": _log_rank(at_risk, events),
        }

    def _curve(self, at_risk: np.ndarray, events: np.ndarray, censored: np.ndarray) -> dict[str, Any]:
        """At the times where a row ends. The band is Greenwood's, on the log-log scale."""
        cells = np.flatnonzero(events + censored)
        at_risk = at_risk[cells]
        events = events[cells]
        times = [float(f"{cell * self.step:.15g}") for cell in cells]
        survival = np.cumprod(1 - events / at_risk)
        inside = (survival > 0) & (survival < 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            spread = np.where(inside, np.sqrt(np.cumsum(events / (at_risk * (at_risk - events)))), 0)
            power = np.where(inside, np.exp(-Z * spread / np.log(survival)), 1)
        halved = np.flatnonzero(survival <= 0.5 + 1e-12)
        return {
            "examples": int(at_risk[0]),
            "median": times[halved[0]] if len(halved) else None,
            "time": times,
            "at_risk": at_risk.astype(int).tolist(),
            "events": events.astype(int).tolist(),
            "censored": censored[cells].astype(int).tolist(),
            "survival": survival.tolist(),
            "error": (survival * spread).tolist(),
            "low": (survival**power).tolist(),
            "high": (survival ** (1 / power)).tolist(),
        }


def _log_rank(at_risk: np.ndarray, events: np.ndarray) -> dict[str, float] | None:
    """None unless two groups are at risk at some event that one of their rows outlives."""
    telling = (events.sum(0) > 0) & (at_risk.sum(0) > 1)
    everyone = at_risk.sum(0)[telling]
    failing = events.sum(0)[telling]
    shares = at_risk[:, telling] / everyone
    excess = (events[:, telling] - shares * failing).sum(1)
    weighted = shares * failing * (everyone - failing) / (everyone - 1)
    covariance = np.diag(weighted.sum(1)) - weighted @ shares.T
    values, vectors = np.linalg.eigh(covariance)
    positive = values > 1e-12 * weighted.sum()
    if not positive.any():
        return None
    statistic = float(((excess @ vectors)[positive] ** 2 / values[positive]).sum())
    freedom = int(positive.sum())
    halves = torch.tensor([freedom / 2, statistic / 2], dtype=torch.float64)
    return {"statistic": statistic, "degrees_of_freedom": freedom, "p": float(torch.special.gammaincc(*halves))}
