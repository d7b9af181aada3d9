"""A worker's held sums, as its links read them."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from fedloom.protos import control_pb2 as pb
from fedloom.transport.wire import describe
from fedloom.worker.relay.network import LinkFailed
from fedloom.worker.relay.sums import SumRelay


@pytest.mark.parametrize("name", ["in memory", "staged"])
def test_a_sum_that_is_dropped_while_a_peer_reads_it_fails_as_a_link_does(name):
    relay = SumRelay(SimpleNamespace(address="here"))
    tensors = {"parameters": torch.ones(50_000)}
    for held in ("in memory", "second", "staged"):
        relay.hold(held, tensors)
    pieces = relay.serve(pb.Fetch(tensors=describe(tensors), sum=pb.Sum(held=name)), ExitStack())
    assert next(pieces).view(torch.float32).eq(1).all()
    relay.keep_only(["second"])
    with pytest.raises(LinkFailed, match="no longer held"):
        next(pieces)
