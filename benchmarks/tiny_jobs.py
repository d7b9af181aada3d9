"""Varied jobs of a second or so, for compare_commits.py. They use fedloom's public names alone.

    python benchmarks/tiny_jobs.py INPUTS [whole|stop|resume]=FOLDER... [--only NAME...]

`whole` runs each job into FOLDER/NAME, `stop` interrupts it half way, and `resume` finishes such a run.
What goes wrong is written to FOLDER/NAME.error. Needs the `dev` extra.
"""

import argparse
import os
import signal
import sys
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom

HERE = Path(__file__).resolve()
ROUNDS = 8
STOP_AFTER = 3
STOPPED = 75

# Workers import this file too, so no process can fall back on another installed copy unseen.
if "COMPARED_COPY" in os.environ and not Path(fedloom.__file__).is_relative_to(os.environ["COMPARED_COPY"]):
    raise ImportError(f"fedloom came from {fedloom.__file__}, not from {os.environ['COMPARED_COPY']}")


def _points(seed, count):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    y = x[:, :3].argmax(1)
    return TensorDataset(x + seed % 3 / 4, y)


class Points(fedloom.Task):
    """Six clients of unequal sizes. Dropout makes the random streams count, and `norm` adds buffers.

    Each `site` has six clients of its own.
    """

    def __init__(self, norm: bool = False, site: int = 0):
        self.norm = norm
        self.site = site

    def model(self):
        norm = nn.BatchNorm1d(40) if self.norm else nn.Identity()
        return nn.Sequential(nn.Linear(8, 40), norm, nn.Tanh(), nn.Dropout(0.1), nn.Linear(40, 3))

    def clients(self):
        return {str(6 * self.site + index): _points(6 * self.site + index, 10 + 4 * index) for index in range(6)}

    def validation_data(self, client):
        return _points(100 + int(client), 12)

    def test_data(self):
        return _points(200, 60)

    def metrics(self):
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}


class Interrupt(fedloom.Tracker):
    """Stops the run as a scheduler would."""

    def log(self, round, metrics):
        if round == STOP_AFTER:
            os.kill(os.getpid(), signal.SIGTERM)


def jobs(inputs):
    """Each job's name, and the dotted keys in which it differs from the one in `run`."""
    adam = {"client.optimizer": {"name": "adam", "lr": 0.01}}
    norm = {"task.norm": True}
    everyone = {"clients_per_round": 1.0}
    language = {"client.optimizer": {"name": "adamw", "lr": 0.01}, "client.steps": 1, "clients_per_round": 2}
    llama = {
        "model": str(inputs / "llama"),
        "partition": {"name": "iid", "clients": 3},
        "validation": 0.25,
        "lora": {"r": 2},
    }
    return {
        "fedavg-buffers": norm | {"eval.per_client": True, "client.schedule": {"name": "cosine", "warmup": 2}},
        "scaffold-kept-adam": adam | {"algorithm": "scaffold", "client.state": "keep"},
        "privacy": {"privacy": {"clip": 0.5, "noise": 0.7, "delta": 1e-5}, "clients_per_round": 0.5},
        "median-int8": norm | {"server.aggregate": "median", "compression": "int8"},
        "trimmed-mean-clip": {"server.aggregate": {"name": "trimmed_mean", "fraction": 0.25}, "server.clip": 0.1},
        "fedkseed": {"algorithm": {"name": "fedkseed", "seeds": 32, "pro": True}, "client.optimizer.lr": 0.003},
        "early-stopping": {"rounds": 60, "eval.every": 1, "stop.patience": 4, "client.optimizer.lr": 0.5},
        "fednova": {"algorithm": "fednova", "client.optimizer.momentum": 0.5, "client.epochs": 2},
        "fedprox-averaged-adam": adam | {"algorithm": {"name": "fedprox", "mu": 0.1}, "client.state": "average"},
        "softmax-weighting": {"server.weighting": {"name": "softmax", "metric": "accuracy", "temperature": 0.2}},
        "steps-fedyogi": {
            "client.steps": 3,
            "client.accumulate": 2,
            "client.clip": 0.5,
            "server.optimizer": {"name": "fedyogi", "lr": 0.02},
            "cluster.group_size": 3,
        },
        "switch": adam | {"client.state": "keep", "client.switch": {"round": 6, "optimizer": "sgd"}},
        "lora-sft": language | {"task": llama | {"name": "sft", "data": str(inputs / "sft.jsonl")}},
        "dpo": language | {"task": llama | {"name": "dpo", "data": str(inputs / "dpo.jsonl")}},
        "gloo": norm | {"cluster.workers": 2, "algorithm": "scaffold", "eval.where": "workers"},
        "grpc": adam | {"cluster.workers": 2, "cluster.transport": "grpc", "client.state": "keep"},
        "sharded": {"cluster.workers": 1, "cluster.parallel": "fsdp", "cluster.ranks": 2},
        "secure": norm | {"server.aggregate": "secure", "task.site": "{worker}", "cluster.workers": 3} | everyone,
        "lockstep": norm | {"client.lockstep": True, "algorithm": "scaffold"},
        "lockstep-one-step": {"client.lockstep": True, "client.batch_size": 32} | everyone,
        "buffered": {"asynchronous": {"buffer": 2, "concurrency": 4}, "simulate.seconds": {"name": "lognormal"}},
        "dp-sgd": {"privacy": {"unit": "example", "clip": 0.5, "noise": 0.7, "delta": 1e-5}},
        "error-feedback": {
            "compression": {"name": "int4", "error_feedback": True, "download": True},
            "client.state_at": "site",
        },
        "federation": {"algorithm": "scaffold", "server": {"aggregate": "mean"}},
    }


