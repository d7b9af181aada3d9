"""Generalized linear models with their canonical links: linear, logistic and Poisson regression.

The columns are centred on their pooled means, so that large, close values lose no digits in the sums of products.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedloom.analyses import newton
from fedloom.analyses.columns import Columns, check_events, check_pooled_counts, check_two_levels, is_binary, table_of
from fedloom.analyses.design import BLOCK, CompleteRows, Design, objection_to_weights
from fedloom.analyses.newton import Fit
from fedloom.analysis import Analysis, PooledSites, SiteLimits, Sums
from fedloom.errors import InputError

#: Residuals below this share of the target's variance are rounding.
_EXACT_FIT = 1e-24


class _Parts(NamedTuple):
    """For each row."""

    log_likelihood: Tensor
    residual: Tensor
    weight: Tensor


def _gaussian(predictor: Tensor, y: Tensor) -> _Parts:
    """At a variance of 1, and without the constant."""
    residual = y - predictor
    return _Parts(-residual.square() / 2, residual, torch.ones_like(y))


def _binomial(predictor: Tensor, y: Tensor) -> _Parts:
    """No probability is taken from 1, where a small one would be lost."""
    sign = 2 * y - 1
    margin = sign * predictor
    miss = torch.sigmoid(-margin)
    return _Parts(torch.nn.functional.logsigmoid(margin), sign * miss, miss * torch.sigmoid(margin))


def _poisson(predictor: Tensor, y: Tensor) -> _Parts:
    mean = predictor.exp()
    return _Parts(y * predictor - mean - torch.lgamma(y + 1), y - mean, mean)


_FAMILIES = {"gaussian": _gaussian, "binomial": _binomial, "poisson": _poisson}


class Glm(Analysis):
    max_sums = newton.MAX_STEPS + 2

    def __init__(self, family: Literal["binomial", "gaussian", "poisson"]) -> None:
        self.family = family
        if family == "gaussian":
            self.max_sums = 3

    def start(self) -> None:
        task = table_of(self.task)
        self._target = task.schema.target.name
        self._design = Design(task, [self._target], has_intercept=True)
        if self.family == "binomial":
            check_two_levels(task, self._target, "task.classes")
        elif self._target in task.levels:
            raise InputError(f"analysis.family: {self.family} is for a target that is a number. Remove task.classes.")

    # At a site

    def prepare(self, data: Columns) -> CompleteRows:
        rows = self._design.complete_rows(data)
        y = rows.outcomes[self._target]
        if self.family == "binomial" and not is_binary(y):
            raise InputError(
                f"analysis.family: binomial needs a target of 0 and 1, and '{self._target}' has other values. List "
                "them in task.classes, with the event second, as in [0, [1, 2]]."
            )
        if self.family == "poisson" and (y < 0).any():
            raise InputError(f"analysis.family: poisson is for counts, and '{self._target}' has a value below 0.")
        return rows

    def sums(self, data: CompleteRows, **question: Any) -> dict[str, Any]:
        y = data.outcomes[self._target]
        if not question:
            return self._design.totals(data) | {"target": y.sum()}
        centre = torch.tensor(question["centre"], dtype=torch.float64)
        estimates = torch.tensor(question["estimates"], dtype=torch.float64)
        size = len(estimates)
        sums = {
            "log_likelihood": estimates.new_zeros(()),
            "score": estimates.new_zeros(size),
            "information": estimates.new_zeros(size, size),
            "_weights": estimates.new_zeros(2),
        }
        room = estimates.new_ones(min(BLOCK, len(y)), size)
        for start in range(0, len(y), BLOCK):
            block = torch.from_numpy(data.x[start : start + BLOCK])
            x = room[: len(block)]
            torch.sub(block, centre, out=x[:, 1:])
            parts = _FAMILIES[self.family](x @ estimates, torch.from_numpy(y[start : start + BLOCK]))
            sums["log_likelihood"] += parts.log_likelihood.sum()
            sums["score"] += parts.residual @ x
            sums["information"].addmm_(x.T, x * parts.weight[:, None])
            sums["_weights"] += torch.stack([parts.weight.sum(), parts.weight.square().sum()])
        return sums

    def left_out(self, data: CompleteRows) -> np.ndarray:
        return data.left_out

    def objection_to_data(self, clients: Sequence[CompleteRows], limits: SiteLimits) -> str | None:
        return self._design.objection(clients, limits)

    def objection_to_sums(self, sums: Sums, limits: SiteLimits) -> str | None:
        return objection_to_weights(sums, limits)

    # On the master

    def run(self, sites: PooledSites) -> dict[str, Any]:
        names = self._design.names
        totals = sites.sum()
        self._design.check_totals(totals, sites.min_examples)
        examples = int(totals["examples"])
        centre = totals["columns"] / examples
        start = np.zeros(len(names))
        start[0], variance = self._without_features(float(totals["target"]), examples, sites.min_examples)

        def sums_at(estimates: np.ndarray) -> Sums:
            return sites.sum(centre=centre, estimates=estimates)

        if self.family == "gaussian":
            fit = self._least_squares(sums_at, start, examples)
        else:
            fit = newton.maximize(sums_at, start, names, examples * variance)
        uncentring = np.eye(len(names))
        uncentring[0, 1:] = -centre
        fit = Fit(uncentring @ fit.estimates, uncentring @ fit.covariance @ uncentring.T, fit.log_likelihood)
        return {
            "examples": examples,
            "left_out": int(totals["left_out"]),
            "log_likelihood": fit.log_likelihood,
            "coefficients": newton.coefficients(fit, names),
        }

    def _without_features(self, total: float, examples: int, minimum: int) -> tuple[float, float]:
        """The intercept that fits the target's mean, and each row's weight there."""
        mean = total / examples
        if self.family == "gaussian":
            return mean, 1.0
        check_events(total, self._target)
        if self.family == "poisson":
            return math.log(mean), mean
        if total == examples:
            raise InputError(f"every row without a gap has the event in '{self._target}'. Check task.classes.")
        check_pooled_counts([total, examples - total], self._target, minimum)
        return math.log(mean / (1 - mean)), mean * (1 - mean)

    def _least_squares(self, sums_at: Callable[[np.ndarray], Sums], start: np.ndarray, examples: int) -> Fit:
        """One step solves it. The second sum has the residuals themselves, and mends the first step's rounding."""
        first = sums_at(start)
        white = newton.whitening(first["information"], self._design.names)
        inverse = white.T @ white
        estimates = start + inverse @ first["score"]
        second = sums_at(estimates)
        step = inverse @ second["score"]
        squares = float(-2 * second["log_likelihood"] - step @ second["score"])
        if squares <= _EXACT_FIT * -2 * first["log_likelihood"] or squares <= 0:
            raise InputError(
                f"'{self._target}' is constant or follows exactly from task.features, so there are no errors to "
                "estimate. Remove the column that gives it away."
            )
        log_likelihood = -examples / 2 * (math.log(2 * math.pi * squares / examples) + 1)
        return Fit(estimates + step, inverse * squares / (examples - len(start)), log_likelihood)
