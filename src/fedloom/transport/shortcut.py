"""A Unix socket for the messages between two processes on one host.

Through gRPC, a message passes three more threads on its way, and in a short round those cost as much as the work. The
stream stays open beside the socket. Its pings still tell who is alive, and its status why it has ended.
"""

import contextlib
import hmac
import socket
import struct
import weakref
from collections.abc import Callable, Iterator

from fedloom.transport.channel import PIECE_BYTES, Channel, Disconnected, Faulty

_LENGTH = struct.Struct("!I")
_READ_BYTES = 64 << 10


class Shortcut:
    """Whole frames, in both directions."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread = bytearray()
        weakref.finalize(self, connection.close)  # not sooner, since another thread may be inside a call

    def send(self, frame: bytes) -> None:
        try:
            self._socket.sendall(_LENGTH.pack(len(frame)) + frame, socket.MSG_NOSIGNAL)
        except OSError:
            raise Disconnected from None

    def receive(self) -> bytes | None:
        """None once it has closed."""
        if not self._fill(_LENGTH.size):
            return None
        (length,) = _LENGTH.unpack_from(self._unread)
        if length > PIECE_BYTES + 1:
            raise Faulty(f"it sent a frame of {length:,} bytes")
        end = _LENGTH.size + length
        if not self._fill(end):
            return None
        frame = bytes(self._unread[_LENGTH.size : end])
        del self._unread[:end]
        return frame

    def _fill(self, size: int) -> bool:
        with contextlib.suppress(OSError):
            while len(self._unread) < size and (data := self._socket.recv(_READ_BYTES)):
                self._unread += data
        return len(self._unread) >= size

    def shut(self) -> None:
        """Any thread may call it. It ends the calls of others."""
        _shut(self._socket)


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def meeting(channel: Channel, rank: int, key: bytes, seconds: float) -> Iterator[Callable[[], Shortcut]]:
    """Gives the call that connects, for when rank 0 is known to have entered this block too.

    The socket's name follows from the secret `key`, so no other process can take it first. It lies in Linux's abstract
    namespace, where any process can see it, connect, or take it once it is closed. So both ends prove the key.
    """
    name = b"\0fedloom-" + hmac.digest(key, b"name of the shortcut", "sha256")[:16].hex().encode()
    proofs = [hmac.digest(key, f"proof of rank {end} on the shortcut".encode(), "sha256") for end in (0, 1)]

    def connect() -> Shortcut:
        if rank == 0:
            connection, _ = own.accept()
        else:
            own.connect(name)
            connection = own.dup()
        connection.settimeout(seconds)
        shortcut = Shortcut(connection)
        shortcut.send(proofs[rank])
        if not hmac.compare_digest(shortcut.receive() or b"", proofs[1 - rank]):
            raise Disconnected("something else is at the other end of the local connection")
        connection.settimeout(None)
        return shortcut

    try:
        with socket.socket(socket.AF_UNIX) as own:
            own.settimeout(seconds)
            if rank == 0:
                own.bind(name)
                own.listen()
                channel.on_close(lambda: _shut(own))
            yield connect
    except OSError as error:
        raise Disconnected(f"no local connection: {error}") from None
