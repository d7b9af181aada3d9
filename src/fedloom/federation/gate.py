"""Authentication at the coordinator: each caller is known by its certificate, and speaks only as itself."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import grpc
from cryptography import x509

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError
from fedloom.federation import identity
from fedloom.federation.channels import ChannelWrapper, client_reports
from fedloom.federation.coordinator_folder import Federation, Membership, why_shut_out
from fedloom.federation.offer import Offer
from fedloom.master.gate import Gate
from fedloom.protos import control_pb2 as pb
from fedloom.system import keys
from fedloom.transport.access import Refusals
from fedloom.transport.addresses import host_of_peer, split_address
from fedloom.transport.channel import Channel, Faulty

_FAILED_HANDSHAKE = (
    "no call followed the TLS handshake. A certificate is missing, has expired or is of another federation, unless "
    "something only probed the port."
)


class Caller(NamedTuple):
    name: str
    fingerprint: str
    role: identity.Role = "site"


class AuthenticatedChannel(ChannelWrapper):
    """A site's stream. It goes by its certificate's name, and may speak only for its own clients."""

    def __init__(self, inner: Channel, caller: Caller) -> None:
        super().__init__(inner)
        self.party = caller.name
        self.fingerprint = caller.fingerprint

    def receive(self) -> pb.Message:
        message = super().receive()
        if message.HasField("hello"):
            message.hello.name = self.party
        clients = [*message.client_ids.ids, *(report.client for report in client_reports(message))]
        if not all(client.startswith(f"{self.party}/") for client in clients):
            raise Faulty(f"it speaks for a client whose id does not begin with {self.party}/")
        return message


class MemberGate(Gate, ABC):
    """Lets in the federation's members, as it lists them at the time of each call."""

    def __init__(self, membership: Membership, token: str = "") -> None:
        super().__init__(token)
        self._membership = membership
        self.refusals = Refusals(_FAILED_HANDSHAKE, self._audit_refusal)
        #: What is offered to those who pass, and why that job has no secure sums.
        self.on_offer: tuple[Offer, str] | None = None

    @abstractmethod
    def _caller(self, context: grpc.ServicerContext) -> Caller: ...

    def check(self, context: grpc.ServicerContext, call: str) -> None:
        self.identify(context)
        if call == "Status":  # it tells of the other sites
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "in a federation, only `fedloom status RUN` shows the status"
            )

    def authenticate(self, channel: Channel, context: grpc.ServicerContext) -> AuthenticatedChannel:
        return AuthenticatedChannel(channel, self.identify(context))

    def identify(self, context: grpc.ServicerContext) -> Caller:
        """The site that calls. The call of anyone else is rejected."""
        caller = self._caller(context)
        if caller.role != "site":
            self.reject(context, f"{caller.name} is a user, and only a site can take part in a run")
        if self._membership.leaves_out(caller.name):
            context.abort(grpc.StatusCode.UNAVAILABLE, "its job is for other sites")
        if reason := why_shut_out(self._membership.members(), caller.name, caller.fingerprint):
            self.reject(context, reason)
        return caller

    def reject(self, context: grpc.ServicerContext, reason: str) -> NoReturn:
        """End a call. The caller, the log and the audit get the reason."""
        self.refusals.note_refusal(reason, host_of_peer(context.peer()))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _audit_refusal(self, reason: str, count: int, host: str | None) -> None:
        with suppress(FedloomError):  # the log has it, and a full disk ends the run at the next upload
            self._membership.audit.note("refused", reason=reason, connections=count, host=host)


class FederationGate(MemberGate):
    """Knows each caller by a certificate that the federation's authority has signed."""

    def __init__(self, federation: Federation) -> None:
        super().__init__(federation)
        self._federation = federation
        self._renew_at = identity.now()

    def _caller(self, context: grpc.ServicerContext) -> Caller:
        shown: Any = context.auth_context()["x509_pem_cert"]  # a list, whatever the stubs say
        certificate = x509.load_pem_x509_certificate(shown[0])
        fingerprint = keys.fingerprint(certificate.public_key())
        return Caller(identity.name_of(certificate), fingerprint, identity.role_of(certificate))

    def identify_user(self, context: grpc.ServicerContext) -> str:
        """The name of the user who calls. The call of anyone else is rejected."""
        caller = self._caller(context)
        if caller.role != "user":
            self.reject(context, f"{caller.name} is a site, and only a user can submit or see runs")
        if reason := why_shut_out(self._federation.users(), *caller):
            self.reject(context, reason)
        return caller.name

    def check_address(self, address: str) -> None:
        """Any address will do, since each caller needs a certificate."""

    def credentials(self, cluster: ClusterSettings) -> grpc.ServerCredentials:
        def on_handshake() -> Any:
            self.refusals.note_handshake()
            if identity.now() >= self._renew_at:
                return self._new_certificate()
            return None

        first = self._new_certificate()
        return grpc.dynamic_ssl_server_credentials(first, on_handshake, require_client_authentication=True)

    def _new_certificate(self) -> grpc.ServerCertificateConfiguration:
        """The master's own key is never stored, and it signs itself a new one long before the old one expires."""
        federation = self._federation
        key = keys.new_key()
        host, _ = split_address(federation.settings.address)
        certificate = federation.authority.for_master(host, key.public_key())
        self._renew_at = identity.now() + identity.MASTER_LIFE / 2
        pair = (keys.key_pem(key), identity.pem(certificate))
        return grpc.ssl_server_certificate_configuration([pair], federation.certificate)
