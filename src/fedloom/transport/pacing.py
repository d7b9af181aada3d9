"""Keeping little on the way to a peer, so that neither pings nor memory wait behind a model.

gRPC drops a peer whose ping is not answered in time, however many bytes arrive meanwhile, and it sends pings and
their answers behind all the data that it has been given. So the receiver confirms what it has read with an ack,
and the sender stays only a little ahead of that. A slow link then has a short queue, and gRPC's own threads still tell
who is alive.

One TCP connection cannot fill a long, fast link. A sender that finds itself on one has the worker open more, which are
called lanes. Each has a window of its own. Tensors' pieces take them in turn, and the stream says which comes next.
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
from fedloom.transport.shortcut import Shortcut

MAX_MESSAGE_BYTES = 32 << 20
#: A link must carry at least this much within the heartbeat's timeout.
_SMALLEST_WINDOW = 32 << 10
_LARGEST_WINDOW = 4 << 20  # as much as Linux lets a socket have on the way
#: A master's streams share this much memory for their windows. Only a long round trip earns a stream more than its
#: share, and then the bytes are on the wire.
_ALL_WINDOWS = 8 << 20
_LEAST_SHARE = 1 << 20
#: Its lanes share this much. They take turns, so one with a small window would hold up the others.
_ALL_LANES = 64 << 20
#: The part of the heartbeat's timeout for which a ping may wait behind data.
_SPARE = 1 / 8
#: A frame is a serialized `Message`, or begins with one of these bytes, as no protobuf message can.
_TENSOR, _PART, _LAST_PART, _ACK = range(4)
#: Added to one of the first three, it asks for an ack.
_ASKS_FOR_ACK = 4
#: An ack has its sender's limits: the seconds that its pings can spare, and the stream's share of its memory.
_LIMITS = struct.Struct("!BdI")
#: A frame about lanes has this byte, one of the three notes, and a lane's number.
_LANE = _ACK + _ASKS_FOR_ACK
_WANTED, _OPEN, _NEXT_PIECE = range(3)
#: The stream itself is number 0.
LANES = range(1, 8)
#: A link is long if its round trip takes this time, and holds so many bytes.
_LONG_SECONDS = 0.01
_LONG_BYTES = 3 << 19


class Window:
    """How many bytes may be unconfirmed: as many as the link has lately carried in the time that a ping can spare."""

    def __init__(self) -> None:
        self.size = _SMALLEST_WINDOW
        self._sent = self._asked = self._confirmed = 0
        self._round_trip = math.inf
        self._stale_at = 0.0
        #: Whether the link has held nearly as much as one connection can have on the way.
        self.is_long = False
        #: For each ack that is due: the total that it will confirm, the total confirmed before, and the time.
        self._due: deque[tuple[int, int, float]] = deque()

    def forget_if_stale(self) -> None:
        """The link may have become slower while nothing large was sent."""
        if time.perf_counter() > self._stale_at:
            self.size = _SMALLEST_WINDOW

    def has_room(self, size: int) -> bool:
        return not self._due or self._sent - self._confirmed + size <= self.size

    def add(self, size: int) -> bool:
        """Count a message that leaves now. True if it must ask for an ack."""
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
        carried = self._confirmed - before
        now = time.perf_counter()
        self._round_trip = min(self._round_trip, now - asked_at)
        self._stale_at = now + 2 * spare_seconds
        rate = carried / (now - asked_at)
        if self._round_trip >= _LONG_SECONDS and rate * self._round_trip >= _LONG_BYTES:
            self.is_long = True
        useful = max(share, 2 * rate * self._round_trip)
        proven = max(self.size, 2 * carried)  # a throttled link lets the first bytes through at full speed
        harmless_to_pings = rate * spare_seconds
        size = min(harmless_to_pings, useful, proven, _LARGEST_WINDOW)
        self.size = int(max(size, _SMALLEST_WINDOW))


def _parse(data: bytes) -> Message:
    try:
        return Message.FromString(data)
    except DecodeError:
        raise Faulty("it sent bytes that are no message") from None


class PacedChannel(Channel):
    """Sends what the window has room for, and a larger message in parts. Callers see neither parts nor acks."""

    encloses = True

    def __init__(self, heartbeat_timeout: float, streams: Callable[[], int] = lambda: 1, is_lane: bool = False) -> None:
        """`streams` counts the streams that this process serves, or its lanes, which share its memory."""
        super().__init__()
        #: Frames, for gRPC to send.
        self._outbox = Outbox[bytes]()
        self.on_close(self._outbox.shut)
        self._window = Window()
        self._spare_seconds = _SPARE * heartbeat_timeout
        self._streams = streams
        #: Bytes read since the inbox was last empty.
        self._held = 0
        self._parts: list[memoryview] = []
        #: What is ready to be received, including what came while this end waited for an ack.
        self._inbox: deque[Message | memoryview] = deque()
        #: The lanes by number, and the numbers of those that both ends have, in the order of their next turns.
        self._lanes: dict[int, PacedChannel] = {}
        self._turns = deque([0])
        self._has_wanted_lanes = False
        self._memory = _ALL_LANES if is_lane else _ALL_WINDOWS
        self._shortcut: Shortcut | None = None

    def take_shortcut(self, shortcut: Shortcut) -> None:
        """Send and receive through it from now on. Both ends must do so at the same place in their conversation."""
        self._shortcut = shortcut
        self.on_close(shortcut.shut)

    @abstractmethod
    def _read(self) -> bytes:
        """The next frame. Raises `Disconnected` when there are no more."""

    def _want_lanes(self) -> None:
        """Either end may want them, and the worker's opens them."""
        self._note_lane(_WANTED)

    def _announce_lanes(self) -> None:
        """The master's end says here which lanes have reached it."""

    def _note_lane(self, note: int, number: int = 0) -> None:
        self._outbox.put(bytes([_LANE, note, number]))

    def _use_lane(self, number: int) -> None:
        self._note_lane(_OPEN, number)
        self._turns.append(number)

    def send(self, message: Message) -> None:
        rest = memoryview(message.SerializeToString())
        whole = len(rest)
        while rest:
            rest = self._write_piece(_PART, rest, whole)

    def send_bytes(self, memory: memoryview) -> None:
        while memory:
            if self._window.is_long and not self._has_wanted_lanes:
                self._has_wanted_lanes = True
                self._want_lanes()
            self._announce_lanes()
            number = self._turns[0]
            self._turns.rotate(-1)
            memory = self._lanes.get(number, self)._write_piece(_TENSOR, memory)
            if number:
                self._note_lane(_NEXT_PIECE, number)

    def receive(self) -> Message:
        item = self._next()
        return item if isinstance(item, Message) else Message(chunk=bytes(item))

    def receive_bytes(self) -> bytes | memoryview:
        item = self._next()
        if isinstance(item, Message):
            raise Faulty(f"it sent '{item.WhichOneof('kind')}' where 'chunk' was due")
        return item

    def _write_piece(self, kind: int, rest: memoryview, whole: int = 0) -> memoryview:
        """Send one frame, and give what is left. `whole` is the length of the message, if this is of one."""
        if self._shortcut:  # no ping waits behind it
            is_last = kind == _PART and len(rest) <= PIECE_BYTES
            self._shortcut.send(bytes([_LAST_PART if is_last else kind]) + rest[:PIECE_BYTES])
            return rest[PIECE_BYTES:]
        self._window.forget_if_stale()
        while not self._window.has_room(size := min(len(rest), PIECE_BYTES, self._window.size // 2)):
            self._read_frame()
        piece = rest[:size]
        rest = rest[size:]
        asks_for_ack = self._window.add(size)
        if size == whole and not asks_for_ack:
            # A bare message, so that a peer with any other version of the protocol can read the Hello.
            self._outbox.put(bytes(piece))
            return rest
        first_byte = _LAST_PART if kind == _PART and not rest else kind
        if asks_for_ack:
            first_byte += _ASKS_FOR_ACK
        self._outbox.put(bytes([first_byte]) + piece)
        return rest

    def _next(self) -> Message | memoryview:
        while not self._inbox:
            self._read_frame()
        if len(self._inbox) == 1:
            self._held = 0
        return self._inbox.popleft()

    def _share(self) -> int:
        end = self._lanes.get(LANES[0], self)
        return max(_LEAST_SHARE, end._memory // max(1, end._streams()))

    def _read_frame(self) -> None:
        frame = self._shortcut.receive() if self._shortcut else None
        if frame is None:
            frame = self._read()  # after a shortcut has closed, the stream says why
        if len(frame) == _LIMITS.size and frame[0] == _ACK:
            _, spare_seconds, share = _LIMITS.unpack(frame)  # the pings of both ends wait in this end's queue
            self._window.confirm(min(self._spare_seconds, spare_seconds), min(self._share(), share))
            return
        self._hold(len(frame))
        if len(frame) == 3 and frame[0] == _LANE:
            self._read_lane_note(frame[1], frame[2])
            return
        kind = frame[0] & ~_ASKS_FOR_ACK if frame else None
        if kind not in (_TENSOR, _PART, _LAST_PART):
            self._inbox.append(_parse(frame))
            return
        if frame[0] & _ASKS_FOR_ACK:
            with contextlib.suppress(Disconnected):  # what has arrived can still be read
                self._announce_lanes()
                self._outbox.put(_LIMITS.pack(_ACK, self._spare_seconds, self._share()))
        content = memoryview(frame)[1:]
        if kind == _TENSOR:
            self._inbox.append(content)
        else:
            self._parts.append(content)
        if kind == _LAST_PART:
            self._inbox.append(_parse(b"".join(self._parts)))
            self._parts.clear()

    def _hold(self, size: int) -> None:
        self._held += max(size, 1024)  # so that tiny frames cannot pile up either
        if self._held > MAX_MESSAGE_BYTES:
            raise Faulty(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")

    def _read_lane_note(self, note: int, number: int) -> None:
        if note == _WANTED:
            if not self._has_wanted_lanes:
                self._has_wanted_lanes = True
                self._want_lanes()
        elif note == _OPEN and number in self._lanes and number not in self._turns:
            self._turns.append(number)
        elif note == _NEXT_PIECE and number in self._lanes:
            piece = self._lanes[number].receive_bytes()
            self._hold(len(piece))
            self._inbox.append(memoryview(piece))
        else:
            raise Faulty("it spoke of a connection that it does not have")
