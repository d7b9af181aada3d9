from unittest.mock import Mock

import pytest
import torch

from fedloom.transport import link
from fedloom.transport.link import PinnedLink


class Loop(link.Link):
    def __init__(self):
        self.carried = []

    def _send(self, chunks):
        assert all(chunk.is_cpu for chunk in chunks)
        self.carried += [chunk.clone() for chunk in chunks]

    def _receive(self, chunks):
        for chunk in chunks:
            assert chunk.is_cpu
            chunk.copy_(self.carried.pop(0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_chunks_keep_their_order_across_windows(monkeypatch, device):
    monkeypatch.setattr(link, "CHUNK_BYTES", 16)
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    sent = {"long": torch.arange(41.0, device=device), "host": torch.arange(5), "none": torch.ones(0, device=device)}
    received = {name: torch.zeros_like(tensor) for name, tensor in sent.items()}
    pinned = PinnedLink(Loop(), torch.device(device))
    pinned.send({})
    pinned.send(sent)
    pinned.receive(received)
    assert all(torch.equal(received[name], sent[name]) for name in sent)
