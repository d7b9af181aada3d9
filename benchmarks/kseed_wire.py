"""A FedKSeed round's payload beside the bytes that cross a worker's network interface.

    FEDLOOM_LAB=FOLDER python benchmarks/kseed_wire.py

FOLDER holds the `hosts` script, which makes test hosts in network namespaces. Two runs of different
lengths are subtracted, so that joining does not count. No byte of a round depends on the model's
size, so the model is a small one. Exits with 1 if the payload reaches 18,000 bytes.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import fedloom

SHORT, LONG = 1, 11


class Small(fedloom.Task):
    def model(self):
        return torch.nn.Linear(4, 2)

    def clients(self):
        return {"only": TensorDataset(torch.randn(50, 4), torch.randint(2, (50,)))}


def hosts(*arguments):
    script = Path(os.environ["FEDLOOM_LAB"]).resolve() / "hosts"
    return ["env", f"LAB_NAME=kseed{os.getpid()}", script, *map(str, arguments)]


def interface_bytes():
    """Received and sent by the worker's host, Ethernet headers included."""
    table = subprocess.check_output(hosts("run", "node1", "cat", "/proc/net/dev"), text=True)
    counters = next(row for row in table.splitlines() if "eth0:" in row).partition(":")[2].split()
    return torch.tensor([int(counters[0]), int(counters[8])])


def run(folder, transport, rounds):
    """The payload and the interface's bytes, each as (down, up)."""
    job, out = folder / "job.yaml", folder / f"{transport}-{rounds}"
    settings = {
        "task": f"{Path(__file__).resolve()}:Small",
        "rounds": rounds,
        "algorithm": {"name": "fedkseed", "seeds": 4096},
        "client": {"steps": 200, "batch_size": 1},
        "cluster": {"workers": 1, "transport": transport, "device": "cpu"},
        "out": str(out),
    }
    job.write_text(json.dumps(settings))
    command, before = [sys.executable, "-m", "fedloom"], interface_bytes()
    master = subprocess.Popen(hosts("run", "head", *command, "master", job, "--listen", "0.0.0.0:5000"))
    subprocess.run(hosts("run", "node1", *command, "worker", job, "--master", "head:5000"), check=True)
    if master.wait():
        sys.exit("the master failed")
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    payload = torch.tensor([sum(line.get(key, 0) for line in lines) for key in ("bytes_down", "bytes_up")])
    return torch.stack([payload, interface_bytes() - before])


def main():
    if not os.environ.get("FEDLOOM_LAB"):
        sys.exit("Set FEDLOOM_LAB to the folder with the `hosts` script.")
    os.environ["FEDLOOM_TOKEN"] = os.urandom(16).hex()
    rows, passed = [], True
    try:
        subprocess.run(hosts("up", 1), check=True)
        with tempfile.TemporaryDirectory() as folder:
            for transport in ("gloo", "grpc"):
                short, long = (run(Path(folder), transport, rounds) for rounds in (SHORT, LONG))
                payload, wire = ((long - short) // (LONG - SHORT)).tolist()
                rows.append(
                    f"{transport}: payload {payload[0]:,} down + {payload[1]:,} up = {sum(payload):,}; "
                    f"interface {wire[0]:,} + {wire[1]:,} = {sum(wire):,}; overhead {sum(wire) - sum(payload):,}"
                )
                passed &= sum(payload) < 18_000
    finally:
        subprocess.run(hosts("down"))
    print(*rows, sep="\n")
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
