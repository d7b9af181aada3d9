"""Hosts with networks of their own, whose names resolve to 127.0.1.1."""

import pytest

from support.faults import Rig

TOKEN = {"FEDLOOM_TOKEN": "a secret for the lab"}


@pytest.mark.parametrize("transport", ["gloo", "grpc", "rpc"])
def test_a_link_is_cut_and_healed(cli, train, lab, transport):
    rig = Rig(cli, cluster={"transport": transport})
    rig.address = "node1:5000"
    master = rig.start("master", "--listen", "0.0.0.0:5000", prefix=lab.on("node1"), env=TOKEN)
    near, far = (rig.worker(prefix=lab.on(host), env=TOKEN) for host in ("node1", "node2"))
    # Each worker stops in the middle of an upload.
    pauses = [rig.plan("pause", "uploading", round=2) for _ in range(2)]
    last = rig.plan("pause", "posting", round=3)
    master.until(lambda: len(rig.hits()) == 2)
    lab.hosts("cut", "node2")
    for pause in pauses:
        rig.release(pause)
    master.until(lambda: rig.hits(last))
    assert f"lost worker node2:{far.pid} while uploading in round 2" in master.output

    lab.hosts("heal", "node2")
    master.until(lambda: master.output.count(f"node2:{far.pid} joined") >= 2)
    rig.release(last)
    for process in (master, near, far):
        process.wait(0)
    rig.assert_undisturbed(train)
