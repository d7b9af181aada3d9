"""Whether a federation's job gets secure sums that it has not asked for."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from fedloom.aggregation.part import Need
from fedloom.algorithm import replaces
from fedloom.config import defaults, stored, yamlfile
from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile, flatten
from fedloom.errors import InputError, user_code
from fedloom.model.build import build_model
from fedloom.model.layout import Layout
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.refusals import features
from fedloom.refusals.check import setup_of
from fedloom.refusals.features import Setup
from fedloom.secure.messages import MIN_SITES

#: With any of these, a round may lack a site.
_LOSE_SITES = (features.TIMEOUT, features.SKIP_ON_ERROR, features.DROPOUT, features.BUFFERED)


class SecureChoice(NamedTuple):
    found: JobFile
    #: Why the job has no secure sums, if it has none.
    why_plain: str = ""


def choose_sums(
    found: JobFile, members: int, enough: int | None, overwrite: bool, load: Callable[[JobFile], Program]
) -> SecureChoice:
    """`found` has all else that a federation implies. `enough` sites may start the run, if that is not all of them."""
    if defaults.chooses_aggregate(found.given):
        return SecureChoice(found, "the job sets server.aggregate")
    secure = found.giving(defaults.SECURE_SUMS)
    if earlier := earlier_run(found.job, overwrite):
        if stored.is_secure(flatten(yamlfile.read(earlier / "job.yaml"))):
            return SecureChoice(secure)
        return SecureChoice(found, "the run began without them")
    if found.job.round.min_sites:  # it asks for them, so what is in their way is an error
        return SecureChoice(secure)
    if members < MIN_SITES:
        whole = "the job names" if found.job.sites else "the federation has"
        return SecureChoice(found, f"a secure sum needs {MIN_SITES} sites, and {whole} {members}")
    try:
        program = load(secure)
        _check_uploads(program)
    except InputError as refusal:  # if secure sums are not its cause, the plain job raises it too
        return SecureChoice(found, str(refusal))
    algorithm = program.algorithm.build()
    # Some parts work under masks only in another way, which is for the user to choose.
    if part := setup_of(found.job, algorithm, program.task.cls).plan.needs(Need.SINGLE_DELTAS):
        return SecureChoice(found, f"{part} needs each client's own update")
    if reason := _why_sites_may_lack(setup_of(program.job, algorithm, program.task.cls), members, enough):
        return SecureChoice(found, reason)
    return SecureChoice(secure)


def earlier_run(job: Job, overwrite: bool) -> Path | None:
    """The run that this one resumes, or is a fork of. One that has trained nothing starts afresh."""
    runs = [] if overwrite else [job.out]
    if job.fork:
        runs.append(job.fork.run)
    for run in runs:
        if any(run.glob("checkpoints/round-*[1-9]*")) and (run / "job.yaml").is_file():
            return run
    return None


def _check_uploads(program: Program) -> None:
    """Raises if the algorithm declares an upload that is no sum. The model is built only if it asks for the layout."""
    algorithm = program.algorithm.build()
    if not replaces(algorithm, "uploads"):
        return

    @cache
    def layout() -> Layout:
        return build_model(program.job, program.build_task(), torch.device("cpu"), outline=True).layout

    with user_code("the algorithm's uploads()"):
        Plan(program.job, algorithm, layout).reducer.check_uploads(algorithm.uploads())


def _why_sites_may_lack(setup: Setup, members: int, enough: int | None) -> str:
    job = setup.job
    if features.OWN_SELECT.find(setup):
        return "the algorithm's select() may leave sites out of a round"
    for key, sample in (("clients_per_round", job.clients_per_round), ("eval.clients", job.eval.clients)):
        if isinstance(sample, int) and sample < members:
            return f"{key}: {sample} leaves sites out of a sum"
    if enough and enough < members:
        return f"with cluster.workers: {enough} the run may go on without a site, and the job has no round.min_sites"
    for feature in _LOSE_SITES:
        if found := feature.find(setup):
            return f"with {found} the run may go on without a site, and the job has no round.min_sites"
    return ""
