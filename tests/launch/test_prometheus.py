"""`fedloom master --metrics`."""

import re
import signal
import socket

import pytest

from fedloom.evaluation.history import SECTIONS
from fedloom.launch.prometheus import serving
from support.faults import Rig
from support.jobs import PLAIN, lines, write_job
from support.scraping import get, scrape


def start_master(rig, *overrides):
    master = rig.master("--metrics", "127.0.0.1:0", *overrides)
    master.until("listening on")
    return master, re.search(r"serving (\S+)/metrics", master.output)[1]


def metrics_in(history):
    latest = {section: line[section] for line in history for section in SECTIONS if section in line}
    return {("fedloom_metric", name, part): value for part in latest for name, value in latest[part].items()}


def test_the_figures_are_those_of_the_lines_under_tls_and_after_a_resume(cli, tmp_path):
    cli("certs", "certs")
    tls = {"ca": "certs/ca.pem", "cert": "certs/master.pem", "key": "certs/master.key"}
    rig = Rig(cli, rounds=9, cluster={"workers": 1, "transport": "grpc", "tls": tls, "heartbeat_timeout": 60})
    pause = rig.plan("pause", "training", round=4)
    master, root = start_master(rig)
    assert get(f"{root}/healthz") == (200, "ok\n")
    assert scrape(root)["fedloom_workers",] == 0

    rig.worker("cluster.tls={ca: certs/ca.pem, cert: certs/worker.pem, key: certs/worker.key}")
    master.until(lambda: rig.hits(pause))
    history = lines(rig.out)
    shown = scrape(root)
    assert shown.pop(("fedloom_seconds_total",)) == pytest.approx(sum(line["seconds"] for line in history))
    assert shown == metrics_in(history) | {
        ("fedloom_round",): 3,
        ("fedloom_rounds",): 9,
        ("fedloom_workers",): 1,
        ("fedloom_last_round_seconds",): history[3]["seconds"],
        ("fedloom_bytes_total", "up"): sum(line["bytes_up"] for line in history),
        ("fedloom_bytes_total", "down"): sum(line["bytes_down"] for line in history),
    }

    master.signal(signal.SIGTERM)
    master.wait(75)
    resumed = scrape(start_master(rig)[1])
    assert resumed["fedloom_round",] == 3 and resumed["fedloom_bytes_total", "up"] == 0
    assert metrics_in(history).items() <= resumed.items()


def test_a_private_run_shows_its_epsilon_and_no_metric_that_its_lines_lack(cli):
    rig = Rig(cli, PLAIN, troubled=False, privacy={"clip": 1.0, "noise": 1.0, "delta": 1e-3}, cluster={"workers": 1})
    cli("run", rig.job, "cluster.workers=0")
    shown = scrape(start_master(rig, "rounds=3")[1])
    history = lines(rig.out)
    assert shown["fedloom_epsilon",] == history[-1]["epsilon"] > 0
    assert {key: value for key, value in shown.items() if key[0] == "fedloom_metric"} == metrics_in(history)


def test_a_master_is_not_healthy_until_it_has_loaded_and_a_name_stays_text(caplog):
    caplog.set_level("INFO", "fedloom")
    with serving("127.0.0.1:0") as figures:
        root = re.search(r"serving (\S+)/metrics", caplog.text)[1]
        assert get(f"{root}/healthz")[0] == 503 and scrape(root) == {}
        assert get(f"{root}/other")[0] == 404
        name = 'a "b"\\\nfedloom_round 7'
        line = {"round": 1, "seconds": 1.0, "epsilon": None, "test": {name: 0.5, "broken": None}}
        figures.follow(lambda: {"round": 1, "rounds": 2, "workers": []}, [line])
        shown = scrape(root)
    assert shown["fedloom_metric", name, "test"] == 0.5 and shown["fedloom_round",] == 1
    assert ("fedloom_epsilon",) not in shown


def test_a_taken_port_is_refused_before_the_run_is_overwritten(cli, tmp_path):
    job = write_job(tmp_path, PLAIN)
    cli("run", job)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        said = cli("master", job, "--listen", "127.0.0.1:0", "--metrics", address, "--overwrite", code=2)
    assert f"--metrics: cannot listen on {address}" in said
    assert len(lines(tmp_path / "run")) == 3
