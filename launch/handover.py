"""Getting the master's token to the other ranks through a store that anyone can read."""

import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fedloom.errors import FedloomError
from fedloom.launch.world import World
from fedloom.system.files import writing

_FILE_PREFIX = "fedloom-token-"
_POLL_SECONDS = 0.1
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)


class ByFile:
    """On one host, the store has the path of a file that only this user can read."""

    @contextmanager
    def offer(self, token: str, is_wanted: Callable[[], bool]) -> Iterator[str]:
        with writing(Path(tempfile.gettempdir())):
            descriptor, path = tempfile.mkstemp(prefix=_FILE_PREFIX)
            with open(descriptor, "w") as file:
                file.write(token)
        try:
            yield path
        finally:
            Path(path).unlink(missing_ok=True)

    def fetch(self, offer: str) -> str | None:
        """Whoever can write to the store may have named a file whose content they know."""
        if not Path(offer).name.startswith(_FILE_PREFIX):
            return None
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError, ValueError), open(os.open(offer, flags)) as file:
            if os.fstat(file.fileno()).st_uid == os.getuid():
                return file.read()
        return None


class ByPublicKey:
    """Hosts may share no disk. So each rank leaves a public key in the store, and the master encrypts the token for it.

    The ranks have no secret in common, so the master cannot tell their keys from one that a stranger has written. It
    therefore answers only while a worker is missing.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        # As bytes, since a world must pickle where workers are spawned. A worker's replacement has the same key.
        self._key = secrets.token_bytes(32)

    @contextmanager
    def offer(self, token: str, is_wanted: Callable[[], bool]) -> Iterator[str]:
        offer = secrets.token_hex(16)  # tells this master's replies from those of one before it
        ended = threading.Event()
        answering = threading.Thread(
            target=self._answer, args=(token, offer, is_wanted, ended), name="fedloom-handover", daemon=True
        )
        answering.start()
        try:
            yield offer
        finally:
            ended.set()
            answering.join()

    def _answer(self, token: str, offer: str, is_wanted: Callable[[], bool], ended: threading.Event) -> None:
        answered: dict[int, str] = {}
        while not ended.wait(_POLL_SECONDS):
            for rank in range(1, self._world.size):
                if ended.is_set() or not is_wanted():
                    break
                with suppress(FedloomError, ValueError):  # the store is away, or it holds no key
                    request = self._world.read(f"request-{rank}")
                    if request and request != answered.get(rank):
                        public = X25519PublicKey.from_public_bytes(bytes.fromhex(request))
                        reply = _SUITE.encrypt(token.encode(), public, offer.encode())
                        self._world.write(f"reply-{rank}", reply.hex())
                        answered[rank] = request

    def fetch(self, offer: str) -> str | None:
        world = self._world
        key = X25519PrivateKey.from_private_bytes(self._key)
        with suppress(FedloomError, InvalidTag, ValueError):  # the store is away, or the reply is an old one
            world.write(f"request-{world.rank}", key.public_key().public_bytes_raw().hex())
            reply = bytes.fromhex(world.read(f"reply-{world.rank}") or "")
            return _SUITE.decrypt(reply, key, offer.encode()).decode()
        return None
