"""A job's settings, in the form in which they enter the key of DP-SGD's noise and the site's ledger.

A replay is free only if these texts stay the same, also from one release to the next. So they depend on no default of
the job's classes, which a release may change.
"""

import json
from collections.abc import Mapping
from typing import Any

from fedloom.config.job import FREE_KEYS, Job
from fedloom.config.jobfile import flatten
from fedloom.model.noise import digest

_SCHEDULE = {"name": "constant", "warmup": 0, "gamma": None, "every": None, "rounds": None, "floor": 0.0}
#: A key is left out of the texts when it has this value. Stored ledgers depend on each entry, so none may change.
#: A new key of the job needs an entry, with the value under which a job trains as it did before there was that key.
#: A section is compared once its own keys have been left out.
LEFT_OUT: dict[str, Any] = {
    "seed": 0,
    "analysis": None,
    "attack": None,
    "clients_per_round": 1.0,
    "client": {"epochs": 1},
    "client.optimizer": {"lr": 0.01},
    "client.optimizer.name": "sgd",
    "client.schedule": {},
    **{f"client.schedule.{key}": value for key, value in _SCHEDULE.items()},
    "client.epochs": None,
    "client.min_epochs": None,
    "client.steps": None,
    "client.batch_size": 32,
    "client.accumulate": 1,
    "client.clip": None,
    "client.state": "reset",
    "client.local": [],
    "client.state_at": None,
    "client.switch": None,
    "client.switch.optimizer.name": "sgd",
    "client.autocast": None,
    "client.tf32": False,
    "client.deterministic": True,
    "client.compile": False,
    "client.cuda_graphs": False,
    "client.lockstep": False,
    "privacy.unit": "client",
    "privacy.noise": None,
    "privacy.epsilon": None,
    "privacy.rounds": None,
    "privacy.seed": None,
    "privacy.cohort": None,
    "server.optimizer": {"lr": 1.0},
    "server.optimizer.name": "sgd",
    **{f"server.schedule.{key}": value for key, value in _SCHEDULE.items()},
    "server.weighting": None,
    "server.weighting.metric": None,
    "server.weighting.mode": None,
    "server.weighting.temperature": 1.0,
    "server.clip": None,
    "compression": None,
    "compression.fraction": None,
    "compression.error_feedback": False,
    "compression.download": False,
    "asynchronous": None,
    "simulate": None,
    "cluster.threads": 1,
    "cluster.group_size": None,
}
#: The same for keys that built-in tasks have gained, which are left out while they are null.
_NEWER_TASK_KEYS = ("person", "scale")
#: The keys that are in the noise's key already, and those that cannot change a client's training.
_NOT_IN_TERMS = ("task", "algorithm", "client", "privacy", "init", "server.aggregate", *FREE_KEYS)


def _shortened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    kept = {}
    for name, value in section.items():
        key = prefix + name
        if isinstance(value, dict):
            value = _shortened(value, f"{key}.")
        if key not in LEFT_OUT or value != LEFT_OUT[key]:
            kept[name] = value
    return kept


def task_settings(job: Job, task: Mapping[str, Any]) -> dict[str, Any]:
    """`task` has the task's keys without its paths. They are part of the noise's key, and name the job's split."""
    newer = () if ":" in job.task.name else _NEWER_TASK_KEYS
    return {key: value for key, value in task.items() if key not in newer or value is not None}


def training_settings(job: Job) -> str:
    """The settings of a client's training. They are part of the noise's key."""
    plain = job.plain()
    if plain["client"]["lockstep"] == "auto":  # it never batches DP-SGD
        plain["client"]["lockstep"] = False
    settings = _shortened(plain)
    client = settings.get("client", {})
    client.pop("state_at", None)  # it says where the state is kept, and changes no step
    algorithm = [job.algorithm.name.rpartition(":")[2], job.algorithm.options]
    return json.dumps([client, settings["privacy"], algorithm], sort_keys=True)


def terms_of(job: Job) -> str:
    """A digest of the job's other settings that can change a client's upload, for `Release.terms`."""
    prefixes = tuple(f"{key}." for key in _NOT_IN_TERMS)
    settings = flatten(_shortened(job.plain()))
    terms = {key: value for key, value in settings.items() if not f"{key}.".startswith(prefixes)}
    return digest([json.dumps(terms, sort_keys=True).encode()])[:16]
