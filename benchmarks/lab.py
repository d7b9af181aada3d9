"""Test hosts in network namespaces, made by the script `hosts` in the folder that FEDLOOM_LAB names."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path


def hosts(*arguments):
    script = Path(os.environ["FEDLOOM_LAB"]).resolve() / "hosts"
    return ["env", f"LAB_NAME=bench{os.getpid()}", script, *map(str, arguments)]


@contextlib.contextmanager
def up(nodes):
    """The hosts head, node1, node2 and so on."""
    if not os.environ.get("FEDLOOM_LAB"):
        sys.exit("Set FEDLOOM_LAB to the folder with the `hosts` script.")
    os.environ["FEDLOOM_TOKEN"] = os.urandom(16).hex()
    try:
        subprocess.run(hosts("up", nodes), check=True)
        yield
    finally:
        subprocess.run(hosts("down"))


def interface_bytes(host):
    """Received and sent, with all headers."""
    table = subprocess.check_output(hosts("run", host, "cat", "/proc/net/dev"), text=True)
    counters = next(row for row in table.splitlines() if "eth0:" in row).partition(":")[2].split()
    return int(counters[0]), int(counters[8])


def run(job, out, workers):
    """The metrics lines of a run whose master is on head. `workers` has each node's own overrides."""
    command, job = [sys.executable, "-m", "fedloom"], [*job, f"cluster.workers={len(workers)}", f"out={out}"]
    processes = [subprocess.Popen(hosts("run", "head", *command, "master", *job, "--listen", "0.0.0.0:5000"))]
    for node, own in enumerate(workers, 1):
        worker = hosts("run", f"node{node}", *command, "worker", *job, *own, "--master", "head:5000")
        processes.append(subprocess.Popen(worker))
    if any(process.wait() for process in processes):
        sys.exit("The master or a worker has failed.")
    return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
