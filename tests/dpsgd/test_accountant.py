import itertools
import math

import pytest
from opacus.accountants import PRVAccountant
from scipy.optimize import brentq
from scipy.stats import norm

from fedloom.dpsgd.accountant import Steps, epsilon, epsilon_of_data, noise_for
from fedloom.errors import InputError


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "history", [[(0.01, 1.0, 1000)], [(0.004, 1.1, 15000)], [(0.2, 2.0, 100)], [(0.05, 1.5, 200), (0.3, 4.0, 40)]]
)
def test_epsilon_agrees_with_opacus(history):
    theirs = PRVAccountant()
    theirs.history = [(noise, rate, count) for rate, noise, count in history]
    # Opacus adds its own error of 0.01 to what it estimates.
    assert epsilon([Steps(*steps) for steps in history], 1e-5) == pytest.approx(
        theirs.get_epsilon(1e-5, eps_error=0.01) - 0.01, abs=0.003
    )


@pytest.mark.parametrize(("noise", "count", "slack"), [(5.0, 30, 1.001), (0.5, 1, 1.001), (0.09, 1, 1.1)])
def test_whole_batches_are_never_below_the_exact_gaussian_formula(noise, count, slack):
    mu = count**0.5 / noise
    exact = brentq(lambda e: norm.cdf(mu / 2 - e / mu) - math.exp(e) * norm.cdf(-mu / 2 - e / mu) - 1e-5, 0, 300)
    assert exact <= epsilon([Steps(1.0, noise, count)], 1e-5) <= exact * slack


def test_derived_noise_just_suffices():
    noise = noise_for(3, 0.1, 300, 1e-5)
    assert epsilon([Steps(0.1, noise, 300)], 1e-5) <= 3 < epsilon([Steps(0.1, noise / 1.001, 300)], 1e-5)
    with pytest.raises(InputError, match="no noise keeps"):
        noise_for(1e-9, 1.0, 300, 1e-9)


def test_a_data_set_pays_for_its_worst_client_in_each_split():
    """At δ = 1e-5 the first client is the worse, but two jobs on the second cost more."""
    one, other = (Steps(0.01, 0.7, 10),), (Steps(0.5, 10.0, 50),)
    assert epsilon_of_data([[one, other]], 1e-5) == epsilon(one, 1e-5) > epsilon(other, 1e-5)
    assert epsilon(one * 2, 1e-5) < epsilon(other * 2, 1e-5)
    worst = max(epsilon(first + second, 1e-5) for first, second in itertools.product((one, other), repeat=2))
    assert worst - 0.002 < epsilon_of_data([[one, other]] * 2, 1e-5) < worst * 1.15


def test_any_noise_gives_an_answer_at_once():
    assert epsilon([], 1e-5) == 0
    assert epsilon([Steps(0.1, 1e-200, 10)], 1e-5) == math.inf
    assert 0 < epsilon([Steps(0.1, 1e100, 10)], 1e-5) < 1e-90
