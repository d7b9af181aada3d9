"""The job that a run follows: the user's, with what the run has fixed before, and how it differs from the stored one.

A run stores the value of each key that decides its result and that the job leaves to a default. If such a default is
another one by the time of a resume, the stored value is written into the job, where workers and sites see it too.
Other defaults are not written in. So the job that a site has approved, and on which DP-SGD keys its noise, stays as it
is, and `job.yaml` can be run again with other keys.
"""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedloom.algorithm import Algorithm
from fedloom.config import defaults
from fedloom.config.changes import free_keys_that_decide
from fedloom.config.code import code_checksum, edited_files
from fedloom.config.job import FREE_KEYS, Job
from fedloom.config.jobfile import flatten
from fedloom.config.project import included_checksum
from fedloom.config.section import Named, Section
from fedloom.master.store import migrate
from fedloom.master.store.progress import Progress
from fedloom.model.build import model_file
from fedloom.plan import has_own_models
from fedloom.program import Program
from fedloom.system.files import crc_of

#: `init` is compared by its content, and not by its path.
_NOT_DECIDING = tuple(f"{key}." for key in (*FREE_KEYS, "init"))

log = logging.getLogger("fedloom")


@dataclass(frozen=True)
class Settled:
    job: Job
    #: What the run stores as `Progress.defaults`.
    defaults: dict[str, Any]
    #: Each difference from the stored job that decides the result, in words that begin with its key.
    changes: list[str] = field(default_factory=list)


def settle_new(program: Program, algorithm: Algorithm) -> Settled:
    return Settled(_fill_in_rounds(program.job, {}), _defaults_taken(program, algorithm))


def settle_resume(program: Program, algorithm: Algorithm, stored: Progress, files: dict[str, int]) -> Settled:
    """`files` are today's checksums. It also brings `stored.job` and `stored.defaults` up to date."""
    migrate.complete_job(stored, has_own_models(program.job, algorithm), algorithm.weighting)
    job, taken = _keep(program, algorithm, stored, stored.defaults)
    fork = job.plain()["fork"]
    changes = _changes(stored, job, program, algorithm, files)
    if fork is None:  # a fork that has begun resumes like any run
        job = job.replace({"fork": stored.job["fork"]})
    elif fork != stored.job["fork"]:
        changes.append(f"fork was {stored.job['fork']} and is now {fork}")
    return Settled(job, taken | stored.defaults, changes)


def settle_fork(
    program: Program, algorithm: Algorithm, first: Progress, files: dict[str, int], has_states: bool
) -> Settled:
    """Like `settle_resume`, for a fork of the run at `first`. `has_states` says that its clients have stored any."""
    own_models = has_own_models(program.job, algorithm)
    migrate.complete_job(first, own_models, algorithm.weighting)
    inherited = dict(first.defaults)
    inherited.pop("server.weighting", None)  # it follows from the fork's own algorithm and keys
    # Stored state cannot move. But clients' own models go to the master only if the job itself says so.
    if own_models or not has_states:
        inherited.pop("client.state_at", None)
    job, taken = _keep(program, algorithm, first, inherited)
    return Settled(job, taken, _changes(first, job, program, algorithm, files))


def _keep(
    program: Program, algorithm: Algorithm, stored: Progress, earlier: Mapping[str, Any]
) -> tuple[Job, dict[str, Any]]:
    """The job with the `earlier` defaults in place of today's, and all the defaults that it then takes."""
    taken = _defaults_taken(program, algorithm)
    kept = {key: earlier[key] for key in taken if key in earlier and earlier[key] != taken[key]}
    return _fill_in_rounds(program.job.replace(kept), flatten(stored.job)), taken | kept


def _defaults_taken(program: Program, algorithm: Algorithm) -> dict[str, Any]:
    """The keys that decide the result and that the job does not set, each with today's default."""
    job = program.job
    values = flatten(job.plain())
    resolved = _resolved(job, algorithm)
    taken = {}
    for key in _keys_at_default(job):
        if key in resolved:
            taken[key] = resolved[key]
        elif _decides(key) and key not in program.given:
            taken[key] = values[key]
    return taken


def _keys_at_default(section: Section, prefix: str = "") -> Iterator[str]:
    for name, declared in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Named):
            continue  # its keys are the arguments of a class, and their defaults are the class's own
        if isinstance(value, Section):
            yield from _keys_at_default(value, f"{prefix}{name}.")
        elif value == declared.default and type(value) is type(declared.default):
            yield f"{prefix}{name}"


def _decides(key: str) -> bool:
    return not f"{key}.".startswith(_NOT_DECIDING)


def _resolved(job: Job, algorithm: Algorithm) -> dict[str, Any]:
    return defaults.resolved(job, has_own_models(job, algorithm), algorithm.weighting)


def _fill_in_rounds(job: Job, stored: Mapping[str, Any]) -> Job:
    """Fill in the keys whose default is `rounds`. They are fixed at the first start, since `rounds` may be raised."""
    return job.replace({key: stored.get(key) or max(1, job.rounds) for key in defaults.keys_from_rounds(job)})


def _changes(stored: Progress, job: Job, program: Program, algorithm: Algorithm, files: dict[str, int]) -> list[str]:
    resolved = _resolved(job, algorithm)
    was = Job.model_validate(stored.job)
    unset = set(_keys_at_default(was))
    was = was.replace({key: stored.defaults[key] for key in resolved if key in unset})
    old = _deciding(was, program)
    new = _deciding(job.replace(resolved), program)

    changed = [key for key in old | new if old.get(key) != new.get(key)]
    if "clients_per_round" not in changed and type(was.clients_per_round) is not type(job.clients_per_round):
        changed.append("clients_per_round")  # 1 is one client, and 1.0 is all of them
    changes = [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]

    # The run has its own copy of what it needs from init, so the file may be gone or moved.
    same_content = "init" in files and files["init"] == stored.files.get("init")
    if was.init != job.init and not same_content:
        changes.append(f"init was {was.init} and is now {job.init}")
    return changes


def _deciding(job: Job, program: Program) -> dict[str, Any]:
    """The values that decide the result. Where files lie does not."""
    data = job.plain()
    for component in (program.task, program.algorithm):
        section = component.defaults | data[component.section]
        section["name"] = section["name"].rpartition(":")[2]
        data[component.section] = {key: value for key, value in section.items() if key not in component.path_keys}
    if rule := program.aggregator:
        section = {key: value for key, value in data["server"]["aggregate"].items() if key not in rule.path_keys}
        data["server"]["aggregate"] = section | {"name": section["name"].rpartition(":")[2]}
    exceptions = free_keys_that_decide(job)
    return {key: value for key, value in flatten(data).items() if _decides(key) or key in exceptions}


def file_checksums(program: Program) -> dict[str, int]:
    """Of the files that the job names and of the user's code, by key."""
    job = program.job
    files = {
        "task": program.task.source,
        "algorithm": program.algorithm.source,
        "init": model_file(job.init) if job.init else None,
        "simulate.seconds": job.seconds_file,
    }
    checksums = {key: crc_of(path) for key, path in files.items() if path and path.is_file()}
    code = filter(None, [program.task, program.algorithm, program.aggregator])
    return checksums | included_checksum(job.include) | code_checksum(code)


def warn_of_edits(stored: Progress, files: dict[str, int]) -> None:
    for what in edited_files(stored.files, files):
        effect = "the run goes on from its checkpoint" if what == "the init file" else "the result may differ"
        log.warning("%s has changed since the run's last checkpoint; %s", what, effect)
