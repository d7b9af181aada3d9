"""`fedloom stats`: a job's data in figures. Nothing is trained, and the run folder is not touched."""

import heapq
import json
import logging
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.analysis import start_analysis
from fedloom.config.components import WORKER
from fedloom.config.job import ClusterSettings, Job
from fedloom.config.protections import Protections
from fedloom.errors import FedloomError, InputError
from fedloom.federation import policy
from fedloom.federation.attendance import check_count
from fedloom.federation.connections import Connections
from fedloom.federation.coordinator_folder import Federation, Membership
from fedloom.federation.offer import Offer, stats_offer
from fedloom.federation.polls import PollService
from fedloom.federation.reports import SiteReports
from fedloom.federation.stats import Statistics, StatsAttendance
from fedloom.launch.federation import Port, count_of_sites, hold_to_members, members_of_sums, own_port
from fedloom.launch.load import load_program
from fedloom.master.analysis import AnalysisMaster
from fedloom.master.cancel import Cancel
from fedloom.master.sites import Sites
from fedloom.master.store.analysis import AnalysisRun
from fedloom.master.store.folder import RunFolder
from fedloom.plan import reducer_class
from fedloom.program import Program
from fedloom.stats.pooling import Pooler
from fedloom.stats.rows import Outline, Rows, joined
from fedloom.stats.summing import sum_up
from fedloom.system.text import some_of
from fedloom.tasks.classifier import Classifier
from fedloom.worker.analysis import PreparedClients

#: A local job's largest clients are shown one by one, and the others together.
MAX_SHOWN = 20
_WHY_PLAIN = "the statistics compare the sites, unless the job sets server.aggregate: secure"

log = logging.getLogger("fedloom")


def _read_clients(program: Program, worker: int = 0) -> tuple[dict[str, Rows], Outline]:
    analysis = Statistics()
    return PreparedClients(analysis, program, index=worker).by_id, analysis.outline


def _same_rows(one: Rows, other: Rows) -> bool:
    for ours, theirs in ((one.labels, other.labels), (one.cells, other.cells)):
        if ours is not None and theirs is not None and not np.array_equal(ours, theirs, equal_nan=True):
            return False
    return one.examples == other.examples


def _all_clients(program: Program) -> tuple[dict[str, Rows], Outline]:
    clients, outline = _read_clients(program)
    if WORKER not in json.dumps(program.task.options):  # every worker has the same data
        return clients, outline
    for worker in range(1, program.job.cluster.workers):
        for client, rows in _read_clients(program, worker)[0].items():
            if not _same_rows(clients.setdefault(client, rows), rows):
                raise InputError(f"two workers have a client {client!r}, with different data. Give each its own id.")
    return clients, outline


def _head(program: Program, pooled: dict[str, Any], outline: Outline) -> dict[str, Any]:
    if pooled["classes"] is None and outline.classes is not None:
        log.info("classes are not counted, since the task's data sets do not show a class for each example")
    return {"task": program.job.task.name.rpartition(":")[2], "pooled": pooled}


def _without_analysis(program: Program) -> Program:
    """Of a job's analysis, only the columns that it has added to the task count here."""
    return replace(program, job=program.job.replace({"analysis": None}), analysis=None)


def local_stats(path: Path, overrides: list[str]) -> dict[str, Any]:
    program = _without_analysis(load_program(path, overrides))
    program.check_default_workers()
    clients, outline = _all_clients(program)
    largest = sorted(heapq.nlargest(MAX_SHOWN, clients, key=lambda client: clients[client].examples))
    if not reducer_class(program.job).sees_clients:
        log.info("with server.aggregate: secure, only the pooled figures are shown")
        whole = [sum_up(joined(clients.values()), len(clients), outline, 1)]
        return _head(program, Pooler(whole, outline).figures(whole), outline) | {"clients": {}, "other_clients": None}
    sizes = sorted(rows.examples for rows in clients.values())
    shown = {client: sum_up(clients.pop(client), 1, outline, 1) for client in largest}
    others = [sum_up(joined(clients.values()), len(clients), outline, 1)] if clients else []
    everyone = [*shown.values(), *others]
    pool = Pooler(everyone, outline)
    return _head(program, pool.figures(everyone), outline) | {
        "clients": {client: pool.figures([sums]) for client, sums in shown.items()},
        "other_clients": pool.figures(others) if others else None,
        "client_sizes": {"smallest": sizes[0], "median": statistics.median_low(sizes), "largest": sizes[-1]},
    }


