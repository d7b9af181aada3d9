"""Keeping little on the way to a peer, so that neither pings nor memory wait behind a model.

gRPC drops a peer whose ping is not answered in time, however many bytes arrive meanwhile, and it sends pings and
their answers behind all the data that it has been given. So the receiver confirms what it has read, and the sender
stays only a little ahead of that. A slow link then has a short queue, and gRPC's own threads still tell who is alive.
"""

import contextlib
import math
import struct
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable

from google.protobuf.message import DecodeError

from fedloom.protos.control_pb2 import Message
from fedloom.transport.channel import PIECE_BYTES, Channel, Disconnected, Faulty, Outbox

MAX_MESSAGE_BYTES = 32 << 20
_SMALLEST_WINDOW = 32 << 10
_LARGEST_WINDOW = 4 << 20  # as much as Linux lets a socket have on the way
#: A master's streams share the first, but each may have the second. Only a long round trip earns a stream more, and
#: then the bytes are on the wire.
_ALL_WINDOWS, _LEAST_SHARE = 8 << 20, 1 << 20
#: The part of the heartbeat's timeout for which a ping may wait behind data.
_SPARE = 1 / 8
#: A frame is a serialized `Message`, or begins with one of these bytes, as no protobuf message can.
_TENSOR, _PART, _LAST_PART, _RECEIPT = range(4)
_ASKS = 4  # added to any of the first three, it asks for a receipt
#: A receipt has its sender's limits: the seconds that its pings can spare, and the stream's share of its memory.
_LIMITS = struct.Struct("!BdI")


class Window:
    """How many bytes may be unconfirmed: as many as the link has lately carried in the time that a ping can spare."""

    def __init__(self) -> None:
        self.size = _SMALLEST_WINDOW
        self._sent = self._asked = self._confirmed = 0
        self._round_trip, self._stale_at = math.inf, 0.0
        #: For each receipt that is due: the total that it will confirm, the total confirmed before, and the time.
        self._due: deque[tuple[int, int, float]] = deque()

    def forget_if_stale(self) -> None:
        """The link may have become slower while nothing large was sent."""
        if time.perf_counter() > self._stale_at:
            self.size = _SMALLEST_WINDOW

    def has_room(self, size: int) -> bool:
        return not self._due or self._sent - self._confirmed + size <= self.size

    def add(self, size: int) -> bool:
        """Count a message that leaves now. True if it must ask for a receipt."""
        self._sent += size
        if self._sent - self._asked < self.size // 2:
            return False
        self._asked = self._sent
        self._due.append((self._sent, self._confirmed, time.perf_counter()))
        return True

    def confirm(self, spare_seconds: float, share: int) -> None:
        if not self._due:
            raise Faulty("it confirmed bytes that it was not sent")
        self._confirmed, before, asked_at = self._due.popleft()
        carried, now = self._confirmed - before, time.perf_counter()
        self._round_trip, self._stale_at = min(self._round_trip, now - asked_at), now + 2 * spare_seconds
        rate = carried / (now - asked_at)
        useful = max(share, 2 * rate * self._round_trip)
        proven = max(self.size, 2 * carried)  # a throttled link lets the first bytes through at full speed
        self.size = int(max(_SMALLEST_WINDOW, min(_LARGEST_WINDOW, rate * spare_seconds, useful, proven)))


def _parse(data: bytes) -> Message:
    try:
        return Message.FromString(data)
    except DecodeError:
        raise Faulty("it sent bytes that are no message") from None


class PacedChannel(Channel):
    """Sends what the window has room for, and a larger message in parts. Its users see neither parts nor receipts."""

    encloses = True

    def __init__(self, heartbeat_timeout: float, streams: Callable[[], int] = lambda: 1) -> None:
        """`streams` counts those that this process serves, which share its memory."""
        super().__init__()
        #: Frames, for gRPC to send.
        self._outbox = Outbox[bytes]()
        self.on_close(self._outbox.shut)
        self._window, self._spare_seconds, self._streams = Window(), _SPARE * heartbeat_timeout, streams
        #: Bytes read since the user last had every message.
        self._held = 0
        self._parts: list[memoryview] = []
        #: Also holds what came while this end waited for a receipt.
        self._inbox: deque[Message | memoryview] = deque()

    @abstractmethod
    def _read(self) -> bytes:
        """The next frame. Raises `Disconnected` when there are no more."""

    def send(self, message: Message) -> None:
        self._write(_PART, memoryview(message.SerializeToString()))

    def send_bytes(self, memory: memoryview) -> None:
        self._write(_TENSOR, memory)

    def receive(self) -> Message:
        item = self._next()
        return item if isinstance(item, Message) else Message(chunk=bytes(item))

    def receive_bytes(self) -> bytes | memoryview:
        if isinstance(item := self._next(), Message):
            raise Faulty(f"it sent '{item.WhichOneof('kind')}' where 'chunk' was due")
        return item

    def _write(self, kind: int, rest: memoryview) -> None:
        self._window.forget_if_stale()
        whole = len(rest)
        while rest:
            size = min(len(rest), PIECE_BYTES, self._window.size // 2)
            if not self._window.has_room(size):
                self._take_in()
                continue
            piece, rest, asks = rest[:size], rest[size:], self._window.add(size)
            if kind == _PART and size == whole and not asks:
                self._outbox.put(bytes(piece))  # as every version of the protocol sends its Hello
            else:
                first = (_LAST_PART if kind == _PART and not rest else kind) + asks * _ASKS
                self._outbox.put(bytes([first]) + piece)

    def _next(self) -> Message | memoryview:
        while not self._inbox:
            self._take_in()
        if len(self._inbox) == 1:
            self._held = 0
        return self._inbox.popleft()

    def _share(self) -> int:
        return max(_LEAST_SHARE, _ALL_WINDOWS // max(1, self._streams()))

    def _take_in(self) -> None:
        frame = self._read()
        if len(frame) == _LIMITS.size and frame[0] == _RECEIPT:
            _, spare_seconds, share = _LIMITS.unpack(frame)  # the pings of both ends wait in this end's queue
            self._window.confirm(min(self._spare_seconds, spare_seconds), min(self._share(), share))
            return
        self._held += max(len(frame), 1024)  # so that tiny frames cannot pile up either
        if self._held > MAX_MESSAGE_BYTES:
            raise Faulty(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")
        asks, kind = divmod(frame[0], _ASKS) if frame else (0, None)
        if asks > 1 or kind not in (_TENSOR, _PART, _LAST_PART):
            self._inbox.append(_parse(frame))
            return
        if asks:
            with contextlib.suppress(Disconnected):  # what has arrived can still be read
                self._outbox.put(_LIMITS.pack(_RECEIPT, self._spare_seconds, self._share()))
        (self._inbox if kind == _TENSOR else self._parts).append(memoryview(frame)[1:])
        if kind == _LAST_PART:
            self._inbox.append(_parse(b"".join(self._parts)))
            self._parts.clear()
