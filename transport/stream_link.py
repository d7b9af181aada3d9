"""The `grpc` transport: chunks on the control stream itself."""

from torch import Tensor

from fedloom.protos.control_pb2 import Message
from fedloom.tensors import memory_of
from fedloom.transport.channel import Channel, Faulty
from fedloom.transport.link import Link

_PIECE_BYTES = 1 << 20  # larger messages are slower


class StreamLink(Link):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def _send(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            memory = memory_of(chunk)
            for start in range(0, len(memory), _PIECE_BYTES):
                self._channel.send(Message(chunk=bytes(memory[start : start + _PIECE_BYTES])))

    def _receive(self, chunks: list[Tensor]) -> None:
        for chunk in chunks:
            landing = chunk if chunk.is_cpu else chunk.new_empty(chunk.shape, device="cpu")
            memory = memory_of(landing)
            for start in range(0, len(memory), _PIECE_BYTES):
                place, piece = memory[start : start + _PIECE_BYTES], self._channel.expect("chunk")
                if len(piece) != len(place):
                    raise Faulty(f"it sent {len(piece)} bytes of a tensor where {len(place)} were due")
                place[:] = piece
            if landing is not chunk:
                chunk.copy_(landing)
