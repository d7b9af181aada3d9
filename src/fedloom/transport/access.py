"""Who may talk to the master: the shared token, and TLS."""

import contextlib
import hmac
import os
import re
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from fedloom.config.job import ClusterSettings, Tls
from fedloom.errors import InputError
from fedloom.transport.addresses import split_address

TOKEN_VARIABLE = "FEDLOOM_TOKEN"
_HEADER = "fedloom-token-bin"
#: Needs no token, since an orchestrator's probe can send none. It tells no more than an open port does.
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
#: What gRPC's own words for a failed handshake mean.
_TLS_FAILURES = {
    "WRONG_VERSION_NUMBER": "it does not use TLS. Remove cluster.tls here, or set it on the master.",
    "CERTIFICATE_VERIFY_FAILED": "its certificate has expired, or cluster.tls.ca did not sign it. Check both.",
    "Hostname Verification Check failed|is not in peer certificate": (
        "its certificate is for another name. Use that name in its address, or set cluster.tls.server_name."
    ),
}


def token_from_environment() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def token_metadata(token: str) -> tuple[tuple[str, bytes], ...]:
    return ((_HEADER, os.fsencode(token)),) if token else ()


class TokenGate(grpc.ServerInterceptor):
    """Refuses every call that lacks the token, before any of its messages is read."""

    def __init__(self, token: str) -> None:
        self._token = os.fsencode(token)

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        offered = dict(details.invocation_metadata).get(_HEADER, b"")
        if not self._token or details.method == _HEALTH_CHECK or hmac.compare_digest(offered, self._token):
            return continuation(details)

        def refuse(_requests: Any, context: grpc.ServicerContext) -> Any:
            problem = "the token is wrong" if offered else "it needs a token"
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{problem}. Set {TOKEN_VARIABLE} to the master's value.")

        return grpc.stream_stream_rpc_method_handler(refuse)


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


def _check_files(tls: Tls) -> None:
    """gRPC would only log a bad file, and then fail as if the port were taken."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for key, path in (("ca", tls.ca), ("cert", tls.cert), ("key", tls.key)):
        if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise InputError(f"cluster.tls.{key}: cannot read {path}. `fedloom certs` makes a set for trials.")
    try:
        if tls.ca:
            context.load_verify_locations(tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except ssl.SSLError as error:
        raise InputError(
            f"cluster.tls: needs PEM files, and a key that has no password and belongs to the cert ({error})"
        ) from None


def server_credentials(tls: Tls) -> grpc.ServerCredentials:
    _check_files(tls)
    if not (tls.cert and tls.key):
        raise InputError("cluster.tls: the master needs cert and key. With ca too, it asks workers for theirs.")
    return grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())], _read(tls.ca), bool(tls.ca))


def client_credentials(tls: Tls) -> grpc.ChannelCredentials:
    _check_files(tls)
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def _hangs_up_after_handshake(address: str, tls: Tls) -> bool:
    """gRPC tells a client that it dislikes nothing but "Socket closed", as a master that died would. So ask again.

    A master that accepts a handshake speaks first. Nothing is sent here, so its certificate does not matter.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    try:
        with socket.create_connection(split_address(address), timeout=2) as plain, context.wrap_socket(plain) as secure:
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                return not secure.recv(1)
            return True
    except OSError:
        return False


def check_tls(address: str, cluster: ClusterSettings, failure: str) -> None:
    """Raise `InputError` if `failure`, gRPC's text for a call that could not connect, comes of TLS settings."""
    cause = next((text for words, text in _TLS_FAILURES.items() if re.search(words, failure)), None)
    unexplained = cause is None and "failed to connect" in failure and "refused" not in failure and not cluster.proxy
    if unexplained and _hangs_up_after_handshake(address, cluster.tls or Tls()):
        if cluster.tls is None:
            cause = "it uses TLS. Set cluster.tls.ca here, and cert and key if it asks for them."
        else:
            cause = "it asks for a certificate that its own CA has signed. Check cluster.tls.cert and key here."
    if cause:
        raise InputError(f"cannot connect to the master at {address}: {cause}")
