"""`fedloom certs`: a small certificate authority, and certificates for a master and its workers."""

import ipaddress
import os
import re
import socket
from datetime import UTC, datetime, timedelta
from pathlib import Path
from shlex import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedloom.errors import InputError

_DAYS = 365
_HOST_NAME = re.compile(r"(\*\.)?[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")
_KEY_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)
_FILES = ("ca.pem", "master.pem", "master.key", "worker.pem", "worker.key")


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if len(host) > 253 or not _HOST_NAME.fullmatch(host):
            raise InputError(f"--host {host!r:.80} is no ASCII host name or IP address. Leave out any port.") from None
        return x509.DNSName(host)


def _issue(hosts: list[str]) -> dict[str, bytes]:
    """The files' contents. The authority's key is not among them, so nobody can sign more."""
    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("ca", "master", "worker")}
    names = {role: x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, f"fedloom {role}")]) for role in keys}
    extensions: dict[str, list[x509.ExtensionType]] = {
        "ca": [x509.KeyUsage(**{use: use in ("key_cert_sign", "crl_sign") for use in _KEY_USES})],
        "master": [
            x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH, x509.OID_CLIENT_AUTH]),  # workers may use the same job
            x509.SubjectAlternativeName(map(_alternative_name, hosts)),
        ],
        "worker": [x509.ExtendedKeyUsage([x509.OID_CLIENT_AUTH])],
    }
    now = datetime.now(UTC)
    files = {}
    for role, key in keys.items():
        is_authority = role == "ca"
        builder = (
            x509.CertificateBuilder(names["ca"], names[role], key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))  # for hosts whose clocks are behind
            .not_valid_after(now + timedelta(days=_DAYS))
            .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(keys["ca"].public_key()), critical=False)
        )
        for extension in extensions[role]:
            builder = builder.add_extension(extension, critical=is_authority)
        files[f"{role}.pem"] = builder.sign(keys["ca"], hashes.SHA256()).public_bytes(Encoding.PEM)
        if not is_authority:
            files[f"{role}.key"] = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return files


def make_certs(folder: Path, hosts: list[str]) -> str:
    """Write the files, and say how to use them. `hosts` are the names by which workers reach the master."""
    hosts = list(dict.fromkeys([*(hosts or [socket.gethostname()]), "localhost", "127.0.0.1", "::1"]))
    if taken := [name for name in _FILES if os.path.exists(folder / name)]:
        raise InputError(f"{folder / taken[0]} exists, and may be in use. Choose another folder.")
    files = _issue(hosts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).touch(0o600 if name.endswith(".key") else 0o666, exist_ok=False)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another folder.") from None

    def settings(role: str) -> str:
        paths = {"ca": "ca.pem", "cert": f"{role}.pem", "key": f"{role}.key"}
        return " ".join(quote(f"cluster.tls.{key}={folder / name}") for key, name in paths.items())

    return (
        f"Wrote certificates for {', '.join(hosts)}, valid for {_DAYS} days.\n"
        f"On the master:  {settings('master')}\n"
        f"On each worker: {settings('worker')}"
    )
