"""The limit over jobs that a master chooses one by one."""

from functools import cache

import numpy as np
import pytest
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from scipy.stats import norm

from fedloom.dpsgd import filter
from fedloom.dpsgd.account import Account
from fedloom.dpsgd.accountant import Steps, epsilon

DELTA = 1e-5


def allows(*jobs, limit=3.0):
    """Each job cuts the data in its own way."""
    account = Account()
    for number, steps in enumerate(jobs[:-1]):
        account.charge(str(number), str(number), "a", steps)
    return filter.allows(account.exposure_after("last", "a", jobs[-1]), limit, DELTA)


def test_steps_that_are_all_alike_are_counted_tightly():
    tight = epsilon([Steps(0.1, 2.0, 100)], DELTA)
    assert allows(Steps(0.1, 2.0, 60), Steps(0.1, 2.0, 40), limit=1.01 * tight)
    assert not allows(Steps(0.1, 2.0, 60), Steps(0.1, 2.0, 40), limit=tight)
    assert not allows(Steps(0.1, 2.0, 60), Steps(0.1, 2.001, 40), limit=1.01 * tight)


def test_a_client_that_another_covers_still_makes_the_steps_differ():
    account = Account()
    account.charge("1", "first", "a", Steps(0.1, 2.0, 60))
    account.charge("2", "first", "b", Steps(0.05, 2.0, 60))
    assert not account.exposure_after("second", "a", Steps(0.1, 2.0, 1)).is_alike


def test_different_steps_cost_what_opacus_finds_at_the_filters_order():
    jobs = [Steps(0.1, 2.0, 60), Steps(1.0, 5.0, 1), Steps(0.02, 1.5, 200)]
    account = Account()
    for number, steps in enumerate(jobs):
        account.charge(str(number), str(number), "a", steps)
    divergence = sum(
        compute_rdp(q=rate, noise_multiplier=noise, steps=count, orders=[9]) for rate, noise, count in jobs
    )
    with pytest.warns(UserWarning, match="order"):
        expected, _ = get_privacy_spent(orders=[9], rdp=divergence, delta=DELTA / 10)
    (exposure,) = account.worst_exposures()
    assert filter.used(exposure, 3.0, DELTA) == pytest.approx(expected, rel=1e-6)


def test_the_best_master_that_adapts_stays_within_delta():
    """It sees the privacy loss so far, and picks the next Gaussian release by it. Dynamic programming finds its δ."""
    limit = 3.0
    noises = (3.0, 6.0)
    losses = np.arange(-12, 12, 0.004)

    @cache
    def best(counts):
        found = np.clip(1 - np.exp(limit - losses), 0, None)  # if it stops here
        for kind, noise in enumerate(noises):
            more = tuple(count + (at == kind) for at, count in enumerate(counts))
            if allows(*(Steps(1.0, one, count) for one, count in zip(noises, more, strict=True) if count)):
                chances = norm.pdf(np.arange(-750, 751) * 0.004, 0.5 / noise**2, 1 / noise) * 0.004
                found = np.maximum(found, np.correlate(np.pad(best(more), 750, "edge"), chances))
        return found

    assert DELTA / 2 < best((0, 0))[np.argmin(abs(losses))] <= DELTA
    assert best.cache_info().currsize > 30
