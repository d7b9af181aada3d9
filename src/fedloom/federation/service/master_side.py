"""A master under the coordinator: it has no key of the federation, and asks its parent for all that needs one."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from pydantic import BaseModel

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.federation import policy
from fedloom.federation.audit import Audit
from fedloom.federation.coordinator_folder import FederationSettings, MemberRecord, Membership
from fedloom.federation.gate import AuthenticatedChannel, Caller, MemberGate
from fedloom.federation.service import master_link as link
from fedloom.federation.service.store import RunTerms
from fedloom.master.service import Service
from fedloom.system.child import Parent
from fedloom.transport.channel import Channel

_PROGRESS_SECONDS = 0.25


class CoordinatorLink:
    """Any thread may ask."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._lock = threading.Lock()

    def ask(self, request: BaseModel) -> bytes:
        with self._lock:
            self._parent.send(request.model_dump_json().encode())
            answer = self._parent.receive()
        if answer is None:
            raise StoppedError("the coordinator has ended")
        return answer


class _ForwardedAudit(Audit):
    def __init__(self, folder: Path, coordinator: CoordinatorLink) -> None:
        super().__init__(folder)
        self._coordinator = coordinator

    def _append(self, event: str, fields: dict[str, Any]) -> None:
        self._coordinator.ask(link.AuditLine(event=event, fields=fields))


class ServedMembership(Membership):
    def __init__(
        self, folder: Path, settings: FederationSettings, submitter: str, coordinator: CoordinatorLink
    ) -> None:
        super().__init__(folder, settings, _ForwardedAudit(folder, coordinator), submitter)
        self._coordinator = coordinator

    def _all_members(self) -> dict[str, MemberRecord]:
        return link.MEMBERS.validate_json(self._coordinator.ask(link.AskForMembers()))


class ServedGate(MemberGate):
    """Only the coordinator has the token, and it says whose call it passes on."""

    def _caller(self, context: grpc.ServicerContext) -> Caller:
        said = _headers(context)
        return Caller(said[link.SITE_HEADER], said[link.FINGERPRINT_HEADER])

    def authenticate(self, channel: Channel, context: grpc.ServicerContext) -> AuthenticatedChannel:
        channel.peer_host = _headers(context)[link.HOST_HEADER]
        return super().authenticate(channel, context)


def _headers(context: grpc.ServicerContext) -> dict[str, str]:
    return {key: str(value) for key, value in context.invocation_metadata()}


class ServedService(Service):
    """Once it is started, the coordinator hears of its port, of the offer, and of the run's progress."""

    def __init__(
        self, cluster: ClusterSettings, gate: ServedGate, coordinator: CoordinatorLink, terms: RunTerms
    ) -> None:
        super().__init__("127.0.0.1:0", cluster, gate)
        self._member_gate = gate
        self._coordinator = coordinator
        self._terms = terms
        self._stopped = threading.Event()
        self._reporter = threading.Thread(target=self._keep_reporting, name="fedloom-progress", daemon=True)

    def start(
        self,
        accept: Callable[[Channel], None],
        status: Callable[[], dict[str, Any]],
        more_calls: Sequence[grpc.GenericRpcHandler] = (),
    ) -> None:
        assert self._member_gate.on_offer
        offer, why_plain = self._member_gate.on_offer
        try:
            policy.check_for_any_site(offer.job, offer.stats)
        except policy.PolicyRefusal as refusal:  # the run would wait for ever
            raise InputError(f"no site would take this job: {refusal}") from None
        super().start(accept, status, more_calls)
        sites = list(offer.members) or self._terms.sites
        terms = self._terms.model_copy(update={"sites": sites, "why_plain": why_plain})
        self._coordinator.ask(link.Listening(port=self.port, offer=offer.content.decode(), terms=terms))
        self._reporter.start()

    def _keep_reporting(self) -> None:
        told = None
        is_last = False
        with suppress(FedloomError):
            while not is_last:
                is_last = self._stopped.wait(_PROGRESS_SECONDS if told else 0)
                status = self._status()
                if "sums" in status:  # an analysis has no rounds, and needs far fewer sums than it may ask for
                    status = {"phase": status["phase"]}
                progress = link.ProgressReport.model_validate(status)
                if progress != told:
                    self._coordinator.ask(progress)
                    told = progress

    def stop(self) -> None:
        self._stopped.set()
        if self._reporter.is_alive():
            self._reporter.join()
        super().stop()
