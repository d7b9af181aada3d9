"""Whether a job may continue a stored run, and what it inherits from it."""

import logging
from typing import Any

from fedloom.config.job import FREE_KEYS, Job
from fedloom.config.jobfile import flatten
from fedloom.master.checkpoints import Progress
from fedloom.model.build import model_file
from fedloom.program import Program
from fedloom.system.files import crc_of

log = logging.getLogger("fedloom")


def settle(job: Job, stored: Progress | None) -> Job:
    """Fill in what is derived from `rounds`. It is fixed at the first start."""
    derived = [
        f"{side}.schedule.rounds" for side in ("client", "server") if getattr(job, side).schedule.name == "cosine"
    ]
    if job.privacy and job.privacy.noise is None:
        derived.append("privacy.rounds")
    given, earlier = flatten(job.plain()), flatten(stored.job) if stored else {}
    return job.replace({key: earlier.get(key) or max(1, job.rounds) for key in derived if given[key] is None})


def file_checksums(program: Program) -> dict[str, int]:
    init = program.job.init and model_file(program.job.init)
    files = {"task": program.task.source, "algorithm": program.algorithm.source, "init": init}
    return {key: crc_of(path) for key, path in files.items() if path and path.is_file()}


def _deciding(data: dict[str, Any], program: Program) -> dict[str, Any]:
    """The values that decide the result. Where files lie does not."""
    data = Job.model_validate(data).plain()  # gives a stored job the defaults of keys added since
    for component in (program.task, program.algorithm):
        section = component.defaults | data[component.section]
        section["name"] = section["name"].rpartition(":")[2]
        data[component.section] = {key: value for key, value in section.items() if key not in component.path_keys}
    free = tuple(f"{key}." for key in (*FREE_KEYS, "init"))
    deciding = {key: value for key, value in flatten(data).items() if not f"{key}.".startswith(free)}
    if deciding.get("server.weighting.metric"):  # the weights then come from an evaluation
        deciding["eval.batch_size"] = data["eval"]["batch_size"]
    return deciding


def changes(stored: Progress, program: Program, job: Job, files: dict[str, int]) -> list[str]:
    """Each change that forbids a resume, in words."""
    old, new = _deciding(stored.job, program), _deciding(job.plain(), program)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    if (key := "clients_per_round") not in changed and type(old[key]) is not type(new[key]):
        changed.append(key)  # 1 is one client, and 1.0 is all of them
    found = [f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in changed]
    # The run has its own copy of what it needs from init, so the file may be gone or moved.
    same_place = stored.job["init"] == job.plain()["init"]
    if not same_place and ("init" not in files or files["init"] != stored.files.get("init")):
        found.append(f"init was {stored.job['init']} and is now {job.init}")
    return found


def warn_of_edits(stored: Progress, files: dict[str, int]) -> None:
    for key in stored.files.keys() & files.keys():
        if stored.files[key] != files[key]:
            effect = "the run goes on from its checkpoint" if key == "init" else "the result may differ"
            log.warning("the %s file has changed since the run's last checkpoint; %s", key, effect)
