"""`fedloom eval` in a federation: as a job for all sites, and at one site on its own data."""

import itertools
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from fedloom.config import defaults
from fedloom.config.job import Job
from fedloom.config.jobfile import load_job
from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.evaluation.evaluator import chosen_clients
from fedloom.evaluation.history import SECTIONS
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob
from fedloom.federation.pseudonyms import Pseudonyms
from fedloom.federation.runs import name_of_run
from fedloom.federation.site import SiteFolder
from fedloom.federation.submission import pack_one
from fedloom.federation.user import UserFolder
from fedloom.launch.federation import be_coordinator
from fedloom.launch.following import submit_and_fetch
from fedloom.launch.load import program_of
from fedloom.launch.saved import SavedRun, job_file_of
from fedloom.launch.site import own_cluster
from fedloom.launch.site_job import load_approved
from fedloom.model.build import model_file
from fedloom.plan import has_own_models
from fedloom.report.page import write_report
from fedloom.report.run import RunReader

#: The sections of a run's job that an evaluation takes over.
_KEPT = {"task", "algorithm", "rounds", "seed", "client", "clients_per_round", "privacy", "eval"}
_KEPT |= {"about", "sites", "include", "requires"}
#: A site's model is whole, and its figures stay there. So none of these features has a use, or may refuse the job.
_AT_ONE_SITE = ["algorithm=fedavg", "client.local=[]", "client.state_at=site", "eval.finetune=null", "privacy=null"]
_AT_ONE_SITE += ["server=null", "round=null", "compression=null", "asynchronous=null", "eval.every=1"]

log = logging.getLogger("fedloom")


def _with_site_names(value: Any, names: dict[str, str]) -> Any:
    """A run's job has the coordinator's own paths in the place of some `site:NAME`. `names` is by path."""
    if isinstance(value, dict):
        return {key: _with_site_names(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_site_names(item, names) for item in value]
    is_path = isinstance(value, str) and value.startswith("/")
    return names.get(os.path.realpath(value), value) if is_path else value


def _evaluation_job(trained: Job, run: Path, federation: Federation | None) -> dict[str, Any]:
    """A job of no rounds, in a new folder beside the run."""
    settings = defaults.for_evaluation(trained).plain()
    job = {key: value for key, value in settings.items() if key in _KEPT}
    if federation:  # a run that a user has fetched has the names already
        job["task"] = _with_site_names(job["task"], federation.site_names())
    if Protections.of(trained).masks:
        job["round"] = {"min_sites": settings["round"]["min_sites"]}
    folder = job_file_of(run).parent.resolve()
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    out = next(path for suffix in suffixes if not (path := folder.with_name(f"{folder.name}-eval{suffix}")).exists())
    return job | {"init": str(model_file(run).resolve()), "out": str(out)}


def evaluate_in_federation(run: Path, overrides: list[str], folder: Path, listen: str | None) -> dict[str, Any]:
    """Have the sites score a run's model, and give their figures. The evaluation is a run of its own.

    `folder` is the federation's, or that of a user who submits the run.
    """
    federation = None if UserFolder.is_one(folder) else Federation(folder)
    job = _evaluation_job(load_job(job_file_of(run)).job, run, federation)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "evaluation.yaml"
        path.write_text(yaml.safe_dump(job))
        program = program_of(load_job(path, overrides))
        if program.job.rounds:
            raise InputError("an evaluation trains nothing. Remove rounds, or go on training with `fedloom master`.")
        if has_own_models(program.job, program.algorithm.build()):
            raise InputError(
                "this run's clients have models of their own, which stay at their sites. Each site can score its "
                "own with `fedloom eval SITE/runs/ID`. If the global model is whole, add algorithm=fedavg to score it."
            )
        if federation:
            be_coordinator(path, overrides, folder, listen, overwrite=False)
        else:
            submit_and_fetch(UserFolder(folder), pack_one(path, overrides), program.job.out)
    result = RunReader(program.job.out)
    line = next(result.lines())
    keys = (*SECTIONS, "intervals", "per_client", "unscored", "epsilon")
    if not line.keys() & set(SECTIONS):
        raise InputError(
            "no site has given a figure. The task needs test or validation data there, and no client-level privacy. "
            "To score all the data of sites that have not trained, add eval.holdout=[SITE]."
        )
    write_report([result.folder], result.folder / "report.html", csv_folder=result.folder)
    log.info("the report is %s", result.folder / "report.html")
    curves = {key: value for key, value in result.summary.items() if key == "curves"}
    return {key: line[key] for key in keys if key in line} | curves


class SiteRun(SavedRun):
    """The model that a site has received, with the approved job and the site's own data."""

    def __init__(self, path: Path, folder: Path, overrides: Sequence[str]) -> None:
        self._site = SiteFolder(folder.parents[1])
        job = SiteJob(self._site, folder.name.partition(".")[0])
        approved = load_approved(EgressFilter(job), self._site.settings(), own_cluster(self._site, [])).job
        self._pseudonyms = Pseudonyms(job, name_of_run(folder))
        own_models = folder / "clients"
        if Protections.of(approved).kept_tensors and own_models.is_dir() and path.resolve().parent != own_models:
            raise InputError(f"under client.local only the clients' own models are whole. Name a file in {own_models}.")
        super().__init__(path, [*_AT_ONE_SITE, *overrides], settings=approved.plain())

    @cached_property
    def keys(self) -> dict[str, Any]:
        """By the ids that the master knew, which have seeded each client's data."""
        known_as = {id: pseudonym for pseudonym, id in self._pseudonyms.recorded("clients").items()}
        return {known_as.get(str(key), f"{self._site.name}/{key}"): key for key in self.clients}

    @cached_property
    def scored(self) -> Sequence[str]:
        return chosen_clients(self.job, self.plan.holdout.others(sorted(self.keys)))
