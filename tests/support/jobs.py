"""Writing jobs, and reading what they leave."""

import json
import shutil
from pathlib import Path

import yaml
from safetensors.torch import load_file

TASKS = Path(__file__).with_name("tasks.py")

#: Groups of several unequal clients, dropout, BatchNorm, random augmentation, and Adam on both sides.
FRAGILE = {
    "task": {"name": f"{TASKS}:Fragile"},
    "rounds": 4,
    "clients_per_round": 10,
    "client": {"optimizer": {"name": "adam", "lr": 0.01}, "batch_size": 4},
    "server": {"optimizer": {"name": "adam", "lr": 0.01}},
    "eval": {"every": 2, "batch_size": 4},
    "cluster": {"group_size": 3, "device": "cpu"},
}

PLAIN = {
    "task": {"name": f"{TASKS}:Plain"},
    "rounds": 2,
    "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 100},
    "cluster": {"workers": 0, "device": "cpu"},
}


def merged(job, changes):
    """`job` with `changes` laid over it, section by section."""
    result = dict(job)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(job.get(key), dict)
        result[key] = job[key] | value if both else value
    return result


def write_job(folder, job, name="job.yaml", **changes):
    """The run folder is `folder`/run, unless `out` says otherwise."""
    path = Path(folder) / name
    path.write_text(yaml.safe_dump(merged({"out": "run"} | job, changes)))
    return path


def bits(run):
    return (Path(run) / "model.safetensors").read_bytes()


def weights(run):
    return load_file(Path(run) / "model.safetensors")


def lines(run):
    """The whole lines of `metrics.jsonl` so far."""
    path = Path(run) / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def results(run):
    """The metrics that must not depend on the workers."""
    varying = ("seconds", "bytes_down", "memory", "time", "lost_workers")
    return [{key: value for key, value in line.items() if key not in varying} for line in lines(run)]


def forget_rounds_after(run, round):
    for checkpoint in (run / "checkpoints").glob("round-*"):
        if int(checkpoint.name[6:]) > round:
            shutil.rmtree(checkpoint)
