"""What the channels of a site and of the coordinator share: each stands before another, and reads what passes."""

from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Channel, Ending


def results_in(message: pb.Message) -> list[pb.Result]:
    if not message.HasField("result"):
        return []
    return [message.result, *message.result.more]


def client_reports(message: pb.Message) -> list[pb.ClientReport]:
    return [report for result in results_in(message) for report in result.clients]


class ChannelWrapper(Channel):
    """Passes everything on to the inner channel, and closes with it. A subclass overrides what it needs to see."""

    def __init__(self, inner: Channel) -> None:
        super().__init__()
        self._inner = inner
        self.peer_host = inner.peer_host
        inner.on_close(self._on_inner_close)

    def _on_inner_close(self) -> None:
        if self._inner.left:
            self.left = True
        self._mark_closed()

    def send(self, message: pb.Message) -> None:
        self._inner.send(message)

    def receive(self) -> pb.Message:
        return self._inner.receive()

    def send_bytes(self, memory: memoryview) -> None:
        self._inner.send_bytes(memory)

    def receive_bytes(self) -> bytes | memoryview:
        return self._inner.receive_bytes()

    def close(self, ending: Ending = Ending.LOST, text: str = "") -> None:
        self._inner.close(ending, text)

    def leave(self) -> None:
        self._inner.leave()
