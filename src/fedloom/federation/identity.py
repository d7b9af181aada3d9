"""Certificates: a site's or a user's request, and what the federation's authority signs."""

import ipaddress
import re
from datetime import UTC, datetime, timedelta
from typing import Literal

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from fedloom.errors import InputError
from fedloom.system.keys import Key, PublicKey, fingerprint

#: A site trains, and a user submits jobs. No key can do both.
Role = Literal["site", "user"]
SITE_LIFE = timedelta(days=365)
MASTER_LIFE = timedelta(days=30)
AUTHORITY_LIFE = timedelta(days=30 * 365)
#: Both ends warn so long before a certificate expires. A monthly job then meets the warning at least twice.
WARNING = timedelta(days=90)
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_HOST = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")
_ONLY_FOR_SIGNING_CERTIFICATES = x509.KeyUsage(
    key_cert_sign=True,
    crl_sign=True,
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)
_NO_AUTHORITY = x509.BasicConstraints(ca=False, path_length=None)


def now() -> datetime:
    return datetime.now(UTC)


def pem(signed: x509.Certificate | x509.CertificateSigningRequest) -> bytes:
    return signed.public_bytes(Encoding.PEM)


def check_name(name: str, role: Role = "site") -> str:
    if not NAME.fullmatch(name):
        raise InputError(f"{name!r:.80} cannot name a {role}. Use up to 40 ASCII letters, digits, - and _.")
    return name


def name_of(signed: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return " ".join(str(part.value) for part in signed.subject.get_attributes_for_oid(x509.OID_COMMON_NAME))


def role_of(signed: x509.Certificate | x509.CertificateSigningRequest) -> Role:
    units = signed.subject.get_attributes_for_oid(x509.OID_ORGANIZATIONAL_UNIT_NAME)
    return "user" if [unit.value for unit in units] == ["user"] else "site"


def _subject(name: str, role: Role | None = None) -> x509.Name:
    """Only a user's names its role, so a site's is the same in every release."""
    unit = [x509.NameAttribute(x509.OID_ORGANIZATIONAL_UNIT_NAME, role)] if role == "user" else []
    return x509.Name([*unit, x509.NameAttribute(x509.OID_COMMON_NAME, name)])


def make_request(name: str, key: Key, role: Role = "site") -> bytes:
    return pem(x509.CertificateSigningRequestBuilder(_subject(name, role)).sign(key, hashes.SHA256()))


def read_request(data: bytes) -> tuple[str, PublicKey, Role]:
    """Gives the sender's name, key and role. Nothing else that a request asks for goes into the certificate."""
    try:
        request = x509.load_pem_x509_csr(data)
        name = name_of(request)
        role = role_of(request)
        key = request.public_key()
        signed = request.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        signed = False
    if not (signed and isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InputError(
            "this is not a site's request, or it has been changed. Ask for the site's or user's request.pem."
        )
    return check_name(name, role), key, role


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if len(host) > 253 or not _HOST.fullmatch(host):
            raise InputError(f"{host!r:.80} is no ASCII host name or IP address") from None
        return x509.DNSName(host)


class Authority:
    def __init__(self, key: Key) -> None:
        self._key = key
        self.fingerprint = fingerprint(key.public_key())
        self._name = f"fedloom federation {self.fingerprint[-16:]}"

    def own_certificate(self) -> x509.Certificate:
        authority = x509.BasicConstraints(ca=True, path_length=0)
        return self._sign(
            _subject(self._name), self._key.public_key(), AUTHORITY_LIFE, authority, _ONLY_FOR_SIGNING_CERTIFICATES
        )

    def for_member(self, name: str, role: Role, key: PublicKey, life: timedelta = SITE_LIFE) -> x509.Certificate:
        """The certificate is good only for dialling, so no member can pose as the master."""
        use = x509.ExtendedKeyUsage([x509.OID_CLIENT_AUTH])
        return self._sign(_subject(name, role), key, life, _NO_AUTHORITY, use)

    def for_master(self, host: str, key: PublicKey) -> x509.Certificate:
        use = x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH])
        names = x509.SubjectAlternativeName([host_name(host)])
        return self._sign(_subject("fedloom master"), key, MASTER_LIFE, _NO_AUTHORITY, use, names)

    def _sign(
        self, subject: x509.Name, key: PublicKey, life: timedelta, *extensions: x509.ExtensionType
    ) -> x509.Certificate:
        builder = (
            x509.CertificateBuilder(_subject(self._name), subject, key, x509.random_serial_number())
            .not_valid_before(now() - timedelta(days=1))  # for hosts whose clocks are behind
            .not_valid_after(now() + life)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        for extension in extensions:
            critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256())


def expiry_warning(name: str, expires: datetime, role: Role = "site") -> str | None:
    if expires - now() > WARNING:
        return None
    verb = "expired" if expires < now() else "expires"
    return (
        f"the certificate of the {role} {name} {verb} on {expires:%F}. To renew "
        f"it, the coordinator runs `fedloom federation add` on its request again, and the {role} `fedloom {role} join`."
    )
