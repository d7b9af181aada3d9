"""The `gloo` transport between hosts: each chunk travels encrypted and authenticated."""

import hmac
import itertools
import logging
import mmap
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from fedloom.model.tensors import memory_of
from fedloom.transport.channel import Disconnected
from fedloom.transport.group_link import GroupLink, OnMoved
from fedloom.transport.rendezvous import Rendezvous

#: Each piece on its way needs a buffer of its own, so pieces are smaller than chunks.
_PIECE_BYTES = 1 << 20
_TAG_BYTES = 16
_NONCE_BYTES = 12

log = logging.getLogger("fedloom")


class _Direction:
    """The pieces that one rank sends. Their count is the nonce, so none can be left out, repeated or moved."""

    def __init__(self, link_key: bytes, sender: int) -> None:
        self.cipher = AESGCM(hmac.digest(link_key, f"chunks from rank {sender}".encode(), "sha256"))
        self._count = itertools.count()

    def next_nonce(self) -> bytes:
        return next(self._count).to_bytes(_NONCE_BYTES)


class SealedLink(GroupLink):
    """One piece is encrypted or decrypted while the network carries the next ones."""

    def __init__(self, rendezvous: Rendezvous, key: bytes) -> None:
        """`key` is new for each link, and has come over the control stream."""
        self._outgoing = _Direction(key, rendezvous.rank)
        self._incoming = _Direction(key, 1 - rendezvous.rank)
        self._spare: list[Tensor] = []
        super().__init__(rendezvous, torch.device("cpu"))

    def _transfer(
        self, chunks: Iterable[Tensor], sending: bool, timeout: timedelta, moved: OnMoved = lambda chunk: None
    ) -> None:
        pieces = (piece for chunk in chunks for piece in chunk.split(_PIECE_BYTES))
        try:
            super()._transfer(pieces, sending, timeout, moved)
        finally:
            self._spare.clear()  # or a master would grow with its idle workers

    def _buffer(self) -> Tensor:
        if self._spare:
            return self._spare.pop()
        return torch.frombuffer(mmap.mmap(-1, _PIECE_BYTES + _TAG_BYTES, mmap.MAP_PRIVATE), dtype=torch.uint8)

    def _post(self, chunk: Tensor, sending: bool) -> Callable[[timedelta], None]:
        buffer = self._buffer()
        sealed = buffer[: len(chunk) + _TAG_BYTES]
        direction = self._outgoing if sending else self._incoming
        nonce = direction.next_nonce()
        if sending:
            self._outgoing.cipher.encrypt_into(nonce, memory_of(chunk), None, memory_of(sealed))
        wait_for_wire = super()._post(sealed, sending)

        def wait(timeout: timedelta) -> None:
            wait_for_wire(timeout)
            if not sending:
                self._unseal(nonce, sealed, chunk)
            self._spare.append(buffer)

        return wait

    def _unseal(self, nonce: bytes, sealed: Tensor, chunk: Tensor) -> None:
        try:
            self._incoming.cipher.decrypt_into(nonce, memory_of(sealed), None, memory_of(chunk))
        except InvalidTag:
            problem = f"a tensor from {self._channel.peer_host} was changed on its way"
            log.warning("%s, so the link is closed and its work is done again", problem)
            raise Disconnected(problem) from None
