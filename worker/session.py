"""An admitted worker's conversation with the master: take work, do it, send the result."""

import time
from typing import NoReturn

import safetensors.torch
import torch

from fedloom.devices import peak_memory
from fedloom.durable import safetensors_pieces
from fedloom.protos import control_pb2 as pb
from fedloom.tensors import Tensors, memory_of
from fedloom.transport.channel import Channel, Disconnected
from fedloom.transport.link import Link
from fedloom.transport.wire import Spec, describe, read_specs
from fedloom.worker.local_client import LocalClient
from fedloom.worker.site import Site
from fedloom.worker.work import carry_out

_PROGRESS_SECONDS = 1.0


class Session:
    def __init__(self, site: Site, channel: Channel, link: Link) -> None:
        self._site, self._channel, self._link = site, channel, link
        self._reported_at = time.monotonic()
        site.tick = self._raise_if_closed

    def serve(self) -> NoReturn:
        while True:
            self._do(self._channel.expect("work"))

    def _do(self, work: pb.Work) -> None:
        if work.HasField("broadcast"):
            self._receive_broadcast(read_specs(work.broadcast.tensors))
        pieces, results = (work, *work.more), []
        uploads: Tensors = {}
        for index, piece in enumerate(pieces):
            result, tensors = carry_out(self._site, piece, self)
            result.tensors.extend(describe(tensors))
            results.append(result)
            last = index == len(pieces) - 1  # the next group's sum would write over any other
            uploads |= {f"{index}/{name}": tensor if last else tensor.clone() for name, tensor in tensors.items()}
        result = results[0]
        result.more.extend(results[1:])
        result.peak_allocated, result.peak_reserved = peak_memory(self._site.model.device)
        self._channel.send(pb.Message(result=result))
        self._link.send(uploads)

    def _receive_broadcast(self, specs: dict[str, Spec]) -> None:
        # Taken from the site first: a transfer that is abandoned may still write to them.
        old, self._site.message = self._site.message, {}
        message = {}
        for name, spec in specs.items():
            tensor = old.pop(name, None)
            if tensor is None or Spec(tensor.dtype, tuple(tensor.shape)) != spec:
                tensor = torch.empty(spec.shape, dtype=spec.dtype, device=self._site.inbox)
            message[name] = tensor
        self._link.receive(message)
        self._site.message = message

    def _raise_if_closed(self) -> None:
        if self._channel.closed:
            raise Disconnected

    def begin(self, client: str) -> Tensors:
        self._channel.send(pb.Message(begin=pb.Begin(client=client)))
        if not (size := self._channel.expect("client_state").size):
            return {}
        file = torch.empty(size, dtype=torch.uint8)
        self._link.receive({"state": file})
        state = safetensors.torch.load(bytes(memory_of(file)))
        return {name: tensor.to(self._site.inbox, copy=True) for name, tensor in state.items()}

    def store(self, client: str, state: Tensors) -> None:
        file = bytearray().join(safetensors_pieces(state))
        self._channel.send(pb.Message(client_state=pb.ClientState(client=client, size=len(file))))
        self._link.send({"state": torch.frombuffer(file, dtype=torch.uint8)})

    def stepped(self, client: LocalClient) -> None:
        self._raise_if_closed()
        every, now = self._site.job.log.every, time.monotonic()
        # Reading the loss waits for the device, so it is not done at every step.
        if (every and client.steps % every == 0) or now - self._reported_at >= _PROGRESS_SECONDS:
            loss = client.totals().values({}).get("loss", float("nan"))
            self._channel.send(pb.Message(progress=pb.Progress(client=client.id, step=client.steps, loss=loss)))
            self._reported_at = now
