"""Authentication at the coordinator: each caller is known by its certificate, and speaks only as itself."""

from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import grpc
from cryptography import x509

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError
from fedloom.federation import identity
from fedloom.federation.channels import ChannelWrapper, client_reports
from fedloom.federation.coordinator import Federation, why_shut_out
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


class FederationGate(Gate):
    """Lets in the federation's members, as its folder lists them at the time of each call."""

    def __init__(self, federation: Federation) -> None:
        super().__init__(token="")
        self._federation = federation
        self._renew_at = identity.now()
        self.refusals = Refusals(_FAILED_HANDSHAKE, self._audit_refusal)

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

    def check(self, context: grpc.ServicerContext, call: str) -> None:
        self.identify(context)
        if call == "Status":  # it tells of the other sites
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "in a federation, only `fedloom status RUN` shows the status"
            )

    def authenticate(self, channel: Channel, context: grpc.ServicerContext) -> AuthenticatedChannel:
        return AuthenticatedChannel(channel, self.identify(context))

    def identify(self, context: grpc.ServicerContext) -> Caller:
        """The member that calls. The call of anyone else is rejected."""
        shown: Any = context.auth_context()["x509_pem_cert"]  # a list, whatever the stubs say
        certificate = x509.load_pem_x509_certificate(shown[0])
        caller = Caller(identity.name_of(certificate), keys.fingerprint(certificate.public_key()))
        if self._federation.leaves_out(caller.name):
            context.abort(grpc.StatusCode.UNAVAILABLE, "its job is for other sites")
        if reason := why_shut_out(self._federation.members(), caller.name, caller.fingerprint):
            self.reject(context, reason)
        return caller

    def reject(self, context: grpc.ServicerContext, reason: str) -> NoReturn:
        """End a call. The caller, the log and the audit get the reason."""
        self.refusals.note_refusal(reason, host_of_peer(context.peer()))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _audit_refusal(self, reason: str, count: int, host: str | None) -> None:
        with suppress(FedloomError):  # the log has it, and a full disk ends the run at the next upload
            self._federation.audit.note("refused", reason=reason, connections=count, host=host)