def write_inputs(inputs):
    sys.path.insert(0, str(HERE.parents[1] / "tests"))
    from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl

    save_tiny_llama(inputs / "llama")
    write_jsonl(inputs / "sft.jsonl", instructions(24))
    write_jsonl(inputs / "dpo.jsonl", preferences(24))


def plant_secret(job, changes, out):
    """Gives the changes under which the noise is the same in each run."""
    secret = bytes(range(32))
    if changes["privacy"].get("unit") == "example":
        site = out.with_suffix(".site")
        if not site.exists():
            (site / "privacy").mkdir(parents=True)
            (site / "privacy" / "secret").write_bytes(secret)
            (site / "privacy" / "ledger").touch()
        return changes | {"cluster.site_dir": str(site)}
    if not out.exists():
        fedloom.run(job, changes | {"rounds": 0})
        (out / "privacy" / "secret").write_bytes(secret)
    return changes


def run_in_federation(changes, mode, out):
    import tiny_federation  # here, since workers import this file from elsewhere

    job = changes | {
        "task": tiny_federation.TASK,
        "rounds": ROUNDS,
        "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 16},
        "eval": {"every": 2},
        "cluster": {"workers": len(tiny_federation.SITES)},
        "log": {"trackers": [f"{HERE}:Interrupt"] if mode == "stop" else []},
        "out": str(out),
    }
    code = tiny_federation.run_master(job, out.with_suffix(".federation"))
    if code != (STOPPED if mode == "stop" else 0):
        raise RuntimeError(f"the master exited with {code}")


def run(changes, mode, out):
    job = {
        "task": changes.get("task", {"name": f"{HERE}:Points"}),
        "rounds": ROUNDS,
        "seed": 1,
        "clients_per_round": 4,
        "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 4},
        "eval": {"every": 2},
        "cluster": {"workers": 0, "device": "cpu"},
        "out": str(out),
    }
    os.environ["FEDLOOM_STATE"] = str(out / "state")  # runs with one secret would else share a ledger
    if "privacy" in changes:
        changes = plant_secret(job, changes, out)
    if mode != "stop":
        fedloom.run(job, changes)
        return
    try:
        fedloom.run(job, changes | {"log.trackers": f"{HERE}:Interrupt"})
    except fedloom.FedloomError as error:
        if error.exit_code != STOPPED:
            raise
    else:
        raise RuntimeError("the run finished before it could be stopped")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("passes", nargs="+")
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    known = jobs(arguments.inputs.resolve())
    names = arguments.only or list(known)
    if not set(names) <= set(known):
        parser.error(f"the jobs are {', '.join(known)}")
    if not arguments.inputs.exists() and any("task" in known[name] for name in names):
        write_inputs(arguments.inputs)
    for mode, folder in (text.split("=", 1) for text in arguments.passes):
        for name in names:
            out = Path(folder, name).resolve()
            out.parent.mkdir(exist_ok=True)
            print(f"== {mode} {name}", flush=True)
            runner = run_in_federation if name == "federation" else run
            try:
                runner(known[name], mode, out)
            except Exception:
                out.with_suffix(".error").write_text(traceback.format_exc(limit=-3))


if __name__ == "__main__":
    main()
