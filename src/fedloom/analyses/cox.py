"""Cox's proportional hazards, with Efron's rule for ties.

Each client is a stratum with its own baseline hazard. So no time leaves a site, where a shared baseline would need a
sum at each event.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.analyses import newton
from fedloom.analyses.columns import (
    Columns,
    check_events,
    check_pooled_counts,
    check_survival,
    check_two_levels,
    survival_keys,
    table_of,
)
from fedloom.analyses.design import CompleteRows, Design, objection_to_weights
from fedloom.analysis import Analysis, PooledSites, SiteLimits, Sums
from fedloom.errors import InputError
from fedloom.system.text import counted


class Stratum:
    """The rows that are at risk at some event, the latest first. The risk set of an event is then a prefix."""

    def __init__(self, rows: CompleteRows, times: np.ndarray, events: np.ndarray) -> None:
        self.rows = rows
        order = np.argsort(-times, kind="stable")
        order = order[times[order] >= times[events].min(initial=np.inf)]
        self._x = torch.from_numpy(rows.x[order])
        # Its first row goes first, so that a constant column becomes exactly 0.
        self._x -= self._x[:1].clone()
        self._x -= self._x.mean(0)
        earliness = -times[order]
        failing = np.flatnonzero(events[order])
        distinct, firsts, ties, sizes = np.unique(
            earliness[failing], return_index=True, return_inverse=True, return_counts=True
        )
        self._failing = torch.from_numpy(failing)
        self._times = len(distinct)
        #: For each event: the place of its time, and the share of the events at that time which Efron counts as gone.
        self._ties = torch.from_numpy(ties)
        self._gone = torch.from_numpy((np.arange(len(failing)) - firsts[ties]) / sizes[ties])
        #: For each row: the place of the latest event's time at which it is at risk.
        self._entries = torch.from_numpy(np.searchsorted(distinct, earliness))

    def _by_time(self, places: Tensor, values: Tensor) -> Tensor:
        return values.new_zeros(self._times, *values.shape[1:]).index_add_(0, places, values)

    def _over_risk_sets(self, values: Tensor) -> Tensor:
        """For each event, the sum of the rows of `values` that are at risk."""
        at_risk = self._by_time(self._entries, values).cumsum(0)
        tied = self._by_time(self._ties, values[self._failing])
        return at_risk[self._ties] - self._gone[:, None] * tied[self._ties]

    def sums(self, estimates: Tensor) -> dict[str, Tensor]:
        x = self._x
        predictor = x @ estimates
        if len(x):
            predictor -= predictor.max()
        risk = predictor.exp()
        total_risk = self._over_risk_sets(risk[:, None])[:, 0]
        means = self._over_risk_sets(x * risk[:, None]) / total_risk[:, None]
        # With each row's expected number of events as its weight, no sum of squares is needed for each risk set.
        hazard = self._by_time(self._ties, 1 / total_risk).flip(0).cumsum(0).flip(0)[self._entries]
        hazard[self._failing] -= self._by_time(self._ties, self._gone / total_risk)[self._ties]
        expected = risk * hazard
        # The weights that the master chooses. Those in `expected` are uneven in any fit, if a few rows fail late.
        shares = risk * (len(self._failing) / risk.sum())
        return {
            "log_likelihood": (predictor[self._failing] - total_risk.log()).sum(),
            "score": (x[self._failing] - means).sum(0),
            "information": x.T @ (x * expected[:, None]) - means.T @ means,
            "_weights": torch.stack([shares.sum(), shares.square().sum()]),
        }


class Cox(Analysis):
    max_sums = newton.MAX_STEPS + 2

    def __init__(self, time: str, event: str) -> None:
        self.time = time
        self.event = event

    def task_keys(self, keys: Mapping[str, Any]) -> Mapping[str, Any]:
        return survival_keys(keys, self.time, [self.event])

    def start(self) -> None:
        task = table_of(self.task)
        check_two_levels(task, self.event, "analysis.event")
        self._design = Design(task, [self.time, self.event], has_intercept=False)

    # At a site

    def prepare(self, data: Columns) -> Stratum:
        rows = self._design.complete_rows(data)
        times = rows.outcomes[self.time]
        events = rows.outcomes[self.event]
        check_survival(times, events, self.time, self.event)
        return Stratum(rows, times, events == 1)

    def sums(self, data: Stratum, **question: Any) -> dict[str, Any]:
        if not question:
            return self._design.totals(data.rows) | {"events": data.rows.outcomes[self.event].sum()}
        return data.sums(torch.tensor(question["estimates"], dtype=torch.float64))

    def left_out(self, data: Stratum) -> np.ndarray:
        return data.rows.left_out

    def objection_to_data(self, clients: Sequence[Stratum], limits: SiteLimits) -> str | None:
        return self._design.objection([stratum.rows for stratum in clients], limits)

    def objection_to_sums(self, sums: Sums, limits: SiteLimits) -> str | None:
        return objection_to_weights(sums, limits)

    # On the master

    def run(self, sites: PooledSites) -> dict[str, Any]:
        names = self._design.names
        totals = sites.sum()
        self._design.check_totals(totals, sites.min_examples)
        events = int(totals["events"])
        check_events(events, self.event)
        check_pooled_counts([events], self.event, sites.min_examples)
        if events <= len(names):
            raise InputError(
                f"there are too few events: {events} for {counted(len(names), 'parameter')}. Add rows, or list fewer "
                "task.features."
            )
        fit = newton.maximize(lambda estimates: sites.sum(estimates=estimates), np.zeros(len(names)), names, events)
        return {
            "examples": int(totals["examples"]),
            "left_out": int(totals["left_out"]),
            "events": events,
            "log_likelihood": fit.log_likelihood,
            "coefficients": newton.coefficients(fit, names),
        }
