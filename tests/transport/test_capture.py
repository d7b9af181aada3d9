"""What someone on the network between two hosts sees of a run, and what follows when they change it."""

import sys
from pathlib import Path

from support import sniffer
from support.jobs import PLAIN, bits, merged, weights, write_job
from support.processes import wait_until

TOKEN = {"FEDLOOM_TOKEN": "a secret for the lab"}
#: Its model is too large to travel inside a message.
JOB = merged(PLAIN, {"task": {"hidden": 10_000}, "rounds": 1, "cluster": {"workers": 1}})
#: Overwrites eight bytes of the first long packet that leaves for another port than the master's.
MEDDLING = """table ip meddler {
    chain out {
        type filter hook output priority 0
        oifname eth0 tcp dport != 5000 ip length > 1000 limit rate 1/day burst 1 packets @th,1600,64 set 0
    }
}"""


def run_across_hosts(lab, cli, job, *overrides):
    master = cli.start("master", job, "--listen", ":5000", *overrides, prefix=lab.on("head"), env=TOKEN)
    worker = cli.start("worker", job, "--master", "head:5000", *overrides, prefix=lab.on("node1"), env=TOKEN)
    worker.wait()
    return master.wait()


def captured_run(lab, cli, tmp_path, name, *overrides):
    """The packets at the master's host, and how many of some stretches of the final model they hold."""
    path = tmp_path / f"{name}.packets"
    tap = lab.start(*lab.on("head"), sys.executable, Path(sniffer.__file__), "eth0", path)
    tap.until("capturing")
    said = run_across_hosts(lab, cli, write_job(tmp_path, JOB, out=name, eval={"where": "workers"}), *overrides)
    model = weights(tmp_path / name)["0.weight"].numpy().tobytes()
    wait_until(lambda: path.stat().st_size > 3 * len(model))
    tap.kill()
    packets = path.read_bytes()
    return said, packets, sum(model[at : at + 16] in packets for at in range(0, len(model), 1600))


def test_a_capture_holds_no_token_and_no_model_and_a_changed_byte_changes_no_bit(lab, cli, train, tmp_path):
    _, clear, found = captured_run(lab, cli, tmp_path, "clear", "cluster.encrypt=false")
    assert found > 90  # so the search can find a model

    lab.hosts("run", "node1", "nft", MEDDLING)
    said, sealed, found = captured_run(lab, cli, tmp_path, "default")
    assert found == 0
    for secret in (TOKEN["FEDLOOM_TOKEN"], "batch_size", "0.weight"):
        assert secret.encode() not in sealed + clear
    assert "a tensor from 10.77.0.1 was changed on its way" in said
    assert bits(tmp_path / "default") == bits(tmp_path / "clear") == bits(train(JOB, cluster={"workers": 0}).out)