def federation_stats(path: Path, overrides: list[str], folder: Path, listen: str | None) -> dict[str, Any]:
    program = load_program(path, overrides)
    federation = Federation(folder).only(program.job.sites)
    return ask_sites(federation, program, partial(own_port, federation, listen))


def ask_sites(federation: Membership, program: Program, open_port: Callable[[ClusterSettings], Port]) -> dict[str, Any]:
    program = _without_analysis(program)
    job = program.job
    enough = count_of_sites(job, program.given)
    reducer = reducer_class(job)
    check_count(federation, enough, reducer.min_sites)
    task = program.task.plain()
    if "test" in program.task.path_keys and task["test"] and not policy.is_named(task["test"]):
        task["test"] = None  # the coordinator's own
    analysis = Statistics()
    # Other tasks name no classes or columns, and may need the sites' files to be built.
    if issubclass(program.task.cls, Classifier):
        start_analysis(analysis, program.build_task())
    secure = not reducer.sees_clients
    members = members_of_sums(federation, job, enough, earlier=None)
    noise = _terms_of_noise(job)
    offer = stats_offer(
        task, job.seed, secure, noise, members, job.round.min_sites, project=job, submitter=federation.submitter
    )
    # The sites hear only what the offer has, and none of the job's keys for training.
    offered = load_program(offer.settings | {"task": task}, {"cluster.workers": len(federation.names())})

    gate, service = open_port(job.cluster)
    with ExitStack() as cleanup:
        cleanup.callback(service.stop)
        temporary = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fedloom-stats-"))
        scratch = RunFolder(Path(temporary), overwrite=False)
        cleanup.callback(scratch.close)
        run = AnalysisRun(offered, analysis, scratch, overwrite=False, federated=True)
        hold_to_members(run.plan.reducer, offer)
        cancel = Cancel()
        master = AnalysisMaster(run, Sites(cancel), cancel, launched=False)
        reports = SiteReports(federation, offer.id)
        connections = Connections(offer.id, federation.audit)
        attendance = StatsAttendance(master, reports, connections, enough, job.cluster.heartbeat_timeout)
        polls = PollService(
            gate, offer, reports, connections, run.progress.name, why_plain="" if secure else _WHY_PLAIN
        )
        service.start(lambda channel: master.accept(connections.add(channel)), dict, [polls.handler()])
        _announce(federation, offer, service.address, enough)
        try:
            master.run()
        except InputError as error:  # a site's refusal is no mistake in this command's input
            raise FedloomError(str(error)) from None
        figures = attendance.with_sites(json.loads(scratch.analysis.read_bytes()))
    if figures["missing_sites"]:
        log.warning("the figures leave out %s. The JSON and the page say why.", some_of(list(figures["missing_sites"])))
    if noise:
        figures |= {"epsilon": noise["epsilon"], "delta": noise["delta"]}
    return _head(program, figures["pooled"], analysis.outline) | figures


def _terms_of_noise(job: Job) -> dict[str, Any] | None:
    """The offer's `privacy`, if the sites add noise in this job. It leaves most of the job's ε for training."""
    terms = Protections.of(job).noise_at_site
    if terms is None:
        return None
    epsilon = terms.epsilon / 3 if terms.epsilon else 1.0
    log.info("the statistics get noise, and cost each site's data ε = %.3g", epsilon)
    return {"unit": terms.unit, "clip": 1.0, "epsilon": epsilon, "delta": terms.delta, "rounds": 1}


def _announce(federation: Membership, offer: Offer, address: str, enough: int | None) -> None:
    names = federation.names()
    whom = some_of(names)
    if enough and enough < len(names):
        whom = f"{enough} of {whom}"
    log.info("listening on %s, offering the job %s, and waiting for %s", address, offer.id, whom)
    federation.audit.note("started", job=offer.id, kind="stats")
