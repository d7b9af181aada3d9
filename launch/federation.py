"""Being the master of a federation."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from fedloom.config.job import Job
from fedloom.config.jobfile import JobFile, load_job
from fedloom.errors import InputError
from fedloom.federation import policy
from fedloom.federation.coordinator import Federation
from fedloom.federation.gate import FederationGate
from fedloom.federation.offer import CODE, Offer, make_offer
from fedloom.launch.load import load_program, program_of
from fedloom.launch.master import open_master
from fedloom.master.service import Service
from fedloom.program import Program
from fedloom.transport.addresses import join_address, split_address

log = logging.getLogger("fedloom")


def _in_a_federation(found: JobFile) -> dict[str, Any]:
    """The overrides that a federation implies."""
    job = found.job
    if job.cluster.transport != "grpc" and "cluster.transport" in found.given:
        raise InputError(f"a federation always uses grpc. Remove cluster.transport: {job.cluster.transport}.")
    for key in ("tls", "parallel"):
        if getattr(job.cluster, key):
            why = "brings its own certificates" if key == "tls" else "has one process at each site"
            raise InputError(f"a federation {why}. Remove cluster.{key}.")
    at_sites = job.eval.where == "auto" and policy.names_in(job.task.options)
    return {
        "cluster.transport": "grpc",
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


def be_coordinator(job: Path, overrides: list[str], folder: Path, listen: str | None, overwrite: bool) -> None:
    federation, found = Federation(folder), load_job(job, overrides)
    asked = program_of(replace(found, job=found.job.replace(_in_a_federation(found))))
    own = policy.resolve(asked.job, federation.settings.data, federation.folder)
    for key in policy.MODEL_PLACES:
        if key in policy.places_of(asked.task.name) and (names := policy.names_in(own["task"].get(key))):
            raise InputError(
                f"task.{key}: the master needs its own copy of site:{names[0]}. "
                f"Give its path in {folder / 'federation.yaml'}, as in data: {{{names[0]}: PATH}}"
            )
    program = load_program(asked.job.plain() | own)
    _offer(asked.job, asked)  # refuses what it can before the run folder is touched
    if program.job.log.every:
        log.warning("log.every prints in each site's own log, since a step's loss may come from a few examples")
    gate = FederationGate(federation)
    service = Service(listen or everywhere(federation.settings.address), program.job.cluster, gate)
    with ExitStack() as cleanup:
        cleanup.callback(service.stop)
        master = cleanup.enter_context(open_master(program, overwrite, launched=False, may_exit=True))
        offer = _offer(master.store.job, asked)
        cleanup.enter_context(gate.attending(master, offer))
        service.start(master.accept, master.status)
        sites = max(1, program.job.cluster.workers)
        log.info("listening on %s, and offering the job %s. It starts with %d sites.", service.address, offer.id, sites)
        master.run()
        gate.hand_over(program.job.cluster)
