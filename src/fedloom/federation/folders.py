"""What the coordinator's folder and a site's have in common."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from pydantic import BaseModel, ValidationError

from fedloom.config import yamlfile
from fedloom.config.section import input_error
from fedloom.errors import InputError
from fedloom.system.files import read_start, write_file
from fedloom.system.locks import lock_open_file

Settings = TypeVar("Settings", bound=BaseModel)
#: In a federation's folder: the list of sites, and its key in that file. No site can have the key as its name.
MEMBERS = "sites.json"
MEMBERS_KEY = "all sites"
#: In a site's folder: the clients' pseudonyms. In each of its runs' folders: who is who in that run.
PSEUDONYMS = "clients.json"
CLIENT_IDS = "client-ids.json"
_MAX_BYTES = 64 << 10
#: What reading or verifying raises for a changed key, certificate or record.
DAMAGE = (
    ValueError,
    TypeError,
    KeyError,
    AttributeError,
    RecursionError,
    InvalidSignature,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
)


def create(folder: Path, files: Mapping[str, bytes]) -> None:
    """Make a folder with these files. Only its owner can enter it, or read a key."""
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise InputError(f"{folder / taken[0]} exists, and may be in use. Choose another folder.")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise InputError(
            f"cannot make {folder} a private folder: {error.strerror}. Choose another, such as a new one inside it."
        ) from None
    for name, content in files.items():
        write_file(folder / name, [content], 0o600 if name.endswith(".key") else 0o666)


def read_small(path: Path) -> bytes:
    """A key, a certificate, a request or an invitation."""
    content = read_start(path, _MAX_BYTES + 1, str(path))
    if len(content) > _MAX_BYTES:
        raise InputError(f"{path} has over {_MAX_BYTES >> 10} KiB, so it is not the file that is wanted here")
    return content


@contextmanager
def intact(path: Path, cure: str = "Restore it from a backup.") -> Iterator[bytes]:
    """Gives a small file of the folder. If the block cannot make sense of it, the error names the file."""
    content = read_small(path)
    try:
        yield content
    except DAMAGE:
        raise InputError(f"{path} is damaged. {cure}") from None


def read_authority(path: Path) -> x509.Certificate:
    with intact(path) as content:
        certificate = x509.load_pem_x509_certificate(content)
        certificate.verify_directly_issued_by(certificate)
    return certificate


def read_settings(path: Path, kind: type[Settings]) -> Settings:
    try:
        return kind.model_validate(yamlfile.read(path))
    except ValidationError as error:
        raise InputError(f"{path}: {input_error(error, kind)}") from None


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Without `wait`, raises BlockingIOError if another process holds the lock."""
    try:
        file = path.open("a")
    except OSError as error:
        raise InputError(f"cannot write to {path.parent}: {error.strerror}. Run this as the folder's owner.") from None
    with file:
        lock_open_file(file, wait=wait)
        yield
