"""The master of one submitted run, in the confined process that the coordinator has started for it."""

import json
from pathlib import Path

from fedloom.config.job import ClusterSettings
from fedloom.config.jobfile import JobFile, load_job
from fedloom.federation.coordinator_folder import FederationSettings
from fedloom.federation.service.master_side import CoordinatorLink, ServedGate, ServedMembership, ServedService
from fedloom.federation.service.store import RunPaths, RunTerms, StoredRun
from fedloom.federation.user_calls import STATS_FILE
from fedloom.launch.federation import Port, coordinate, count_of_sites
from fedloom.launch.load import program_of
from fedloom.launch.stats import ask_sites
from fedloom.report.logs import show_messages
from fedloom.system.child import Parent
from fedloom.system.files import write_file


def _load(run: StoredRun, paths: RunPaths, settings: FederationSettings) -> JobFile:
    """The run's folder and its connections are the coordinator's to decide."""
    fixed = {
        "out": str(paths.out),
        "cluster.transport": "grpc",
        "cluster.tls": None,
        "cluster.heartbeat_timeout": settings.heartbeat_timeout,
    }
    overrides = [*run.overrides, *(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fixed.items())]
    return load_job(paths.job / run.file, overrides)


def _terms(found: JobFile) -> RunTerms:
    job = found.job
    return RunTerms(
        sites=list(job.sites) or None,
        to_begin=count_of_sites(job, found.given),
        to_go_on=job.round.min_sites or (1 if job.depends_on_real_time else None),
    )


def main(parent: Parent, folder: Path, settings_json: str, run_json: str, token: str) -> None:
    """`folder` is the federation's."""
    show_messages()
    settings = FederationSettings.model_validate_json(settings_json)
    run = StoredRun.model_validate_json(run_json)
    paths = RunPaths(folder, run)
    found = _load(run, paths, settings)
    coordinator = CoordinatorLink(parent)
    federation = ServedMembership(folder, settings, run.submitter, coordinator).only(found.job.sites)

    def open_port(cluster: ClusterSettings) -> Port:
        gate = ServedGate(federation, token)
        return gate, ServedService(cluster, gate, coordinator, _terms(found))

    if not run.stats:
        coordinate(federation, found, open_port)
    elif not (paths.out / STATS_FILE).exists():  # or else the coordinator was killed just as this had ended
        figures = ask_sites(federation, program_of(found), open_port)
        paths.out.mkdir(exist_ok=True)
        write_file(paths.out / STATS_FILE, [json.dumps(figures).encode()])
