"""TLS: credentials from a job's files, and finding out why a connection was refused."""

import base64
import http.client
import os
import socket
import ssl
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, unquote_to_bytes

import grpc
from cryptography import x509

from fedloom.config.run import Tls
from fedloom.errors import InputError
from fedloom.transport.access import TOKEN_VARIABLE, token_problem
from fedloom.transport.addresses import split_address
from fedloom.transport.token_keys import is_from_a_token, is_signed_by

_PROBE_SECONDS = 3.0
_OTHER_NAME = "its certificate is for another name. Use that name in its address, or set cluster.tls.server_name."
#: By the codes in OpenSSL's x509_vfy.h. Any other means that no chain leads to the authority.
_BAD_CERTIFICATES = {
    9: "its certificate, or the one in cluster.tls.ca, is not valid yet. Check this host's clock.",
    10: "its certificate, or the one in cluster.tls.ca, has expired. Renew it, or check this host's clock.",
    62: _OTHER_NAME,
    64: _OTHER_NAME,
}
_UNSIGNED = "its certificate is not trusted, since cluster.tls.ca did not sign it. Check both."
#: OpenSSL's reasons, which differ by version, for an answer that is no TLS record.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")
#: Raised when nothing answers, or the name is no host's.
_NO_ANSWER = (OSError, ValueError, http.client.HTTPException)


def _read(path: Path | None) -> bytes | None:
    return path.read_bytes() if path else None


def _context(tls: Tls) -> ssl.SSLContext:
    """Making one checks the files. gRPC would only log a bad one, and then fail as if the port were taken."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as for gRPC, `ca` may be the master's own certificate
    context.set_alpn_protocols(["h2"])
    for key, path in (("ca", tls.ca), ("cert", tls.cert), ("key", tls.key)):
        if path and not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise InputError(f"cluster.tls.{key}: cannot read {path}. `fedloom certs` makes a set for trials.")
    try:
        if tls.ca:
            context.load_verify_locations(tls.ca)
        else:
            context.load_default_certs()
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except ssl.SSLError as error:
        raise InputError(
            f"cluster.tls: needs PEM files, and a key that has no password and belongs to the cert ({error})"
        ) from None
    return context


def _out_of_date(tls: Tls) -> str | None:
    """What is wrong with the dates of this end's own certificate."""
    try:
        certificate = x509.load_pem_x509_certificates(_read(tls.cert) or b"")[0]
    except ValueError:  # there is none, or it has a flaw that only this parser minds
        return None
    start = certificate.not_valid_before_utc
    end = certificate.not_valid_after_utc
    now = datetime.now(UTC)
    if now < start:
        return f"cluster.tls.cert, {tls.cert}, is not valid before {start:%F %R} UTC. Check this host's clock."
    if now > end:
        return f"cluster.tls.cert, {tls.cert}, expired on {end:%F %R} UTC. Renew it."
    return None


def server_credentials(tls: Tls, on_connection: Callable[[], Any]) -> grpc.ServerCredentials:
    """`on_connection` is called as each handshake begins in which the master asks for a certificate."""
    _context(tls)
    if not (tls.cert and tls.key):
        raise InputError("cluster.tls: the master needs cert and key. With ca too, it asks workers for theirs.")
    if problem := _out_of_date(tls):
        raise InputError(f"no worker could connect: {problem}")
    pairs = [(tls.key.read_bytes(), tls.cert.read_bytes())]
    if not tls.ca:
        return grpc.ssl_server_credentials(pairs)
    # gRPC asks for new certificates before each handshake, and keeps the old ones when it gets None.
    configuration = grpc.ssl_server_certificate_configuration(pairs, tls.ca.read_bytes())
    return grpc.dynamic_ssl_server_credentials(configuration, on_connection, require_client_authentication=True)


def client_credentials(tls: Tls) -> grpc.ChannelCredentials:
    _context(tls)
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def _dial(address: str, proxy: SplitResult | None) -> socket.socket:
    if proxy is None:
        return socket.create_connection(split_address(address), _PROBE_SECONDS)
    user = base64.b64encode(unquote_to_bytes(proxy.netloc.rpartition("@")[0])).decode()
    tunnel = http.client.HTTPConnection(proxy.hostname or "", proxy.port or 443, _PROBE_SECONDS)
    tunnel.set_tunnel(*split_address(address), {"Proxy-Authorization": f"Basic {user}"} if user else {})
    tunnel.connect()
    return tunnel.sock


def _hangs_up(secure: ssl.SSLSocket) -> bool:
    """Whether the master has refused the handshake. One that accepts it sends the first bytes."""
    try:
        return not secure.recv(1)
    except (ConnectionError, ssl.SSLError):
        return True


def shown_certificate(address: str, name: str, proxy: SplitResult | None) -> bytes | None:
    """What a server shows, unchecked, as DER. It is empty if the server speaks no TLS, and None if none answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with _dial(address, proxy) as plain, context.wrap_socket(plain, server_hostname=name) as secure:
            return secure.getpeercert(binary_form=True)
    except ssl.SSLError as error:
        return b"" if error.reason in _NOT_TLS else None
    except _NO_ANSWER:
        return None


def mismatch(shown: bytes, tls: Tls | None, token: str) -> str | None:
    """What is wrong, if the master and this end do not protect their connection in the same way."""
    if tls is not None:
        if shown and not is_from_a_token(shown):
            return None
        return "it does not use TLS with certificates of yours. Remove cluster.tls here, or set it on the master."
    if not shown:
        advice = f"Set the same {TOKEN_VARIABLE} there, and check that the address is the master's."
        return f"it has no token, or is an older fedloom. {advice}" if token else None
    if not is_from_a_token(shown):
        return "it uses TLS. Set cluster.tls.ca here, and cert and key if it asks for them."
    if token and is_signed_by(token, shown):
        return None
    return token_problem(has_one=bool(token))


def probe(address: str, name: str, tls: Tls, proxy: SplitResult | None) -> str | None:
    """What a handshake with the master shows to be wrong with these files, if anything. It sends no data."""
    context = _context(tls)
    try:
        with _dial(address, proxy) as plain, context.wrap_socket(plain, server_hostname=name) as secure:
            if not _hangs_up(secure):
                return None
    except ssl.SSLCertVerificationError as error:
        return _BAD_CERTIFICATES.get(error.verify_code, _UNSIGNED)
    except _NO_ANSWER:
        return None
    if problem := _out_of_date(tls):
        return f"it refuses this certificate: {problem}"
    return "it asks for a certificate that its own CA has signed. Check cluster.tls.cert and key here."
