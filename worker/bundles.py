"""Clients' states on their way to and from a worker. In lockstep, small ones travel together, as a bundle.

A message and a transfer for each client would take several times as long as its batched training.
"""

from collections.abc import Sequence

import torch

from fedloom.model.tensors import Tensors, aligned, device_for, memory_of, payload, safetensors_header
from fedloom.protos import control_pb2 as pb
from fedloom.system.state_files import RECEIPT
from fedloom.transport.channel import Channel, Faulty
from fedloom.transport.link import Link
from fedloom.transport.wire import (
    BUNDLE_BYTES,
    SMALL_STATE_BYTES,
    Spec,
    describe,
    read_specs,
    receive_joined,
    stacked_from,
)
from fedloom.worker.states import SiteStates

_RECEIPT_SPECS = {RECEIPT: Spec(torch.int64, (2,))}


class StateBundles:
    def __init__(self, channel: Channel, link: Link, at_site: SiteStates | None) -> None:
        self._channel = channel
        self._link = link
        self._at_site = at_site
        #: By client: what has come ahead of its turn, with the names of the site's files to keep.
        self._ahead: dict[str, tuple[Tensors, Sequence[str]]] = {}
        #: By client, the bytes of the new states that have yet to leave. All have these tensors.
        self._waiting: dict[str, bytes] = {}
        self._specs: dict[str, Spec] = {}
        #: The site's files to delete, all at once when the piece of work ends.
        self.outdated: list[str] = []

    def fetch(self, client: str, device: torch.device) -> tuple[Tensors, Sequence[str]]:
        """What the master holds for the client, and the site's files that it still needs."""
        if client in self._ahead:
            return self._ahead.pop(client)
        self._channel.send(pb.Message(begin=pb.Begin(client=client)))
        answer = self._channel.expect("client_state")
        specs = read_specs(answer.tensors)
        if not answer.more:
            return receive_joined(specs, self._link.receive, device), answer.kept
        if answer.client != client or not self._link.encloses:
            raise Faulty("the master sent a bundle of states that was not due")
        self._ahead = self._receive([answer, *answer.more], specs, device)
        return self._ahead.pop(client)

    def _receive(
        self, entries: Sequence[pb.ClientState], specs: dict[str, Spec], device: torch.device
    ) -> dict[str, tuple[Tensors, Sequence[str]]]:
        with_state = [entry.client for entry in entries if not entry.none]
        if len(with_state) * payload(specs) > BUNDLE_BYTES:
            raise Faulty(f"the master sent a bundle of states that has over {BUNDLE_BYTES:,} bytes")
        rows = torch.empty(len(with_state), payload(specs), dtype=torch.uint8)
        self._link.receive({"states": rows})
        states: dict[str, Tensors] = {entry.client: {} for entry in entries}
        for name, stack in stacked_from(specs, rows).items():
            for client, row in zip(with_state, stack.to(device_for(stack.dtype, device)).unbind(), strict=True):
                states[client][name] = row.clone()  # aligned as a single state is, since kernels may round by that
        return {entry.client: (states[entry.client], entry.kept) for entry in entries}

    def add(self, client: str, round: int, state: Tensors) -> bool:
        """Copy a client's new state, to send it with others. False if it is too large for that."""
        size = payload(state)
        if size > SMALL_STATE_BYTES:
            return False
        state = aligned(state)
        specs = {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}
        if specs != self._specs or (len(self._waiting) + 1) * size > BUNDLE_BYTES:
            self._send_waiting(round)
            self._specs = specs
        self._waiting[client] = b"".join(map(memory_of, state.values()))
        return True

    def send(self, round: int) -> None:
        """At the end of a piece of work."""
        self._ahead = {}
        if self._at_site:
            self._at_site.drop(self.outdated)
            self.outdated = []
        self._send_waiting(round)

    def _send_waiting(self, round: int) -> None:
        waiting, self._waiting = self._waiting, {}
        if not waiting:
            return
        if self._at_site:
            header = safetensors_header(self._specs)
            receipts = self._at_site.write_several(round, {client: header + data for client, data in waiting.items()})
            specs, flat = _RECEIPT_SPECS, torch.tensor(receipts)
        else:
            data = bytearray().join(waiting.values())
            specs, flat = self._specs, torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
        first, *more = waiting
        message = pb.ClientState(client=first, tensors=describe(specs), more=[{"client": other} for other in more])
        self._channel.send(pb.Message(client_state=message))
        self._link.send({"state": flat})
