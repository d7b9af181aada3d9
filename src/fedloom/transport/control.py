"""The control stream over gRPC: both of its ends, and the options by which each notices a lost peer."""

import contextlib
import secrets
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.protos.control_pb2 import Leaving
from fedloom.protos.control_pb2_grpc import MasterStub
from fedloom.transport.access import (
    HEALTH_CHECK,
    PROOF_HEADER,
    TOKEN_VARIABLE,
    is_proven,
    proof_metadata,
    token_problem,
)
from fedloom.transport.addresses import host_of_peer, is_loopback, join_address, split_address
from fedloom.transport.channel import Disconnected, Ending, Faulty
from fedloom.transport.environment import with_variables
from fedloom.transport.pacing import LANES, MAX_MESSAGE_BYTES, PacedChannel
from fedloom.transport.proxy import proxy_of
from fedloom.transport.tls import client_credentials, mismatch, probe, shown_certificate
from fedloom.transport.token_keys import MASTER_NAME, authority_pem, is_from_a_token

NAME_HEADER = "fedloom-stream"
LANE_HEADER = "fedloom-lane"
_MAX_DETAILS = 2000  # characters; a status must fit gRPC's 8 KB of metadata once percent-encoded
_CHECK_SECONDS = 10
_CODES = {
    Ending.FINISHED: grpc.StatusCode.OK,
    Ending.FAILED: grpc.StatusCode.ABORTED,
    Ending.REFUSED: grpc.StatusCode.FAILED_PRECONDITION,
    Ending.LOST: grpc.StatusCode.UNAVAILABLE,
}
_ENDINGS = {code: ending for ending, code in _CODES.items()} | {
    grpc.StatusCode.UNAUTHENTICATED: Ending.REFUSED,
    grpc.StatusCode.UNIMPLEMENTED: Ending.REFUSED,
    grpc.StatusCode.RESOURCE_EXHAUSTED: Ending.REFUSED,
}


