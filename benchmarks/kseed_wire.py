"""A FedKSeed round's payload beside the bytes that cross a worker's network interface.

    FEDLOOM_LAB=FOLDER python benchmarks/kseed_wire.py

FOLDER holds the `hosts` script, which makes test hosts in network namespaces. Two runs of different
lengths are subtracted, so that joining does not count. No byte of a round depends on the model's
size, so the model is a small one. Exits with 1 if the payload reaches 18,000 bytes.
"""

import json
import sys
import tempfile
from pathlib import Path

import lab
import torch
from torch.utils.data import TensorDataset

import fedloom

SHORT, LONG = 1, 11


class Small(fedloom.Task):
    def model(self):
        return torch.nn.Linear(4, 2)

    def clients(self):
        return {"only": TensorDataset(torch.randn(50, 4), torch.randint(2, (50,)))}


def run(folder, transport, rounds):
    """The payload and the interface's bytes, each as (down, up)."""
    job, out = folder / "job.yaml", folder / f"{transport}-{rounds}"
    settings = {
        "task": f"{Path(__file__).resolve()}:Small",
        "rounds": rounds,
        "algorithm": {"name": "fedkseed", "seeds": 4096},
        "client": {"steps": 200, "batch_size": 1},
        "cluster": {"transport": transport, "device": "cpu"},
    }
    job.write_text(json.dumps(settings))
    before = torch.tensor(lab.interface_bytes("node1"))
    lines = lab.run([job], out, [[]])
    payload = torch.tensor([sum(line.get(key, 0) for line in lines) for key in ("bytes_down", "bytes_up")])
    return torch.stack([payload, torch.tensor(lab.interface_bytes("node1")) - before])


def main():
    rows, passed = [], True
    with lab.up(1), tempfile.TemporaryDirectory() as folder:
        for transport in ("gloo", "grpc"):
            short, long = (run(Path(folder), transport, rounds) for rounds in (SHORT, LONG))
            payload, wire = ((long - short) // (LONG - SHORT)).tolist()
            rows.append(
                f"{transport}: payload {payload[0]:,} down + {payload[1]:,} up = {sum(payload):,}; "
                f"interface {wire[0]:,} + {wire[1]:,} = {sum(wire):,}; overhead {sum(wire) - sum(payload):,}"
            )
            passed &= sum(payload) < 18_000
    print(*rows, sep="\n")
    return passed


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
