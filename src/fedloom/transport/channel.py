"""One worker's stream of control messages, seen from either end."""

import enum
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from fedloom.protos.control_pb2 import Message

PROTOCOL = 5
PIECE_BYTES = 1 << 20  # of a tensor in one message; larger messages are slower
Item = TypeVar("Item")


class Ending(enum.Enum):
    """Why a stream ended, and so what its worker does next."""

    LOST = "reconnect"
    FINISHED = "exit 0"
    FAILED = "exit 1"
    REFUSED = "exit 2"


class Disconnected(Exception):
    def __init__(self, text: str = "", ending: Ending = Ending.LOST) -> None:
        super().__init__(text or "the connection closed")
        self.text = text
        self.ending = ending


class Faulty(Exception):
    """The other end broke the protocol."""


class Channel(ABC):
    """One thread sends and receives. Any thread may close."""

    #: The other end's host, or "" in the same process.
    peer_host = ""
    #: On a master that knows who is at the other end: that party's name, with which its clients' ids begin.
    party = ""
    #: Whether the worker said that it was leaving.
    left = False
    #: Whether a message may have small tensors inside it. Not where each tensor's bytes are accounted for.
    encloses = False

    def __init__(self) -> None:
        self.closed = False
        self._callbacks: list[Callable[[], None]] = []
        self._callbacks_lock = threading.Lock()

    @abstractmethod
    def send(self, message: Message) -> None: ...

    @abstractmethod
    def receive(self) -> Message:
        """The next message. Raises `Disconnected` when there are no more."""

    @abstractmethod
    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None: ...

    def send_bytes(self, memory: memoryview) -> None:
        """Send part of a tensor. The other end may get it in pieces of any size."""
        for start in range(0, len(memory), PIECE_BYTES):
            self.send(Message(chunk=bytes(memory[start : start + PIECE_BYTES])))

    def receive_bytes(self) -> bytes | memoryview:
        """The next piece of a tensor."""
        return self.expect("chunk")

    def leave(self) -> None:
        """Close, and tell the master that this is no crash."""
        self.close()

    def check_setup(self, failure: Disconnected) -> None:  # noqa: B027
        """Raise `InputError` if the channel failed to connect for a cause that another attempt would not mend."""

    def expect(self, kind: str) -> Any:
        message = self.receive()
        if message.WhichOneof("kind") != kind:
            raise Faulty(f"it sent '{message.WhichOneof('kind')}' where '{kind}' was due")
        return getattr(message, kind)

    def on_close(self, callback: Callable[[], None]) -> None:
        with self._callbacks_lock:
            if not self.closed:
                self._callbacks.append(callback)
                return
        callback()

    def _mark_closed(self) -> None:
        with self._callbacks_lock:
            self.closed = True
            callbacks = self._callbacks
            self._callbacks = []
        for callback in callbacks:
            callback()


def read_to_end(channel: Channel, patience: float | None) -> Disconnected:
    """Read on to the end of the stream, which says why it ended."""
    timer = threading.Timer(patience or 0, channel.close)
    timer.daemon = True
    if patience is not None:
        timer.start()
    try:
        while True:
            channel.receive()
    except Disconnected as end:
        return end
    finally:
        timer.cancel()


class Outbox(Generic[Item]):
    """Messages on their way to another thread. A sender waits while it is full, so chunks cannot pile up."""

    _WINDOW = 4

    def __init__(self) -> None:
        self._messages: queue.SimpleQueue[Item | None] = queue.SimpleQueue()
        #: Holds one item for each message that still fits.
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._shut = False
        for _ in range(self._WINDOW):
            self._room.put(None)

    def put(self, message: Item) -> None:
        self._room.get()
        if self._shut:
            self._room.put(None)  # wakes the next sender
            raise Disconnected
        self._messages.put(message)

    def shut(self) -> None:
        self._shut = True
        self._messages.put(None)
        self._room.put(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        message = self._messages.get()
        if message is None:
            self._messages.put(None)  # for the next reader
            raise StopIteration
        self._room.put(None)
        return message


class MemoryChannel(Channel):
    """One end of a stream inside one process."""

    encloses = True
    _other: "MemoryChannel"

    def __init__(self) -> None:
        super().__init__()
        self._outbox = Outbox[Message]()
        self._why = ("", Ending.LOST)

    @classmethod
    def pair(cls) -> tuple["MemoryChannel", "MemoryChannel"]:
        one = cls()
        other = cls()
        one._other = other
        other._other = one
        return one, other

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def receive(self) -> Message:
        message = next(self._other._outbox, None)
        if message is None:
            raise Disconnected(*self._why)
        return message

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        if not self.closed:
            self._why = self._other._why = (text, ending)
            for end in (self, self._other):
                end._outbox.shut()
                end._mark_closed()
