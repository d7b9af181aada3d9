"""Newton's method on pooled sums, and the table of coefficients. It names what has no estimate, and gives no number."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fedloom.analyses.design import INTERCEPT
from fedloom.analysis import Sums
from fedloom.errors import InputError
from fedloom.system.text import some_of

#: The half-width of a 95% interval, in standard errors.
Z = NormalDist().inv_cdf(0.975)
#: A fit takes about 7 sums, and separation shows within 30.
MAX_STEPS = 58
#: A column is collinear if the earlier ones leave less than this share of its variance unexplained.
_COLLINEAR = 1e-9
#: Under separation, the information in some direction falls by a factor of e in each step.
_COLLAPSED = 1e-11
#: Of the squared length of a step, in standard errors. Under the second, rounding could hide a rise in the likelihood.
_CONVERGED = 1e-16
_CLOSE = 1e-3


class Fit(NamedTuple):
    estimates: np.ndarray
    covariance: np.ndarray
    log_likelihood: float


def whitening(information: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """The matrix W for which W·information·Wᵀ is the identity. Raises if columns are collinear."""
    if not np.isfinite(information).all():
        raise InputError("the sums are not finite. Look for huge values in the columns, and change their unit.")
    scale = np.sqrt(np.diag(information).clip(min=0))
    scale[scale == 0] = 1
    correlation = information / scale / scale[:, None]
    _check_rank(correlation, names)
    return np.linalg.inv(np.linalg.cholesky(correlation)) / scale


def _check_rank(correlation: np.ndarray, names: Sequence[str]) -> None:
    kept: list[int] = []
    faults = {}
    for at, name in enumerate(names):
        weights = np.linalg.solve(correlation[np.ix_(kept, kept)], correlation[kept, at])
        if correlation[at, at] - correlation[at, kept] @ weights >= _COLLINEAR:
            kept.append(at)
            continue
        others = [names[other] for other, weight in zip(kept, weights, strict=True) if abs(weight) > 1e-4]
        if others := [other for other in others if other != INTERCEPT]:
            faults[name] = f"{name!r} follows from {some_of(others)}"
        else:
            faults[name] = f"{name!r} is constant" + ("" if INTERCEPT in names else " within each client")
    if faults:
        raise InputError(
            f"the columns are collinear, so their effects cannot be told apart: {'; '.join(list(faults.values())[:5])}."
            f" Remove {some_of(list(faults), 20)} from task.features."
        )


def maximize(sums_at: Callable[[np.ndarray], Sums], start: np.ndarray, names: Sequence[str], weight: float) -> Fit:
    """`sums_at` gives the `log_likelihood`, `score` and `information`. `weight` is the rows' total at the start."""
    estimates = start
    sums = sums_at(estimates)
    white = whitening(sums["information"], names)
    spreads = np.sqrt(np.diag(sums["information"]))
    # In these coordinates the start is 0, and a length is the typical change of the linear predictor.
    position = np.zeros(len(start))
    step = position
    rejected = False
    for _ in range(MAX_STEPS):
        if rejected:
            step = step / 2
        else:
            values, vectors = np.linalg.eigh(white @ sums["information"] @ white.T)
            if values[0] < _COLLAPSED:
                raise _separation("there is separation", white.T @ step * spreads, names)
            inverse = vectors / values @ vectors.T
            score = white @ sums["score"]
            step = inverse @ score
            decrement = float(step @ score)
            if decrement < _CONVERGED and step @ step < math.sqrt(_CONVERGED):
                return Fit(estimates + white.T @ step, white.T @ inverse @ white, float(sums["log_likelihood"]))
            # A step that overshot would put a site's weight on a few rows, and the site would refuse it.
            longest = max(2 * math.sqrt(weight), float(np.linalg.norm(position)))
            step = step * min(1.0, longest / float(np.linalg.norm(step)))

        tried = sums_at(estimates + white.T @ step)
        is_finite = all(np.isfinite(part).all() for part in tried.values())
        rejected = not (is_finite and (decrement < _CLOSE or tried["log_likelihood"] >= sums["log_likelihood"]))
        if not rejected:
            estimates = estimates + white.T @ step
            position = position + step
            sums = tried
    raise _separation("the fit does not converge, as happens under separation", white.T @ step * spreads, names)


def _separation(what: str, direction: np.ndarray, names: Sequence[str]) -> InputError:
    sizes = {name: abs(size) for name, size in zip(names, direction, strict=True) if name != INTERCEPT}
    growing = [name for name, size in sizes.items() if size >= 0.1 * max(sizes.values())]
    return InputError(
        f"{what}: the outcome of some rows follows without fail from {some_of(growing)}, so no finite estimate "
        "exists. Remove such a column from task.features, or join its categories."
    )


def coefficients(fit: Fit, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """With Wald's 95% intervals and p-values, from the normal distribution."""
    table = {}
    errors = np.sqrt(np.diag(fit.covariance))
    for name, estimate, error in zip(names, fit.estimates.tolist(), errors.tolist(), strict=True):
        table[name] = {
            "estimate": estimate,
            "error": error,
            "low": estimate - Z * error,
            "high": estimate + Z * error,
            "p": math.erfc(abs(estimate) / error / math.sqrt(2)),
        }
    return table
