"""Being the master of a federation."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.aggregation.reducer import Reducer
from fedloom.config import defaults
from fedloom.config.job import ClusterSettings, Job
from fedloom.config.jobfile import JobFile, load_job
from fedloom.errors import FedloomError, InputError
from fedloom.federation import policy
from fedloom.federation.attendance import Attendance, check_count
from fedloom.federation.connections import Connections
from fedloom.federation.coordinator_folder import Federation, Membership, everywhere
from fedloom.federation.final_model import FinalModelService
from fedloom.federation.gate import FederationGate, MemberGate
from fedloom.federation.offer import Offer, make_offer
from fedloom.federation.polls import PollService
from fedloom.federation.reports import SiteReports
from fedloom.federation.watcher import MemberWatcher
from fedloom.launch.load import load_program, program_of
from fedloom.launch.master import open_master
from fedloom.launch.secure_default import choose_sums, earlier_run
from fedloom.master.base import AnyMaster
from fedloom.master.service import Service
from fedloom.master.store.sites import SiteFiles
from fedloom.plan import reducer_class
from fedloom.program import Program
from fedloom.secure.messages import MIN_SITES
from fedloom.system.text import some_of
from fedloom.transport.channel import Channel

_MAX_WORKERS = 1000
#: Where the sites reach a master, and who lets them in.
Port = tuple[MemberGate, Service]

log = logging.getLogger("fedloom")


def count_of_sites(job: Job, given: frozenset[str]) -> int | None:
    """How many sites are enough. None stands for all, as does the 0 of a job that was rehearsed in one process."""
    if "cluster.workers" not in given:
        return None
    return job.cluster.workers or None


def implied_overrides(found: JobFile, members: int) -> dict[str, Any]:
    """The overrides that a federation implies."""
    job = found.job
    everyone = max(members, reducer_class(job).min_sites, 1)
    implied = defaults.in_a_federation(job, found.given)
    implied["cluster.workers"] = count_of_sites(job, found.given) or min(everyone, _MAX_WORKERS)
    if job.eval.where == "auto" and policy.names_in(job.task.options):
        implied["eval.where"] = "workers"
    return implied


def offer_of(job: Job, asked: Program, members: dict[str, str], submitter: str = "") -> Offer:
    """`job` is the run's, and `asked` still has the job file's `site:NAME`."""
    parts = {component.section: component.plain() for component in asked.components}
    if job.eval.where == "master" and "test" in asked.task.path_keys and asked.task.options["test"]:
        parts["task"]["test"] = None  # the coordinator's own
    return make_offer(job.replace(parts), members, submitter)


def _with_own_data(asked: Program, federation: Membership, folder: Path) -> Program:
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


def members_of_sums(federation: Membership, job: Job, enough: int | None, earlier: Path | None) -> dict[str, str]:
    """The sites that a secure job's offer names. `earlier` is the run that the job resumes, if there is one."""
    if reducer_class(job).sees_clients:
        return {}
    members = federation.fingerprints()
    if job.round.min_sites or not enough or enough >= len(members):
        return members
    if earlier:  # it goes on with the sites that it has
        parties = {site.party for site in SiteFiles(earlier).read()[0]}
        return {name: fingerprint for name, fingerprint in members.items() if name in parties}
    raise InputError(
        f"cluster.workers is {enough}, but each secure sum needs all {len(members)} members. Remove that key, or set "
        f"round.min_sites: {enough} to go on with so many."
    )


def hold_to_members(reducer: Reducer, offer: Offer) -> None:
    """The sites would refuse a sum of fewer than they have approved, so the master must wait for that many."""
    if offer.members:
        reducer.min_sites = offer.fewest_members


class _OtherMembers(FedloomError):
    """The job on offer no longer fits the federation's members."""


