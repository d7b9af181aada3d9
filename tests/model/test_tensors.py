from collections import namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from fedloom.model.tensors import map_tensors, tensors_in, to_device
from support.zoo import Graph

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    tensor: torch.Tensor
    label: str


def test_every_container_keeps_its_kind_and_the_original_is_untouched():
    one = torch.ones(1)
    batch = {"pair": Pair(one, "text"), "box": Box(one, "a"), "more": [(one,), MappingProxyType({"x": one})], "n": 3}
    doubled = map_tensors(lambda tensor: 2 * tensor, batch)
    assert doubled == {"pair": Pair(2, "text"), "box": Box(2, "a"), "more": [(2,), {"x": 2}], "n": 3}
    assert type(doubled["pair"]) is Pair
    assert [tensor.item() for tensor in tensors_in(batch)] == [1] * 4


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    moved = to_device(packed, torch.device("meta"))
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]


@pytest.mark.gpu
def test_a_batch_moves_to_the_gpu_without_waiting_for_it():
    batch = [torch.arange(6.0).view(2, 3).T, torch.tensor([7]).expand(4), torch.ones(0), torch.tensor(True)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = to_device(batch, torch.device("cuda", 0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(there.is_cuda and torch.equal(there.cpu(), here) for here, there in zip(batch, moved, strict=True))
    assert to_device(torch.eye(2).to_sparse(), torch.device("cuda", 0)).is_cuda


def test_an_object_with_its_own_to_is_moved_and_the_original_stays():
    graph = Graph([(torch.ones(2), 1)])
    moved = to_device({"graphs": [graph], "name": "a"}, torch.device("meta"))
    assert moved["graphs"][0].x.is_meta and moved["name"] == "a" and graph.x.is_cpu
