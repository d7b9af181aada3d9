"""Who may talk to the master. By default, whoever has the token."""

import grpc

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.transport.access import MAKE_A_TOKEN, Refusals, TokenGate, proof_metadata
from fedloom.transport.addresses import is_loopback, split_address
from fedloom.transport.channel import Channel
from fedloom.transport.tls import server_credentials
from fedloom.transport.token_keys import master_pems


class Gate:
    def __init__(self, token: str) -> None:
        self._token = token
        self.refusals = Refusals()

    def check_address(self, address: str) -> None:
        if not self._token and not is_loopback(split_address(address)[0]):
            raise InputError(
                f"anyone who can reach {address} could join and read the model. Set the same secret on the master "
                f"and its workers, as in: {MAKE_A_TOKEN}"
            )

    def credentials(self, cluster: ClusterSettings) -> grpc.ServerCredentials | None:
        if cluster.tls:
            return server_credentials(cluster.tls, self.refusals.note_handshake)
        return grpc.ssl_server_credentials([master_pems(self._token)]) if self._token else None

    def interceptor(self) -> grpc.ServerInterceptor:
        return TokenGate(self._token, self.refusals)

    def check(self, context: grpc.ServicerContext, call: str) -> None:
        """Before each of the master's calls, which it may abort."""
        if self._token:
            context.send_initial_metadata(proof_metadata(self._token, "master"))

    def authenticate(self, channel: Channel, context: grpc.ServicerContext) -> Channel:
        """A worker's stream as the master gets it. A gate that knows its callers by name sets its `party`."""
        return channel
