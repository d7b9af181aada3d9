"""Who may talk to the master: the shared token, and TLS."""

import hmac
import os
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from fedloom.errors import InputError
from fedloom.job import Tls

TOKEN_VARIABLE = "FEDLOOM_TOKEN"
_HEADER = "fedloom-token-bin"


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
        if not self._token or hmac.compare_digest(offered, self._token):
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
        if path and not (path.is_file() and os.access(path, os.R_OK)):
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
