"""Workers on several hosts relay by default. What crosses each link, and what happens when links fail."""

import sys
from pathlib import Path

from support import sniffer
from support.faults import Rig
from support.jobs import PLAIN, bits, lines, merged, weights, write_job
from support.processes import wait_until

TOKEN = {"FEDLOOM_TOKEN": "fedloom-" + "0" * 56}
#: The model has 1.3 MB, and each of four workers takes one client.
JOB = merged(PLAIN, {"task": {"hidden": 40_000}, "rounds": 3, "eval": {"every": 0}, "cluster": {"workers": 4}})
MODEL_BYTES = 4 * (8 * 40_000 + 3)
FALLS_BACK = "send and receive through the master"
ONLY_THE_MASTER = """table ip wall {
    chain in { type filter hook input priority 0; iifname eth0 ip saddr != 10.77.0.254 drop; }
}"""


def start_workers(start, lab, hosts, own=lambda index: ()):
    return [
        start("--master", "head:5000", *own(index), prefix=lab.on(host), env=TOKEN) for index, host in enumerate(hosts)
    ]


def run_on(lab, cli, job, hosts, own=lambda index: ()):
    """Gives the master's output. `own` gives each worker's own overrides."""
    master = cli.start("master", job, "--listen", ":5000", prefix=lab.on("head"), env=TOKEN)
    workers = start_workers(lambda *words, **options: cli.start("worker", job, *words, **options), lab, hosts, own)
    said = master.wait()
    for worker in workers:
        worker.wait()
    return said


def models_at_the_master(run):
    return [(line["bytes_down"] / MODEL_BYTES, line["bytes_up"] / MODEL_BYTES) for line in lines(run) if line["round"]]


def test_the_workers_of_a_host_cross_the_network_once_and_no_model_is_seen_there(lab, cli, train, tmp_path):
    capture = tmp_path / "packets"
    tap = lab.start(*lab.on("node2"), sys.executable, Path(sniffer.__file__), "eth0", capture)
    tap.until("capturing")
    run_on(lab, cli, write_job(tmp_path, JOB), ["node1", "node2", "node1", "node2"])
    wait_until(lambda: capture.stat().st_size > 2 * 3 * MODEL_BYTES)
    tap.kill()
    assert models_at_the_master(tmp_path / "run") == [(1, 1)] * 3
    assert bits(tmp_path / "run") == bits(train(JOB, cluster={"workers": 0}).out)

    # In each round, one model has come and one sum has gone, with headers. Without the relay, four would cross.
    packets = capture.read_bytes()
    assert len(packets) < 3 * 3 * MODEL_BYTES
    passed_on = weights(train(JOB, rounds=1, cluster={"workers": 0}).out)["0.weight"].numpy().tobytes()
    assert not any(passed_on[at : at + 16] in packets for at in range(0, len(passed_on), 6400))


def test_deltas_pass_through_another_site_only_if_every_job_says_so(lab, cli, train, tmp_path):
    job = merged(JOB, {"task": {"sizes": [5, 5, 5]}, "rounds": 1, "cluster": {"workers": 3}})
    alone = bits(train(job, cluster={"workers": 0}).out)
    for name, says, traffic in (
        ("nearly", ["true", "auto", "true"], (1, 3)),
        ("all", ["true", "true", "true"], (1, 1)),
        ("one stays out", ["true", "false", "true"], (2, 3)),
    ):
        sites = write_job(tmp_path, job, out=name, task={"sizes": [5]})
        own = [[f"task.first={index}", f"cluster.relay={relay}"] for index, relay in enumerate(says)]
        run_on(lab, cli, sites, ["node1", "node2", "node3"], own.__getitem__)
        assert models_at_the_master(tmp_path / name) == [traffic]
        assert bits(tmp_path / name) == alone


def test_workers_that_lose_each_other_in_mid_transfer_fall_back_on_the_master(lab, cli, train):
    """Packets between the nodes vanish without a word, first on open links and then on those that are being opened."""
    cluster = {"workers": 3, "heartbeat_timeout": 4}
    task = {"name": f"{Path(__file__).parents[1] / 'support' / 'troubled.py'}:TroubledPlain", "sizes": [5, 9, 3]}
    rig = Rig(cli, JOB, troubled=False, task=task, cluster=cluster)
    pause = rig.plan("pause", "passing", round=2)
    master = rig.start("master", "--listen", ":5000", prefix=lab.on("head"), env=TOKEN)
    nodes = ["node1", "node2", "node3"]
    start_workers(lambda *words, **options: rig.start("worker", *words, **options), lab, nodes)
    master.until(rig.hits)
    for node in nodes:
        lab.hosts("run", node, "nft", ONLY_THE_MASTER)
    rig.release(pause)
    assert master.wait().count(FALLS_BACK) == 1
    first, *_, last = models_at_the_master(rig.out)
    assert first == (1, 1) and last == (3, 3)
    assert bits(rig.out) == bits(train(JOB, task={"sizes": [5, 9, 3]}, cluster={"workers": 0}).out)
