"""What a feature costs on 200 tiny clients: its round over a plain one, with default settings otherwise.

    python benchmarks/cliffs.py [--turns N] [--rounds N] [--workers N] [--only FEATURE...]

Each client has 60 random examples, and trains an MLP of 49, 64 and 10 units in batches of 10. The features take turns.
A run's figure is the mean of its rounds after the second, so checkpoints count too.
"""

import argparse
import logging
import os
import statistics
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom

FEATURES = {
    "plain": {},
    "median": {"server": {"aggregate": "median"}},
    "privacy": {"privacy": {"clip": 1.0, "noise": 1.0, "delta": 1e-5}},
    "int8": {"compression": "int8"},
    "scaffold": {"algorithm": "scaffold"},
    "fedper": {"client": {"local": "2.*"}},
}


class Tiny(fedloom.Task):
    def model(self):
        return nn.Sequential(nn.Linear(49, 64), nn.ReLU(), nn.Linear(64, 10))

    def clients(self):
        return {f"{client:03}": TensorDataset(torch.randn(60, 49), torch.randint(10, (60,))) for client in range(200)}


def job_of(feature, rounds, workers, out):
    job = {"task": f"{Path(__file__).resolve()}:Tiny", "rounds": rounds, "out": out} | FEATURES[feature]
    client = {"batch_size": 10} | job.get("client", {})
    return job | {"client": client, "eval": {"every": 0}, "cluster": {"workers": workers, "device": "cpu"}}


def seconds_of_round(feature, rounds, workers):
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FEDLOOM_STATE"] = f"{folder}/state"  # so that no ledger outlasts the run
        run = fedloom.run(job_of(feature, rounds, workers, f"{folder}/run"))
    return statistics.fmean(line["seconds"] for line in run.history if line["round"] > 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=22)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=FEATURES, default=list(FEATURES))
    options = parser.parse_args()
    if options.turns < 1 or options.rounds < 3:
        parser.error("it takes at least one turn and three rounds")
    logging.disable(logging.INFO)
    seconds = {feature: [] for feature in ("plain", *options.only)}
    for _ in range(options.turns):
        for feature, runs in seconds.items():
            runs.append(seconds_of_round(feature, options.rounds, options.workers))
    plain = statistics.median(seconds["plain"])
    print("| Feature | A round | Over a plain round |\n| --- | --- | --- |")
    for feature, runs in seconds.items():
        print(f"| {feature} | {statistics.median(runs) * 1e3:.0f} ms | {statistics.median(runs) / plain:.1f} |")


if __name__ == "__main__":
    main()
