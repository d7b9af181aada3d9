"""A large model: uploads are added as they come, and neither the step nor a checkpoint is waited for."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load, load_file
from torch import nn

import fedloom
from fedloom.aggregation import staging
from fedloom.aggregation.staging import Staging
from fedloom.aggregation.sums import TreeSum, Update, Weight
from fedloom.aggregation.tree import Subtree
from fedloom.master import loop
from fedloom.master.stepping import StreamedStep
from fedloom.master.store.run import Run
from fedloom.master.store.snapshot import Snapshot
from fedloom.system import fault_points
from fedloom.transport.channel import Disconnected, MemoryChannel
from fedloom.transport.link import StreamLink
from fedloom.transport.wire import Spec
from support.jobs import PLAIN, bits, merged, results
from support.tasks import Plain


class Large(Plain):
    """Over three chunks, with buffers and a counter."""

    def model(self):
        return nn.Sequential(nn.Linear(4, 1800), nn.BatchNorm1d(1800), nn.Linear(1800, 1800), nn.Linear(1800, 3))


class Whole(fedloom.Algorithm):
    def update(self, server, updates):
        super().update(server, updates)


LARGE = merged(PLAIN, {"task": {"name": f"{__file__}:Large", "sizes": [5, 9, 3, 12, 7]}, "rounds": 3})
LARGE |= {"eval": {"every": 1}}


@pytest.fixture
def steps(monkeypatch):
    made = []
    monkeypatch.setattr(loop, "StreamedStep", lambda *arguments: made.append(1) or StreamedStep(*arguments))
    return made


def test_a_streamed_run_has_the_bits_of_one_that_steps_whole(train, steps, monkeypatch):
    whole = train(LARGE, algorithm=f"{__file__}:Whole").out
    assert not steps
    monkeypatch.setattr(staging, "_SMALL_BYTES", 0)
    for cluster in ({"workers": 0}, {"workers": 3, "transport": "gloo"}):
        streamed = train(LARGE, cluster=cluster).out
        assert (bits(streamed), results(streamed)) == (bits(whole), results(whole))
    assert len(steps) == 6


def test_the_relay_begins_while_the_step_goes_on_and_sends_only_what_is_final(train, monkeypatch):
    is_awaited = threading.Event()

    class Halting(StreamedStep):
        """It goes on after its first chunk only once a session waits for the second."""

        def _step(self, mean):
            super()._step(chunk for chunk in mean if chunk[0].start == 0 or is_awaited.wait(60))

        def _wait_for(self, count):
            if count > 1:
                is_awaited.set()
            return super()._wait_for(count)

    whole = train(LARGE, algorithm=f"{__file__}:Whole").out
    monkeypatch.setattr(loop, "StreamedStep", Halting)
    assert bits(train(LARGE, eval={"every": 0}, cluster={"workers": 2, "relay": True}).out) == bits(whole)


def test_a_step_with_momentum_is_taken_whole(train, steps):
    train(LARGE, rounds=1, server={"optimizer": {"name": "sgd", "lr": 1.0, "momentum": 0.9}})
    assert not steps


def test_a_checkpoint_that_the_next_step_overtakes_has_its_own_round(train, monkeypatch):
    stepped, commit = threading.Event(), Run.commit

    def note(run, round, *more):
        commit(run, round, *more)
        if round == 2:
            stepped.set()

    def hold_the_writer(name, **_):
        assert name != "saving" or stepped.wait(60)

    saved = "checkpoints/round-000001/state.safetensors"
    expected = load_file(train(LARGE, rounds=1).out / saved)
    monkeypatch.setattr(Run, "commit", note)
    monkeypatch.setattr(fault_points, "listeners", [hold_the_writer])
    found = load_file(train(LARGE, rounds=2, checkpoint={"every": 1, "keep": 2}).out / saved)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_snapshot_copies_only_what_is_unread():
    state = {"large": torch.arange(1_000_000.0), "small": torch.ones(3), "none": torch.ones(0)}
    expected = {name: tensor.clone() for name, tensor in state.items()}
    snapshot = Snapshot(state)
    pieces = snapshot.pieces()
    read = [next(pieces) for _ in range(3)]
    snapshot.detach()
    assert snapshot._unread[0][0].untyped_storage().nbytes() == 4_000_000 - (2 << 20)
    for tensor in state.values():
        tensor.zero_()
    torch.testing.assert_close(load(b"".join([*read, *pieces])), expected)


def test_a_chunk_is_sent_once_it_is_final_and_before_the_next_is():
    parameters, chunks = torch.ones(4), queue.SimpleQueue()
    step = StreamedStep(parameters, iter(chunks.get, None))
    parts = step.parts({"parameters": parameters})
    for at in (0, 2):
        chunks.put((slice(at, at + 2), torch.full((2,), 3.0 + at)))
        assert next(parts)["parameters"].tolist() == [-2 - at] * 2
    chunks.put(None)
    assert next(parts, None) is None


SPECS = {"delta": Spec(torch.float32, (50,))}


@pytest.fixture
def place(tmp_path, monkeypatch):
    """Two uploads fit in its memory, and a third waits for as long as it may."""
    monkeypatch.setattr(staging, "_SMALL_BYTES", 0)
    monkeypatch.setattr(staging, "CHUNK_BYTES", 80)
    monkeypatch.setattr(staging, "_DISK_RATE", 1e-9)
    return Staging(tmp_path)


def upload(place, leaf, breaks=False):
    worker, master = MemoryChannel.pair()
    worker.send_bytes(memoryview(torch.full((20 if breaks else 50,), float(leaf)).numpy()).cast("B"))
    worker.close()
    return place.receive(SPECS, StreamLink(master), leaf)


def test_an_upload_waits_at_its_worker_for_memory_and_siblings_go_first(place):
    with ThreadPoolExecutor() as sessions, place.draining({leaf: leaf for leaf in range(8)}):
        held = [upload(place, 0), upload(place, 5)]
        waiting = {leaf: sessions.submit(upload, place, leaf) for leaf in (1, 6, 4)}
        while len(place._queued) < 3:
            assert not any(future.done() for future in waiting.values())
        for leaf in (4, 6, 1):
            held.pop().release()
            held.append(waiting[leaf].result(30))
            assert held[-1].tensors()["delta"][0] == leaf and place._file is None


def test_behind_slow_uploads_it_takes_the_disk(place, monkeypatch):
    monkeypatch.setattr(staging, "_DISK_RATE", 1e6)
    with place.draining({leaf: leaf for leaf in range(3)}):
        assert [upload(place, leaf).in_memory for leaf in range(3)] == [True, True, False]


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [4, 2, 0, 3, 1], [3, 0, 4, 1], [2]])
def test_neither_the_order_nor_broken_uploads_change_the_chunked_sum(place, order):
    uploads = {"delta": fedloom.Upload(50)}
    plain = TreeSum(uploads, range(5), Staging())
    for leaf in sorted(order):
        plain.add(Subtree(leaf), Update(upload(Staging(), leaf), Weight(leaf + 3.0, 0.0)))

    tree = TreeSum(uploads, range(5), place)
    tree.keeps_halves = True
    for leaf in order:
        with pytest.raises(Disconnected):
            upload(place, 99, breaks=True)
        staged = upload(place, leaf)
        assert staged.in_memory
        tree.add(Subtree(leaf), Update(staged, Weight(leaf + 3.0, 0.0)))
        tree.make_room()
    chunks = [chunk.clone() for _, chunk in tree.finish_in_chunks("delta").chunks]
    assert len(chunks) == 3 and torch.equal(torch.cat(chunks), plain.finish()["delta"])
    assert place._memory_in_use == 0 and place._file is None
