"""The keys that follow from the token. Both ends prove with them that they hold it, so it never travels.

The master's certificate is signed by such a key. A worker that has checked it sends its own proof inside TLS.
"""

import hmac
import os
import re
import secrets
from datetime import UTC, datetime
from functools import cache

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import Encoding

from fedloom.system import keys

#: The name in the master's certificate, whatever its address is.
MASTER_NAME = "fedloom-master.invalid"
_PREFIX = "fedloom-"
_STRONG_BYTES = 28
_STRONG = re.compile(f"{_PREFIX}[0-9a-f]{{{2 * _STRONG_BYTES}}}")
_AUTHORITY = x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, "fedloom token")])
_MASTER = x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, MASTER_NAME)])
#: The certificates are always valid, so that no host's clock matters.
_ALWAYS = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


def new_token() -> str:
    """A token with too many random bits to be guessed. Its form says so, which saves it the slow hash."""
    return _PREFIX + secrets.token_hex(_STRONG_BYTES)


@cache
def strengthened(token: str) -> str:
    """A token of the form of `new_token` that gives the same keys.

    Whoever has seen the master's certificate can test guesses at the token, so each must cost a slow hash.
    """
    if _STRONG.fullmatch(token):
        return token
    scrypt = Scrypt(b"fedloom token", _STRONG_BYTES, n=2**15, r=8, p=3)  # 32 MB, and about 0.2 s
    return _PREFIX + scrypt.derive(os.fsencode(token)).hex()


def derive(token: str, purpose: str) -> bytes:
    return hmac.digest(strengthened(token).encode(), purpose.encode(), "sha256")


def _authority_key(token: str) -> keys.Key:
    number = 1 + int.from_bytes(derive(token, "authority")[:31])  # below the curve's order
    return ec.derive_private_key(number, ec.SECP256R1())


def _sign(token: str, subject: x509.Name, key: keys.Key, extension: x509.ExtensionType) -> x509.Certificate:
    builder = x509.CertificateBuilder(_AUTHORITY, subject, key.public_key(), x509.random_serial_number(), *_ALWAYS)
    return builder.add_extension(extension, critical=False).sign(_authority_key(token), hashes.SHA256())


def _authority(token: str) -> x509.Certificate:
    return _sign(token, _AUTHORITY, _authority_key(token), x509.BasicConstraints(ca=True, path_length=0))


def authority_pem(token: str) -> bytes:
    """The one certificate that a worker trusts."""
    return _authority(token).public_bytes(Encoding.PEM)


def master_pems(token: str) -> tuple[bytes, bytes]:
    """A new key for the master, and its certificate."""
    key = keys.new_key()
    certificate = _sign(token, _MASTER, key, x509.SubjectAlternativeName([x509.DNSName(MASTER_NAME)]))
    return keys.key_pem(key), certificate.public_bytes(Encoding.PEM)


def is_from_a_token(der: bytes) -> bool:
    """Whether a certificate claims to be signed by a token's key. `is_signed_by` checks the claim."""
    return _AUTHORITY.public_bytes() in der


def is_signed_by(token: str, der: bytes) -> bool:
    try:
        x509.load_der_x509_certificate(der).verify_directly_issued_by(_authority(token))
    except (InvalidSignature, TypeError, ValueError):
        return False
    return True
