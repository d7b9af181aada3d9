"""Being the master of a federation."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile, load_job
from fedloom.errors import InputError
from fedloom.federation import policy
from fedloom.federation.attendance import Attendance, check_count
from fedloom.federation.coordinator import Federation
from fedloom.federation.gate import FederationGate
from fedloom.federation.offer import CODE, Offer, make_offer
from fedloom.launch.load import load_program, program_of
from fedloom.launch.master import open_master
from fedloom.master.service import Service
from fedloom.program import Program
from fedloom.secure.messages import MIN_SITES
from fedloom.transport.addresses import join_address, split_address

_MAX_WORKERS = 1000

log = logging.getLogger("fedloom")


def count_of_sites(job: Job, given: frozenset[str]) -> int | None:
    """How many sites are enough. None stands for all, as does the 0 of a job that was rehearsed in one process."""
    return job.cluster.workers if "cluster.workers" in given and job.cluster.workers else None


def _in_a_federation(found: JobFile, members: int) -> dict[str, Any]:
    """The overrides that a federation implies."""
    job = found.job
    if job.cluster.transport != "grpc" and "cluster.transport" in found.given:
        raise InputError(f"a federation always uses grpc. Remove cluster.transport: {job.cluster.transport}.")
    for key in ("tls", "parallel"):
        if getattr(job.cluster, key):
            why = "brings its own certificates" if key == "tls" else "has one process at each site"
            raise InputError(f"a federation {why}. Remove cluster.{key}.")
    at_sites = job.eval.where == "auto" and policy.names_in(job.task.options)
    everyone = max(members, MIN_SITES if job.secure else 1)
    return {
        "cluster.transport": "grpc",
        "cluster.workers": count_of_sites(job, found.given) or min(everyone, _MAX_WORKERS),
        "client.state_at": job.client.state_at or "site",
        "eval.where": "workers" if at_sites else job.eval.where,
    }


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


def be_coordinator(
    job: Path, overrides: list[str], folder: Path, listen: str | None, overwrite: bool, metrics: str | None = None
) -> None:
    federation, found = Federation(folder), load_job(job, overrides)
    count = count_of_sites(found.job, found.given)
    asked = program_of(replace(found, job=found.job.replace(_in_a_federation(found, len(federation.names())))))
    own = policy.resolve(asked.job, federation.settings.data, federation.folder)
    for key in policy.MODEL_PLACES:
        if key in policy.places_of(asked.task.name) and (names := policy.names_in(own["task"].get(key))):
            raise InputError(
                f"task.{key}: the master needs its own copy of site:{names[0]}. "
                f"Give its path in {folder / 'federation.yaml'}, as in data: {{{names[0]}: PATH}}"
            )
    program = load_program(asked.job.plain() | own)
    _offer(asked.job, asked)  # refuses what it can before the run folder is touched
    if overwrite or not program.job.out.exists():  # a run that resumes may have lost members
        check_count(federation, count, program.job.secure)
    if program.job.log.every:
        log.warning("log.every prints in each site's own log, since a step's loss may come from a few examples")
    gate = FederationGate(federation)
    service = Service(listen or everywhere(federation.settings.address), program.job.cluster, gate)
    with ExitStack() as cleanup:
        cleanup.callback(service.stop)
        master = cleanup.enter_context(open_master(program, overwrite, launched=False, may_exit=True, metrics=metrics))
        offer = _offer(master.store.job, asked)
        cleanup.enter_context(gate.attending(master, offer))
        attendance = Attendance(federation, gate, master, count)
        master.is_complete = attendance.is_complete
        master.more_status = attendance.status
        master.more_summary = partial(attendance.summary, offer.id)
        service.start(master.accept, master.status)
        log.info("listening on %s, and offering the job %s", service.address, offer.id)
        master.run()
        gate.hand_over(program.job.cluster)
