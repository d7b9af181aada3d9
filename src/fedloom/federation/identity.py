"""Certificates: a site's request, and what the federation's authority signs."""

import ipaddress
import re
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from fedloom.errors import InputError
from fedloom.system.keys import Key, PublicKey, fingerprint

SITE_LIFE, MASTER_LIFE, AUTHORITY_LIFE = timedelta(days=365), timedelta(days=30), timedelta(days=30 * 365)
#: A monthly job meets the warning at least twice.
WARNING = timedelta(days=90)
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_HOST = re.compile(r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63})*")
_OTHER_USES = ("digital_signature", "content_commitment", "key_encipherment", "data_encipherment", "key_agreement")


def now() -> datetime:
    return datetime.now(UTC)


def pem(signed: x509.Certificate | x509.CertificateSigningRequest) -> bytes:
    return signed.public_bytes(Encoding.PEM)


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise InputError(f"{name!r:.80} cannot name a site. Use up to 40 ASCII letters, digits, - and _.")
    return name


def name_of(signed: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return " ".join(str(part.value) for part in signed.subject.get_attributes_for_oid(x509.OID_COMMON_NAME))


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, name)])


def make_request(name: str, key: Key) -> bytes:
    return pem(x509.CertificateSigningRequestBuilder(_subject(name)).sign(key, hashes.SHA256()))


def read_request(data: bytes) -> tuple[str, PublicKey]:
    """The name and the key. Nothing else that a request asks for goes into the certificate."""
    try:
        request = x509.load_pem_x509_csr(data)
        name, key, signed = name_of(request), request.public_key(), request.is_signature_valid
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        signed = False
    if not (signed and isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InputError("this is not a site's request, or it has been changed. Ask for the site's request.pem.")
    return check_name(name), key


def host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if len(host) > 253 or not _HOST.fullmatch(host):
            raise InputError(f"{host!r:.80} is no ASCII host name or IP address") from None
        return x509.DNSName(host)


class Authority:
    def __init__(self, key: Key) -> None:
        self._key, self.fingerprint = key, fingerprint(key.public_key())
        self._name = f"fedloom federation {self.fingerprint[-16:]}"

    def own_certificate(self) -> x509.Certificate:
        unused = dict.fromkeys((*_OTHER_USES, "encipher_only", "decipher_only"), False)
        usage = x509.KeyUsage(key_cert_sign=True, crl_sign=True, **unused)
        return self._sign(self._name, self._key.public_key(), AUTHORITY_LIFE, x509.BasicConstraints(True, 0), usage)

    def for_site(self, name: str, key: PublicKey, life: timedelta = SITE_LIFE) -> x509.Certificate:
        """It is good only for dialling, so no site can pose as the master."""
        use = x509.ExtendedKeyUsage([x509.OID_CLIENT_AUTH])
        return self._sign(name, key, life, x509.BasicConstraints(False, None), use)

    def for_master(self, host: str, key: PublicKey) -> x509.Certificate:
        use, names = x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]), x509.SubjectAlternativeName([host_name(host)])
        return self._sign("fedloom master", key, MASTER_LIFE, x509.BasicConstraints(False, None), use, names)

    def _sign(self, name: str, key: PublicKey, life: timedelta, *extensions: x509.ExtensionType) -> x509.Certificate:
        builder = (
            x509.CertificateBuilder(_subject(self._name), _subject(name), key, x509.random_serial_number())
            .not_valid_before(now() - timedelta(days=1))  # for hosts whose clocks are behind
            .not_valid_after(now() + life)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self._key, hashes.SHA256())


def expiry_warning(name: str, expires: datetime) -> str | None:
    if expires - now() > WARNING:
        return None
    return (
        f"the certificate of the site {name} {'expired' if expires < now() else 'expires'} on {expires:%F}. To renew "
        "it, the coordinator runs `fedloom federation add` on its request again, and the site `fedloom site join`."
    )
