"""An audit of a real site with planted canaries (Steinke, Nasr and Jagielski 2023).

A coin decides for each of many made-up persons whether they mark a column of their own. The master sees the uploads,
and guesses who did. If the site keeps its ε, only so many guesses can be right, whatever the way of guessing.
"""

import random

import pytest
import scipy.optimize
import scipy.special
import scipy.stats
import torch

from fedloom.dpsgd import gradients
from fedloom.federation.site_ledger import ledger_folder
from fedloom.model.noise import add_noise
from support.federation import offered
from support.site_master import Master

CANARIES = 300
GUESSES = 100
EPSILON = 2
DELTA = 1e-6
#: The most that the audit's chance may be of finding more than a site's true ε.
RISK = 0.01
COLUMNS = [f"c{canary}" for canary in range(CANARIES)]


def least_epsilon(right):
    """The largest ε that so many right guesses rule out.

    Under (ε, δ)-privacy, they are at most as likely as from coins with the odds e^ε, plus 2δ for each canary.
    """

    def excess(epsilon):
        return scipy.stats.binom.sf(right - 1, GUESSES, scipy.special.expit(epsilon)) + 2 * CANARIES * DELTA - RISK

    return scipy.optimize.brentq(excess, 0, 20) if excess(0) < 0 else 0.0


def audit(consortium, unit, rows, batch_size):
    """The ε that the site states, and the one that the audit proves. Each canary has so many rows."""
    site, coins = consortium.site("va", max_epsilon=EPSILON, delta=DELTA), random.Random(0)
    marks = [coins.random() < 0.5 for _ in COLUMNS]
    lines = [",".join(["mrn", *COLUMNS, "y"])]
    for canary, marked in enumerate(marks):
        # The gradient of a marked row lies along its column, and is far beyond the clip. The others have none there.
        lines += [f"{canary}{',0' * canary},{100 * marked}{',0' * (CANARIES - canary - 1)},-1000"] * rows
    (site.folder / "heart.csv").write_text("\n".join(lines))
    folder = ledger_folder(site)
    folder.mkdir()
    (folder / "secret").write_bytes(bytes(32))
    (folder / "ledger").touch()

    task = {"name": "csv", "data": "site:heart", "features": COLUMNS, "target": "y", "standardize": False}
    if unit == "person":
        task["person"] = "mrn"
    job = {"task": task, "rounds": 2, "eval": {"every": 0}}
    job |= {"privacy": {"unit": unit, "clip": 1.0, "epsilon": EPSILON, "delta": DELTA}}
    job |= {"client": {"optimizer": {"name": "sgd", "lr": 0.01}, "batch_size": batch_size}}
    with Master(offered(site, job)) as master:
        (_, first, _), (result, second, _) = master.admit().ask(round=1), master.ask(round=2)
    scores = (first["parameters"] + second["parameters"])[:CANARIES]
    return result.epsilon, least_epsilon(int(torch.tensor(marks)[scores.topk(GUESSES).indices].sum()))


@pytest.mark.parametrize("noise", [1, 0.05, 0], ids=["with its noise", "with a twentieth of it", "with none"])
@pytest.mark.parametrize(("unit", "rows", "batch_size"), [("example", 1, CANARIES), ("person", 3, CANARIES // 4)])
def test_an_audit_finds_more_than_the_stated_epsilon_only_if_noise_is_missing(
    consortium, monkeypatch, unit, rows, batch_size, noise
):
    if noise < 1:
        monkeypatch.setattr(gradients, "add_noise", lambda total, scale, key: add_noise(total, noise * scale, key))
    stated, found = audit(consortium, unit, rows, batch_size)
    assert 0.99 * EPSILON < stated <= EPSILON
    assert (found <= stated) == (noise == 1)


def test_the_same_audit_finds_that_the_unit_example_does_not_protect_a_person(consortium):
    stated, found = audit(consortium, "example", 10, 10 * CANARIES)
    assert found > stated