class _FederatedJob:
    """A job as the federation's present members get it."""

    def __init__(self, federation: Membership, folder: Path, found: JobFile, overwrite: bool) -> None:
        self._federation = federation
        self._folder = folder
        self._everyone = federation.fingerprints()
        self.count = count_of_sites(found.job, found.given)
        implied = implied_overrides(found, len(self._everyone))
        found = found.giving(implied)
        self._has_chosen = defaults.chooses_aggregate(found.given)
        found, why_plain = choose_sums(found, len(self._everyone), self.count, overwrite, self._for_master)
        self.asked = program_of(found, federated=True)
        self.program = _with_own_data(self.asked, federation, folder)
        job = self.program.job
        reducer = reducer_class(job)
        self.why_plain = why_plain if reducer.sees_clients else ""
        offer_of(self.asked.job, self.asked, {})  # refuses what it can before the run folder is touched
        earlier = earlier_run(job, overwrite)
        if overwrite or not job.out.exists():  # a run that resumes may have lost members
            check_count(federation, self.count, reducer.min_sites)
        elif not reducer.sees_clients:
            check_count(federation, None, reducer.min_sites)
        self.members = members_of_sums(federation, job, self.count, earlier)
        offer_of(self.asked.job, self.asked, self.members)

    def _for_master(self, found: JobFile) -> Program:
        return _with_own_data(program_of(found, federated=True), self._federation, self._folder)

    def announce(self) -> None:
        if self.members:
            log.info("the job uses secure sums over %s", some_of(list(self.members), 20))
        elif not self._has_chosen:
            log.info("the job has no secure sums, so the master sees each site's own update: %s", self.why_plain)

    def check_members(self, master: AnyMaster) -> None:
        """Raises if the job must be offered anew."""
        now = self._federation.fingerprints()
        if now == self._everyone or master.summary:
            return
        if self.members:
            have_only_left = now.items() <= self._everyone.items()
            remaining = len(now.items() & self.members.items())
            is_outdated = not have_only_left or remaining < master.store.plan.reducer.min_sites
        else:
            could_be_secure = len(self._everyone) < MIN_SITES <= len(now) and not self._has_chosen
            is_outdated = could_be_secure and not master.begun and not master.store.progress.round
        if is_outdated:
            raise _OtherMembers("the federation's members have changed, so the job is offered anew")


def own_port(federation: Federation, listen: str | None, cluster: ClusterSettings) -> Port:
    if federation.is_served():
        raise InputError(
            f"`fedloom federation serve` has the port of {federation.folder}. Submit the job to it, as a user: "
            "`fedloom user submit`, or name the user's folder after --federation in `fedloom stats` and `fedloom eval`."
        )
    gate = FederationGate(federation)
    return gate, Service(listen or everywhere(federation.settings.address), cluster, gate)


def be_coordinator(
    job: Path, overrides: list[str], folder: Path, listen: str | None, overwrite: bool, metrics: str | None = None
) -> None:
    """`fedloom master --federation`: this process has the federation's key and its port, for one job."""
    found = load_job(job, overrides)
    federation = Federation(folder).only(found.job.sites)
    coordinate(federation, found, partial(own_port, federation, listen), overwrite, metrics)


def coordinate(
    federation: Membership,
    found: JobFile,
    open_port: Callable[[ClusterSettings], Port],
    overwrite: bool = False,
    metrics: str | None = None,
) -> None:
    """Run a job with the federation's sites, and offer it anew whenever other members call for that."""
    defaults.warn_of_keys_left_to_sites(found.job)
    if found.job.log.every:
        log.warning("log.every prints in each site's own log, since a step's loss may come from a few examples")
    while True:
        federated = _FederatedJob(federation, federation.folder, found, overwrite)
        program = federated.program
        gate, service = open_port(program.job.cluster)
        try:
            with open_master(program, overwrite, False, may_exit=True, metrics=metrics, federated=True) as master:
                _offer_and_run(federation, gate, service, master, federated)
            return
        except _OtherMembers:
            log.warning("the federation's members have changed, so the job is offered anew")
            overwrite = False
        finally:
            service.stop()


def _offer_and_run(
    federation: Membership, gate: MemberGate, service: Service, master: AnyMaster, job: _FederatedJob
) -> None:
    """Offer the job, run it with the sites that approve it, and hand them the model."""
    run = master.store
    offer = offer_of(run.job, job.asked, job.members, federation.submitter)
    hold_to_members(run.plan.reducer, offer)
    job.announce()
    check_members = partial(job.check_members, master)
    reports = SiteReports(federation, offer.id)
    connections = Connections(offer.id, federation.audit)
    final_model = FinalModelService(gate, master, offer.id, reports)
    polls = PollService(gate, offer, reports, connections, run.progress.name, final_model.digest_for, job.why_plain)

    attendance = Attendance(federation, reports, master, job.count, check_members)
    master.is_complete = attendance.is_complete
    master.more_status = attendance.status
    master.more_summary = partial(attendance.summary, offer.id)

    def accept(channel: Channel) -> None:
        master.accept(connections.add(channel))

    audit = federation.audit.about(job=offer.id)
    audit.note("started", run=str(run.folder.path))
    with MemberWatcher(master, reports, connections, audit, check_members).watching():
        service.start(accept, master.status, [polls.handler(), final_model.handler()])
        log.info("listening on %s, and offering the job %s", service.address, offer.id)
        master.run()
        final_model.wait_until_fetched(run.job.cluster)
