"""`--check` for a federation's job: the very offer that sites would get is unpacked and tried in an empty folder.

A new interpreter does that, since this one has already imported the job's code from where all its files are.
"""

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedloom.analysis import start_analysis
from fedloom.config import yamlfile
from fedloom.config.components import SITE
from fedloom.config.job import Job
from fedloom.config.jobfile import absolute, load_job
from fedloom.errors import FedloomError, InputError, suggest, user_code
from fedloom.federation import packages, policy
from fedloom.federation.offer import Offer
from fedloom.federation.unpacking import unpacked
from fedloom.launch.check import check_job
from fedloom.launch.federation import implied_overrides, offer_of
from fedloom.launch.load import load_program, program_of
from fedloom.model.build import build_model
from fedloom.program import Program
from fedloom.report.logs import show_messages
from fedloom.report.wording import byte_size
from fedloom.secure.messages import MIN_SITES
from fedloom.system.child import Child, Parent
from fedloom.system.text import counted, some_of

_ADVICE = "If it needs a file of the project, name that file under `include`."


def parse_samples(pairs: Sequence[str]) -> dict[str, Path]:
    """From `--data NAME=PATH`: the files here that stand for a site's data sets."""
    samples = {}
    for pair in pairs:
        name, _, path = pair.removeprefix(SITE).partition("=")
        if not (name and path):
            raise InputError(f"--data {pair!r:.80}: write NAME=PATH, where the job has site:NAME")
        samples[name] = absolute(Path(path), Path.cwd())
    return samples


def check_any_job(path: Path, overrides: list[str], samples: Mapping[str, Path]) -> Iterator[str]:
    """For `fedloom run --check`. A job for sites is rehearsed, after the usual check if it can run here."""
    job = load_job(path, overrides).job
    if samples or policy.data_of(job):
        yield from rehearse(path, overrides, samples)
        return
    yield from check_job(path, overrides)
    is_project = job.include or job.requires or job.sites or job.about.title or job.about.purpose
    if is_project and any(".py:" in part.name for part in (job.task, job.algorithm, job.analysis) if part):
        yield from rehearse(path, overrides, samples, has_local_data=True)


def rehearse(
    path: Path, overrides: list[str], samples: Mapping[str, Path], has_local_data: bool = False
) -> Iterator[str]:
    """Lines to print. Without `samples` of its data sets, the job's code is imported and its model is built."""
    found = load_job(path, overrides)
    if lacking := packages.missing(found.job.requires):
        raise InputError(f"requires: this host lacks {', '.join(lacking)}, so it cannot try the job. Install that.")
    implied = implied_overrides(found, MIN_SITES)
    found = found.giving(implied)
    asked = program_of(found, federated=True)
    if has_local_data:
        asked, samples = _with_named_data(asked)
    offer = offer_of(asked.job, asked, {})
    names = policy.data_of(offer.job)
    if unused := sorted(samples.keys() - set(names)):
        raise InputError(f"--data: the job has no site:{unused[0]:.80}. {suggest(unused[0], names)}")
    try:
        policy.check_for_any_site(offer.job)
    except policy.PolicyRefusal as refusal:
        advice = f" {_ADVICE}" if str(refusal).startswith("data:") and offer.files else ""
        raise InputError(f"no site would take this job: {refusal}{advice}") from None
    listed = f": {some_of(list(offer.files), 20)}" if offer.files else ""
    yield f"offer:     {byte_size(len(offer.content))}, with {counted(len(offer.files), 'file')}{listed}"
    yield from _in_a_new_process(offer, samples, found.folder)


def _with_named_data(asked: Program) -> tuple[Program, dict[str, Path]]:
    """Takes the task's data here, and any other path that an override gives it, for a site's."""
    keys = {"data", "test", *(key.removeprefix("task.") for key in asked.overridden)}
    options = dict(asked.task.options)
    samples: dict[str, Path] = {}

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return [named(item) for item in value]
        if isinstance(value, dict):
            return {key: named(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        name = f"data{len(samples)}"
        samples[name] = Path(value)
        return SITE + name

    for key in sorted(keys & asked.task.path_keys):
        options[key] = named(options[key])
    return replace(asked, task=replace(asked.task, options=options)), samples


def _in_a_new_process(offer: Offer, samples: Mapping[str, Path], home: Path) -> Iterator[str]:
    with (
        tempfile.TemporaryDirectory(prefix="fedloom-check-") as empty,
        Child(_try_offer, offer.content, dict(samples), Path(empty), home, isolated=True) as child,
    ):
        while (line := child.receive()) is not None:
            yield line.decode(errors="replace")
        if child.wait():
            cause = child.error or "its process has crashed"
            kind = InputError if isinstance(cause, InputError) else FedloomError
            raise kind(f"the job fails in an empty folder, as it would at a site: {cause}\n{_ADVICE}")


def _try_offer(parent: Parent, content: bytes, samples: dict[str, Path], empty: Path, home: Path) -> None:
    show_messages()
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != home.resolve()]  # from PYTHONPATH
    os.chdir(empty)
    offer = Offer.read(content)
    parts = unpacked(offer, empty / "code", policy.resolve(offer.job, samples, empty))
    job = empty / "job.yaml"
    job.write_text(yamlfile.dump(offer.settings | parts))
    lacking = sorted(set(policy.data_of(offer.job)) - samples.keys())
    for line in _without_data(load_program(job), lacking) if lacking else check_job(job, []):
        parent.send(line.encode(errors="replace"))


def _without_data(program: Program, lacking: list[str]) -> Iterator[str]:
    yield "code:      it imports"
    if program.analysis:
        start_analysis(program.analysis.build(), program.build_task())
    elif not _needs_a_sites_model(program.job):
        with user_code("building the model"):  # as the master does, which has no data either
            build_model(program.job, program.build_task(), torch.device("cpu"), outline=True)
        yield "model:     it builds"
    yield f"data:      not tried. To try it, give a sample as --data {lacking[0]}=PATH"


def _needs_a_sites_model(job: Job) -> bool:
    models = [job.task.options.get(key) for key in policy.MODEL_PLACES if key in policy.places_of(job.task.name)]
    return bool(policy.names_in(models))
