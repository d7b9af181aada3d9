"""The keys by which sites and masters are known."""

import hashlib

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
)

Key = ec.EllipticCurvePrivateKey
PublicKey = CertificatePublicKeyTypes


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())  # the curve that gRPC takes everywhere


def key_pem(key: Key) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def read_key(data: bytes) -> Key:
    key = load_pem_private_key(data, None)
    if not isinstance(key, Key):
        raise ValueError("it is another kind of key")
    return key


def public_der(key: PublicKey) -> bytes:
    return key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)


def fingerprint(key: PublicKey) -> str:
    """A hash of the key and not of its certificate, so that it outlasts a renewal."""
    return fingerprint_of_der(public_der(key))


def fingerprint_of_der(der: bytes) -> str:
    return "sha256:" + hashlib.sha256(der).hexdigest()
