"""The HTTP proxy on a worker's way to its master, with a password that need not be in a job or on a command line."""

import contextlib
import os
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urlsplit

from fedloom.config.job import ClusterSettings
from fedloom.errors import InputError
from fedloom.system.files import read_start

PASSWORD_VARIABLE = "FEDLOOM_PROXY_PASSWORD"
PASSWORD_FILE_VARIABLE = "FEDLOOM_PROXY_PASSWORD_FILE"
_LONGEST_FILE = 4096


def proxy_of(cluster: ClusterSettings) -> SplitResult | None:
    """gRPC would pass over a proxy that it cannot use, and connect without one."""
    if not cluster.proxy:
        return None
    url = _parse(cluster.proxy)
    if url.username and url.password is None and (password := _password()):
        host = url.netloc.rpartition("@")[2]
        url = url._replace(netloc=f"{url.username}:{quote(password, safe='')}@{host}")
    if unquote(url.netloc).count("@") > 1:
        raise InputError("the proxy's user or password has an @, which gRPC cannot send. Choose one without it.")
    return url


def _parse(text: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname and url.port != 0:
            return url
    raise InputError(
        "cluster.proxy must be a plain HTTP proxy. Write HOST:PORT, or USER@HOST:PORT with the password in "
        f"{PASSWORD_VARIABLE} or in the file that {PASSWORD_FILE_VARIABLE} names."
    )


def _password() -> bytes:
    if password := os.environ.get(PASSWORD_VARIABLE):
        return os.fsencode(password)
    if file := os.environ.get(PASSWORD_FILE_VARIABLE):
        return read_start(Path(file), _LONGEST_FILE, f"{PASSWORD_FILE_VARIABLE} ({file})").rstrip(b"\r\n")
    return b""
