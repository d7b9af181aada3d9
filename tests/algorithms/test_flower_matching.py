"""What docs/from-flower.md says of Flower's server optimizers, against their formulas in Flower 1.42."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.config import yamlfile
from support.pages import ROOT

PAGE = (ROOT / "docs" / "from-flower.md").read_text()
RATIOS = (ROOT / "benchmarks" / "README.md").read_text().partition("### Flower's server optimizers")[2].split("\n#")[0]
ADVICE = re.findall(r"(?m)^\| `(Fed\w+)\((.*)\)` \| `([\w.]+): (.*)` \|$", PAGE)
SLOPES = np.array([0.1, 0.0075, 0.001])


class Bowl(fedloom.Task):
    """One local step at rate 1 gives the delta SLOPES + curvature · x."""

    def __init__(self, curvature: float):
        self.curvature = curvature

    def model(self):
        return nn.ParameterList([torch.zeros(3, dtype=torch.float64)])

    def clients(self):
        return {"only": TensorDataset(torch.tensor(SLOPES[None]))}

    def forward(self, model, batch):
        return model[0], batch[0]

    def loss(self, output, target):
        return (target * output + self.curvature * output**2 / 2).sum()


def flower(strategy, curvature, rounds, eta=0.01, tau=1e-3, server_learning_rate=1.0, server_momentum=0.0):
    x = m = v = np.zeros(3)
    for t in range(1, rounds + 1):
        change = -(SLOPES + curvature * x)  # Flower's sign: the clients' mean minus the global model
        if strategy == "FedAvgM":
            m = server_momentum * m + change
            x = x + server_learning_rate * m
            continue
        m = change if strategy == "FedAdagrad" else 0.9 * m + 0.1 * change
        v = {
            "FedAdam": 0.99 * v + 0.01 * change**2,
            "FedYogi": v - 0.01 * change**2 * np.sign(v - change**2),
            "FedAdagrad": v + change**2,
        }[strategy]
        correction = np.sqrt(1 - 0.99 ** (t + 1)) / (1 - 0.9 ** (t + 1)) if strategy == "FedAdam" else 1
        x = x + eta * correction * m / (np.sqrt(v) + tau)
    return x


@pytest.fixture
def ours(tmp_path):
    def ours(curvature, rounds, overrides):
        job = {"task": Bowl(curvature), "rounds": rounds, "out": tmp_path / "run", "cluster": {"device": "cpu"}}
        return fedloom.run(job, {"client.optimizer.lr": 1.0} | overrides).model[0].detach().numpy()

    return ours


@pytest.mark.parametrize("strategy", ["FedAvgM", "FedAdagrad", "FedAdam", "FedYogi"])
def test_the_advice_takes_flowers_steps(strategy, ours, monkeypatch):
    [(arguments, key, value)] = [row[1:] for row in ADVICE if row[0] == strategy]
    settings = {name: float(number) for name, number in re.findall(r"(\w+)=([^,]+)", arguments)}
    monkeypatch.chdir(ROOT / "examples")
    found = ours(0.3, 20, {key: yamlfile.parse(value, "the manual")})
    assert found == pytest.approx(flower(strategy, 0.3, 20, **settings), rel=1e-9)


@pytest.mark.parametrize(("column", "strategy"), list(enumerate(["FedAdam", "FedYogi", "FedAdagrad"], 1)))
def test_the_same_settings_move_as_far_as_the_table_says(column, strategy, ours):
    table = np.array(re.findall(r"(?m)^\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \|$", RATIOS), dtype=float)
    assert table[:, 0].tolist() == SLOPES.tolist()
    ratios = ours(0.0, 5, {"server.optimizer": strategy.lower()}) / flower(strategy, 0.0, 5)
    assert ratios == pytest.approx(table[:, column], abs=0.005)
