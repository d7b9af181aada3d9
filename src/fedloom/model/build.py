"""Building a task's model, and proving that two processes built the same one."""

import copy
import hashlib
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from fedloom.config import yamlfile
from fedloom.config.job import Job
from fedloom.config.jobfile import flatten
from fedloom.errors import InputError, user_code
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS, Role, extra_state
from fedloom.model.seeding import seed_all
from fedloom.model.tensors import Tensors, checksums
from fedloom.system.results import check_result
from fedloom.system.text import some_of
from fedloom.task import Task

MODEL_FILE = "model.safetensors"

log = logging.getLogger("fedloom")

#: The modules that tasks have returned so far.
_given: WeakSet[nn.Module] = WeakSet()


def build_module(task: Task, seed: int, outline: bool = False) -> nn.Module:
    seed_all(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    with user_code("the task's model()"):
        module = task.outline() if outline else task.model()
    if not isinstance(module, nn.Module):
        raise InputError(f"the task's model() gave a {type(module).__name__}, not a torch.nn.Module")
    # A task may give the same module at each call, and a master and a worker in one process must not share it.
    if module in _given:
        return copy.deepcopy(module)
    _given.add(module)
    return module


def build_model(job: Job, task: Task, device: torch.device, outline: bool = False) -> FlatModel:
    """The task's model, laid out as the job shares it."""
    return FlatModel(build_module(task, job.seed, outline), device, job.client.local)


def saved_roles(task: Task) -> tuple[Role, ...]:
    """What a model file holds."""
    return (*SEGMENTS, "local") if task.frozen_base else (*SEGMENTS, "local", "frozen")


def saved_extras(model: FlatModel, task: Task) -> dict[str, Any]:
    """The extra state that belongs in a model file. That of a frozen base comes with the base."""
    extras = extra_state(model.module)
    if not task.frozen_base:
        return extras
    trained = model.layout.trained_names()
    saved = {}
    for name, value in extras.items():
        layer_prefix = name[: name.rfind(".") + 1]
        if any(other.startswith(layer_prefix) for other in trained):
            saved[name] = value
    return saved


def warn_of_unsaved(state: Mapping[str, Any]) -> None:
    if names := [name for name, value in state.items() if not isinstance(value, torch.Tensor)]:
        log.warning(
            "a model file holds only tensors, so it will lack %s of the state_dict. Load it into the task's model "
            "with strict=False, or have get_extra_state() return a tensor.",
            some_of(names),
        )


def fingerprint(model: FlatModel, task: Task, sends_weights: bool) -> dict[str, str]:
    """Each tensor's description, with a checksum of those that never travel. Taken before `init`."""
    never_sent: list[Role] = []
    if not sends_weights:
        never_sent = [*SEGMENTS, "frozen"]
    elif task.frozen_base:
        never_sent = ["frozen"]
    return with_checksums(model, model.named(*never_sent))


def layers_digest(module: nn.Module) -> str:
    """Tells apart models whose tensors are alike, such as one with ReLU and one with Tanh."""
    layers = (f"{name} {type(layer).__name__}({layer.extra_repr()})" for name, layer in module.named_modules())
    without_addresses = re.sub("0x[0-9a-f]+", "", "\n".join(layers))
    return hashlib.sha256(without_addresses.encode()).hexdigest()[:16]


def with_checksums(model: FlatModel, tensors: Tensors) -> dict[str, str]:
    sums = checksums({name: tensor for name, tensor in tensors.items() if not tensor.is_meta})
    return {
        name: f"{text}; checksum {sums[name]}" if name in sums else text
        for name, text in model.layout.fingerprint().items()
    }


def first_difference(ours: Mapping[str, str], theirs: Mapping[str, str], we: str, they: str) -> str | None:
    """The first tensor on which two fingerprints disagree. A checksum counts if both have one.

    `we` and `they` name the two places, as in "on the master".
    """
    for name in {**ours, **theirs}:
        mine = ours.get(name, "missing")
        other = theirs.get(name, "missing")
        if any(a != b for a, b in zip(mine.split("; "), other.split("; "), strict=False)):
            return f"'{name}' is {mine} {we}, but {other} {they}"
    for mine, other in zip(ours, theirs, strict=True):
        if mine != other:
            return f"'{mine}' comes {we} where '{other}' comes {they}"
    return None


def model_file(path: Path) -> Path:
    """The model file that `path` names: itself, or a run folder's."""
    return path / MODEL_FILE if path.is_dir() else path


def read_model(path: Path) -> Tensors:
    # The summary is written last, and removed when a run goes on. Without it, a model file may be a stale one.
    checkpoints = sorted(path.glob("checkpoints/round-*[0-9]"))
    if checkpoints and not (path / "summary.json").exists():
        last = int(checkpoints[-1].name.removeprefix("round-"))
        raise InputError(
            f"the run in {path} has not finished. Its newest checkpoint is of round {last}: to get that model, "
            f"run the job again with rounds={last}. Or name its best.safetensors."
        )
    path = model_file(path)
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name a finished run's folder, or a safetensors file.")
    check_result(path)
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}). Pickled models are not read.") from None


def untrained_tensors(run: Path) -> list[str]:
    """The patterns of the tensors that a run's clients kept to themselves, by its `job.yaml`."""
    job = yamlfile.read(run / "job.yaml")
    if not isinstance(job, dict):
        return []
    patterns: list[str] = flatten(job).get("client.local") or []
    return patterns


def check_init(path: Path) -> None:
    """Refuse a run's model that is not whole, because its clients kept some tensors to themselves."""
    file = model_file(path)
    folder = file.parent
    if not (file.name in (MODEL_FILE, "best.safetensors") and (folder / "job.yaml").is_file()):
        return
    if not (folder / "metrics.jsonl").is_file():
        return  # a job file that only lies beside a model
    if patterns := untrained_tensors(folder):
        raise InputError(
            f"init: the run in {folder} has client.local, so in its model the tensors {some_of(patterns)} are "
            "untrained. To go on with the clients' own, use --from RUN@ROUND. To start all from one client's, name "
            "what `fedloom export RUN DIR --client ID` writes. To start them afresh, name a copy of the model file "
            "outside the run's folder."
        )


def read_init(path: Path) -> Tensors:
    check_init(path)
    return read_model(path)