def options(cluster: ClusterSettings) -> list[tuple[str, Any]]:
    """gRPC's own threads answer these pings, so a process whose task holds the interpreter lock is not lost.

    A proxy or a load balancer must pass TCP through. One that speaks HTTP/2 would answer the pings itself.
    """
    timeout = int(cluster.heartbeat_timeout * 1000)
    return [
        ("grpc.keepalive_time_ms", max(100, timeout // 10)),
        ("grpc.keepalive_timeout_ms", timeout),
        ("grpc.http2.ping_timeout_ms", timeout),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 50),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ]


def _open(
    address: str, cluster: ClusterSettings, credentials: grpc.ChannelCredentials | None, name: str | None
) -> grpc.Channel:
    """`name` is the one in the master's certificate, if that is not its host's."""
    settings = [*options(cluster), ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
    # Despite its name, this option limits an attempt to connect.
    connect_seconds = min(20, max(2, cluster.heartbeat_timeout))
    settings.append(("grpc.min_reconnect_backoff_ms", int(1000 * connect_seconds)))
    proxy = proxy_of(cluster)
    if proxy:
        settings.append(("grpc.http_proxy", f"http://{proxy.netloc}"))
    else:
        settings.append(("grpc.enable_http_proxy", 0))
    target = f"dns:///{join_address(*split_address(address))}"
    # gRPC lets `no_proxy` overrule a channel's own proxy, but reads this variable in its place.
    with with_variables({"no_grpc_proxy": ""} if proxy else {}):
        if credentials is None:
            return grpc.insecure_channel(target, settings)
        if name:
            settings.append(("grpc.ssl_target_name_override", name))
        return grpc.secure_channel(target, credentials, settings)


def open_grpc(address: str, cluster: ClusterSettings, token: str = "") -> grpc.Channel:
    """A channel that trusts the authority in `cluster.tls`, or else the one that follows from the token."""
    if cluster.tls:
        return _open(address, cluster, client_credentials(cluster.tls), cluster.tls.server_name)
    if token:
        return _open(address, cluster, grpc.ssl_channel_credentials(authority_pem(token)), MASTER_NAME)
    return _open(address, cluster, None, None)


def _try_call(channel: grpc.Channel, method: str, metadata: Any = ()) -> grpc.StatusCode:
    """Make an empty call, and close the channel."""
    with channel:
        call: Any = channel.unary_unary(method)
        try:
            call(b"", timeout=_CHECK_SECONDS, metadata=metadata)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def _provoke_refusal(address: str, cluster: ClusterSettings, shown: bytes, has_token: bool) -> None:
    """gRPC tells a master nothing of a failed handshake. A call that proves nothing puts the cause in its log."""
    credentials = grpc.ssl_channel_credentials(ssl.DER_cert_to_PEM_cert(shown).encode())
    metadata = [(PROOF_HEADER, b"")] if has_token else []
    _try_call(_open(address, cluster, credentials, MASTER_NAME), "/fedloom.Master/Status", metadata)


def check_tls(address: str, cluster: ClusterSettings, token: str = "") -> None:
    """After a call has failed to connect, raise `InputError` if the token or the TLS settings are the cause.

    gRPC gives the cause only as text, or not at all. A handshake of our own finds it. That one trusts other public
    authorities, and may meet a master that has only just started, so gRPC has the last word.
    """
    tls = cluster.tls
    proxy = proxy_of(cluster)
    name = tls.server_name if tls and tls.server_name else split_address(address)[0]
    shown = shown_certificate(address, name, proxy)
    if shown is None:
        return
    cause = mismatch(shown, tls, token)
    if tls and not cause:
        cause = probe(address, name, tls, proxy)
    if not cause:
        return
    if _try_call(open_grpc(address, cluster, token), HEALTH_CHECK) is not grpc.StatusCode.UNAVAILABLE:
        return
    if tls is None and is_from_a_token(shown):
        _provoke_refusal(address, cluster, shown, bool(token))
    raise InputError(f"cannot connect to the master at {address}: {cause}")


def _check_protected(address: str, cluster: ClusterSettings, token: str) -> None:
    host = split_address(address)[0]
    if not (token or cluster.tls or host in ("0.0.0.0", "::") or is_loopback(host)):
        raise InputError(f"cannot connect to the master at {address}: {token_problem(has_one=False)}")


class DialedChannel(PacedChannel):
    """A worker's end."""

    def __init__(self, address: str, cluster: ClusterSettings, token: str, lane: tuple[str, int] | None = None) -> None:
        """A `lane` has its stream's name, which is secret, and its own number."""
        super().__init__(cluster.heartbeat_timeout, is_lane=lane is not None)
        self.peer_host = split_address(address)[0]
        _check_protected(address, cluster, token)
        self._grpc = open_grpc(address, cluster, token)
        self._address = address
        self._cluster = cluster
        self._token = token
        self._stub = MasterStub(self._grpc)
        self._name, number = lane or (secrets.token_hex(16), 0)
        self._metadata = proof_metadata(token, "worker")
        self._master_is_proven = False
        # Unlike the stub's, this call carries bare frames.
        join: Any = self._grpc.stream_stream("/fedloom.Master/Lane" if lane else "/fedloom.Master/Join")
        headers = (NAME_HEADER, self._name), (LANE_HEADER, str(number))
        self._call = join(self._outbox, metadata=(*self._metadata, *headers))
        self._over = threading.Event()
        self.on_close(self._over.set)
        self._call.add_done_callback(lambda _: self._mark_closed())

    def _read(self) -> bytes:
        try:
            frame = next(self._call)
        except (StopIteration, grpc.RpcError) as error:
            # gRPC raises the call itself, which would then hold the session's frames, and so its copy of the model.
            error.__traceback__ = error.__context__ = None
            raise Disconnected(self._call.details(), _ENDINGS.get(self._call.code(), Ending.LOST)) from None
        if not self._master_is_proven:  # a certificate from cluster.tls says nothing of the token
            if not is_proven(self._call.initial_metadata(), self._token, "master"):
                raise Faulty(f"the master at {self._address} lacks this worker's token. Set {TOKEN_VARIABLE} there.")
            self._master_is_proven = True
        return frame

    def _want_lanes(self) -> None:
        """One that fails to connect is never announced, and so never used."""
        for number in LANES:
            self._lanes[number] = DialedChannel(self._address, self._cluster, self._token, (self._name, number))

    def leave(self) -> None:
        if not self.closed:
            with contextlib.suppress(grpc.RpcError):
                self._stub.Leave(Leaving(stream=self._name), timeout=1, metadata=self._metadata)
        self.close()

    def check_setup(self, failure: Disconnected) -> None:
        check_tls(self._address, self._cluster, self._token)

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        self._outbox.shut()
        self._over.wait(0.2)  # lets the last messages out; the master then ends the call
        self._grpc.close()
        self._mark_closed()
        for lane in list(self._lanes.values()):
            lane._mark_closed()  # it has no last messages to wait for
            lane.close()


class ServedChannel(PacedChannel):
    """The master's end. The call's handler returns `responses()`."""

    def __init__(
        self,
        requests: Iterator[bytes],
        context: grpc.ServicerContext,
        cluster: ClusterSettings,
        streams: Callable[[], int],
        is_lane: bool = False,
    ) -> None:
        super().__init__(cluster.heartbeat_timeout, streams, is_lane)
        self.peer_host = host_of_peer(context.peer())
        headers = dict(context.invocation_metadata())
        self.name = headers.get(NAME_HEADER)
        self._number = headers.get(LANE_HEADER)
        self._requests = requests
        self._context = context
        self._why = (Ending.LOST, "")
        if not context.add_callback(self._mark_closed):
            self._mark_closed()

    def add_lane(self, lane: "ServedChannel") -> bool:
        """False if it is not one of this stream's. Each then ends with the other."""
        number = next((number for number in LANES if str(number) == lane._number), None)
        if not (self.name and lane.name == self.name and number and self._lanes.setdefault(number, lane) is lane):
            return False
        self.on_close(lambda: lane.close(*self._why))
        lane.on_close(self.close)
        return True

    def _announce_lanes(self) -> None:
        if len(self._turns) <= len(self._lanes):
            for number in self._lanes.copy().keys() - self._turns:
                self._use_lane(number)

    def responses(self) -> Iterator[bytes]:
        yield from self._outbox
        ending, text = self._why
        self._context.set_code(_CODES[ending])
        text = text.encode("ascii", "backslashreplace").decode()
        if len(text) > _MAX_DETAILS:
            text = f"{text[: _MAX_DETAILS // 4]} ... {text[-_MAX_DETAILS * 3 // 4 :]}"
        self._context.set_details(text)

    def _read(self) -> bytes:
        try:
            return next(self._requests)
        except (StopIteration, grpc.RpcError):
            raise Disconnected from None

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        if not self.closed:
            self._why = (ending, text)
            self._mark_closed()
