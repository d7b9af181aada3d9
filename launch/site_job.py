"""The child process in which a site runs one approved job, and takes its final model."""

import logging
import signal
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import torch

from fedloom.config.job import WORKER_KEYS, ClusterSettings
from fedloom.errors import FedloomError, InputError, explain
from fedloom.federation import calls, members, policy
from fedloom.federation.client_budget import BudgetForClients
from fedloom.federation.egress import EgressFilter, FilteredChannel
from fedloom.federation.handover import take_analysis, take_model, take_report
from fedloom.federation.jobs import SiteJob
from fedloom.federation.pinned import PinnedClient
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site import SiteFolder
from fedloom.federation.site_analysis import FederationAnalysisSite
from fedloom.federation.site_setup import FederationSite, check_paths
from fedloom.federation.site_stats import StatsSite
from fedloom.federation.unpacking import unpacked
from fedloom.launch.load import load_program
from fedloom.launch.site import own_cluster
from fedloom.launch.worker import other_ranks
from fedloom.program import Program
from fedloom.report.logs import keep_messages, show_messages
from fedloom.secure.client import SecAggClient
from fedloom.system.child import Parent
from fedloom.system.locks import locked
from fedloom.system.processes import handling, unless_echo
from fedloom.transport.channel import Channel
from fedloom.transport.control import DialedChannel
from fedloom.worker.analysis import AnalysisWorker
from fedloom.worker.connection import BaseWorker, Leave, Worker
from fedloom.worker.executor import Executor
from fedloom.worker.parts import open_executor

if TYPE_CHECKING:
    from fedloom.worker.trainers.sharded.orders import Orders

log = logging.getLogger("fedloom")


def load_approved(egress: EgressFilter, settings: SiteSettings, cluster: ClusterSettings) -> Program:
    """The one place where an offer's code is written out and imported."""
    job = egress.job
    status = job.status(settings)
    if status.state not in ("approved", "done"):
        raise InputError(f"the job {job.id} is {status.state}")
    offer = job.offer()
    if not job.decided:
        members.accept(offer, job.site)
    parts = unpacked(offer, job.code, policy.resolve(offer.job, settings.data, job.site.folder))
    own = {f"cluster.{key}": value for key, value in cluster.model_dump(mode="json").items() if key in WORKER_KEYS}
    program = load_program(offer.settings | parts, own)
    check_paths(program, offer, egress)
    return replace(program, overridden=(), same_data=True)  # a site has one worker


def reading_problem(job: SiteJob, settings: SiteSettings) -> str:
    """For the operator: why a job of built-in code cannot read the site's data as it is, if it cannot."""
    offer = job.offer()
    parts = policy.resolve(offer.job, settings.data, job.site.folder)
    try:
        task = load_program(offer.settings | parts).build_task()
        task.clients()
        task.test_data()
    except InputError as error:
        return str(error)
    return ""


def _secagg_client(egress: EgressFilter, settings: SiteSettings) -> SecAggClient:
    advice = "The site's operator can allow it with `fedloom site approve`."
    job = egress.job
    client = PinnedClient(egress, job.site.key(), job.openings, advice, settings.policy.peers, egress.refuse)
    if settings.policy.has_budget_for_clients:
        client.budget = BudgetForClients(egress, settings)
    return client


def _reading_data(job: SiteJob) -> AbstractContextManager[None]:
    """Jobs that run at once take turns, since each reads and then writes the site's records of rows and clients."""
    return locked(job.site.folder / ".reading.lock")


def _note_join(job: SiteJob) -> None:
    job.record_failure(None)
    job.audit.note("joined")


def site_worker(
    egress: EgressFilter, program: Program, settings: SiteSettings, orders: "Orders | None" = None
) -> Worker:
    """With `orders`, this process is rank 0 of a sharded worker."""
    settings = egress.job.own_settings(settings)
    site = FederationSite(egress, settings)

    def open_at_site(own: Program, agreed: str, index: int, device: torch.device, run: str) -> Executor:
        with _reading_data(egress.job):
            return open_executor(own, agreed, index, device, run, site=site, orders=orders)

    def on_join() -> None:
        egress.job.folder_for(egress.run)  # so that the state which this run leaves is known, and can be pruned
        _note_join(egress.job)

    return Worker(
        program,
        name=egress.name,
        open_executor=open_at_site,
        on_join=on_join,
        site_client=_secagg_client(egress, settings),
    )


