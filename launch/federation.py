"""Being the master of a federation."""

import logging
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fedloom.config import defaults
from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile, load_job
from fedloom.errors import InputError
from fedloom.federation import policy
from fedloom.federation.attendance import Attendance, check_count
from fedloom.federation.connections import Connections
from fedloom.federation.coordinator import Federation
from fedloom.federation.final_model import FinalModelService
from fedloom.federation.gate import FederationGate
from fedloom.federation.offer import CODE, Offer, make_offer
from fedloom.federation.polls import PollService
from fedloom.federation.reports import SiteReports
from fedloom.federation.watcher import MemberWatcher
from fedloom.launch.load import load_program, program_of
from fedloom.launch.master import open_master
from fedloom.master.master import Master
from fedloom.master.service import Service
from fedloom.plan import reducer_class
from fedloom.program import Program
from fedloom.transport.addresses import join_address, split_address
from fedloom.transport.channel import Channel

_MAX_WORKERS = 1000

log = logging.getLogger("fedloom")


def count_of_sites(job: Job, given: frozenset[str]) -> int | None:
    """How many sites are enough. None stands for all, as does the 0 of a job that was rehearsed in one process."""
    if "cluster.workers" not in given:
        return None
    return job.cluster.workers or None


def _in_a_federation(found: JobFile, members: int) -> dict[str, Any]:
    """The overrides that a federation implies."""
    job = found.job
    everyone = max(members, reducer_class(job).min_sites, 1)
    implied = defaults.in_a_federation(job, found.given)
    implied["cluster.workers"] = count_of_sites(job, found.given) or min(everyone, _MAX_WORKERS)
    if job.eval.where == "auto" and policy.names_in(job.task.options):
        implied["eval.where"] = "workers"
    return implied


def _offer(job: Job, asked: Program) -> Offer:
    """`job` is the run's, and `asked` still has the job file's `site:NAME`."""
    parts = {section: getattr(asked, section).plain() for section in CODE}
    if job.eval.where == "master" and "test" in asked.task.path_keys and asked.task.options["test"]:
        parts["task"]["test"] = None  # the coordinator's own
    return make_offer(job.replace(parts))


def everywhere(address: str) -> str:
    """Where to listen, so that sites which dial `address` get through. It may be a proxy's or a firewall's."""
    host, port = split_address(address)
    try:
        local = ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    return address if local else join_address("0.0.0.0", port)


def _with_own_data(asked: Program, federation: Federation, folder: Path) -> Program:
    """The job as the master runs it, with the paths that federation.yaml gives for a `site:NAME`."""
    own = policy.resolve(asked.job, federation.settings.data, federation.folder)
    for key in policy.MODEL_PLACES:
        lacking = policy.names_in(own["task"].get(key))
        if lacking and key in policy.places_of(asked.task.name):
            raise InputError(
                f"task.{key}: the master needs its own copy of site:{lacking[0]}. "
                f"Give its path in {folder / 'federation.yaml'}, as in data: {{{lacking[0]}: PATH}}"
            )
    # A run stores the defaults that it took, so it must know which keys the job left out.
    return replace(load_program(asked.job.plain() | own), given=asked.given)


def be_coordinator(
    job: Path, overrides: list[str], folder: Path, listen: str | None, overwrite: bool, metrics: str | None = None
) -> None:
    federation = Federation(folder)
    found = load_job(job, overrides)
    count = count_of_sites(found.job, found.given)
    implied = _in_a_federation(found, len(federation.names()))
    asked = program_of(replace(found, job=found.job.replace(implied), given=found.given.union(implied)), federated=True)
    program = _with_own_data(asked, federation, folder)
    _offer(asked.job, asked)  # refuses what it can before the run folder is touched
    if overwrite or not program.job.out.exists():  # a run that resumes may have lost members
        check_count(federation, count, reducer_class(program.job).min_sites)
    defaults.warn_of_keys_left_to_sites(found.job)
    if program.job.log.every:
        log.warning("log.every prints in each site's own log, since a step's loss may come from a few examples")
    gate = FederationGate(federation)
    service = Service(listen or everywhere(federation.settings.address), program.job.cluster, gate)
    try:
        with open_master(program, overwrite, launched=False, may_exit=True, metrics=metrics) as master:
            _coordinate(federation, gate, service, master, _offer(master.store.job, asked), count)
    finally:
        service.stop()


def _coordinate(
    federation: Federation, gate: FederationGate, service: Service, master: Master, offer: Offer, count: int | None
) -> None:
    """Offer the job, run it with the sites that approve it, and hand them the model."""
    run = master.store
    reports = SiteReports(federation, offer.id)
    connections = Connections(offer.id, federation.audit)
    final_model = FinalModelService(gate, master, offer.id, reports)
    polls = PollService(gate, offer, reports, connections, run.progress.name, final_model.digest_for)

    attendance = Attendance(federation, reports, master, count)
    master.is_complete = attendance.is_complete
    master.more_status = attendance.status
    master.more_summary = partial(attendance.summary, offer.id)

    def accept(channel: Channel) -> None:
        master.accept(connections.add(channel))

    audit = federation.audit.about(job=offer.id)
    audit.note("started", run=str(run.folder.path))
    with MemberWatcher(master, reports, connections, audit).watching():
        service.start(accept, master.status, [polls.handler(), final_model.handler()])
        log.info("listening on %s, and offering the job %s", service.address, offer.id)
        master.run()
        final_model.wait_until_fetched(run.job.cluster)
