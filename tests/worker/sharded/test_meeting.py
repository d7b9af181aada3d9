"""The ranks of a torchrun find each other: after restarts, across nodes and over IPv6."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from fedloom.errors import FedloomError
from fedloom.transport.addresses import interface_with
from fedloom.worker.trainers.sharded.meeting import answer, invite
from support.jobs import bits


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_ranks_meet_again_in_a_store_that_an_earlier_attempt_has_used(host):
    if not interface_with(host):
        pytest.skip(f"no interface is known to have {host}")
    store = dist.HashStore()
    for _ in range(2):
        with ThreadPoolExecutor(2) as threads:
            early = [threads.submit(answer, store, rank, 60) for rank in (2, 1)]  # they find the old invitation
            first = invite(store, host, 3, one_host=False, seconds=60)
        others = [future.result() for future in reversed(early)]
        assert not first.store.check(["used"])
        first.store.set("used", "yes")
        for rank, (line, other) in enumerate(zip(first.lines, others, strict=True), 1):
            line.send_bytes(b"for %d" % rank)
            assert other.lines[0].recv_bytes() == b"for %d" % rank
            assert other.store.check(["used"]) and other.address == first.address == host


def test_nobody_waits_for_ever_and_a_rank_of_an_earlier_attempt_is_not_let_in():
    store, old = dist.HashStore(), dist.HashStore()
    with pytest.raises(FedloomError, match=r"rank 1 has not met rank 0 \(it has left no invitation"):
        answer(store, 1, 0.1)
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(invite, store, "127.0.0.1", 3, one_host=True, seconds=1)
        host, port, _ = json.loads(store.get("fedloom/invitation"))
        old.set("fedloom/invitation", json.dumps([host, port, "an earlier key"]))
        with pytest.raises(FedloomError, match=f"has not met rank 0 .at 127.0.0.1:{port}"):
            answer(old, 1, 0.3)
        with pytest.raises(FedloomError, match=r"have not reached rank 0 at 127.0.0.1:\d+: 1, 2\."):
            first.result()


def test_ranks_on_two_nodes_train_as_they_do_on_one(lab, cli, odd_job, run, tmp_path):
    """Each node's name is 127.0.1.1 to itself, and only a node whose own rank died counts a restart."""
    job, token = odd_job(rounds=1, eval={"every": 0}), {"FEDLOOM_TOKEN": "a secret for the lab"}
    master = cli.start("master", job, "--listen", ":5000", prefix=lab.on("head"), env=token)
    arguments, nodes = ("worker", job, "--master", "head:5000", "cluster.parallel=fsdp"), []
    for rank in (0, 1):
        world = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": 29500}
        variables = {name: str(value) for name, value in (world | {"TORCHELASTIC_RESTART_COUNT": rank}).items()}
        nodes.append(cli.start(*arguments, prefix=lab.on(f"node{rank + 1}"), env=token | variables))
    run(job, "local", "cluster.parallel=fsdp", "cluster.ranks=2")
    for process in (*nodes, master):
        process.wait()
    assert bits(tmp_path / "run") == bits(tmp_path / "local")