def _site_of_another_rank(folder: Path, id: str, settings: SiteSettings) -> FederationSite:
    return FederationSite(EgressFilter(SiteJob(SiteFolder(folder), id)), settings, leads=False)


def _serve_master(worker: BaseWorker, egress: EgressFilter, cluster: ClusterSettings) -> bool:
    """True if the master has finished. Raises the site's own errors."""
    address = egress.job.site.address

    def connect() -> tuple[Channel, str]:
        return FilteredChannel(DialedChannel(address, cluster, ""), egress), address

    try:
        worker.run(connect)
    except FedloomError as error:
        if egress.told:
            raise
        log.error("%s", error)  # the master's doing, or the network's
        return False
    return True


def _give_stats(egress: EgressFilter, program: Program, settings: SiteSettings, cluster: ClusterSettings) -> None:
    job = egress.job
    site = StatsSite(egress, settings, _secagg_client(egress, settings), partial(_reading_data, job))
    if _serve_master(AnalysisWorker(program, site, egress.name, partial(_note_join, job)), egress, cluster):
        site.finish()


def _new_result(job: SiteJob, cluster: ClusterSettings) -> calls.PollReply | None:
    """The master's word that it has a result which the site lacks."""
    reply = calls.poll(job.site.address, cluster, calls.Poll(job=job.id, state="approved", model=job.received))
    return reply if reply.offer is None and reply.model not in ("", job.received) else None


def _analyse(egress: EgressFilter, program: Program, settings: SiteSettings, cluster: ClusterSettings) -> None:
    job = egress.job
    site = FederationAnalysisSite(egress, settings, _secagg_client(egress, settings), partial(_reading_data, job))
    if not _serve_master(AnalysisWorker(program, site, egress.name, partial(_note_join, job)), egress, cluster):
        return
    if reply := _new_result(job, cluster):
        take_analysis(job, reply, partial(calls.fetch, job.site.address, cluster))
        log.info("the result and its report are in %s", job.run)


def _train(egress: EgressFilter, program: Program, settings: SiteSettings, cluster: ClusterSettings) -> None:
    job = egress.job
    site = job.site
    # If the site shards its model, the other ranks follow its rules too, and talk to no master.
    their_site = partial(_site_of_another_rank, site.folder, job.id, settings)
    with other_ranks(program, 0, their_site) as (orders, _):
        if not _serve_master(site_worker(egress, program, settings, orders), egress, cluster):
            return
    if reply := _new_result(job, cluster):
        fetch = partial(calls.fetch, site.address, cluster)
        take_report(job, reply, fetch)
        take_model(job, program, reply, fetch)
        log.info("the final model is in %s", job.model)


def _work(egress: EgressFilter, settings: SiteSettings, cluster: ClusterSettings) -> None:
    program = load_approved(egress, settings, cluster)
    settings = egress.job.own_settings(settings)
    if egress.job.offer().stats:
        _give_stats(egress, program, settings, cluster)
    elif program.analysis:
        _analyse(egress, program, settings, cluster)
    else:
        _train(egress, program, settings, cluster)


def _note_failure(egress: EgressFilter, settings: SiteSettings, failure: FedloomError) -> None:
    if egress.refusal:
        egress.job.record_refusal(egress.refusal, settings)
    else:
        egress.job.record_failure(egress.told or egress.redact_error(str(failure), isinstance(failure, InputError)))


@unless_echo
def _leave(_: signal.Signals) -> NoReturn:
    raise Leave


def _name_job(id: str, record: logging.LogRecord) -> bool:
    """Jobs that run at once share the site's log."""
    record.msg = f"job {id:.8}: {record.msg}"
    return True


def main(_server: Parent, folder: Path, id: str, overrides: list[str]) -> None:
    site = SiteFolder(folder)
    show_messages()
    keep_messages(site.log)
    egress = EgressFilter(SiteJob(site, id))
    settings = site.settings()
    if settings.runs_at_once > 1:
        log.addFilter(partial(_name_job, id))
    with suppress(Leave), handling([signal.SIGTERM], _leave):
        try:
            _work(egress, settings, own_cluster(site, overrides))
        except Exception as error:
            with suppress(FedloomError):  # the disk is full, which `fedloom site serve` finds and tells by itself
                _note_failure(egress, settings, explain(error, "the job"))


def stand_by(server: Parent, folder: Path, overrides: list[str]) -> None:
    """`main`, for the job that the server names later. By then torch has been imported."""
    if id := server.receive():
        main(server, folder, id.decode(), overrides)
