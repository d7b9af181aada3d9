"""The time that compression takes, and the time that it saves in a round of DiLoCo over 20 Mbit/s links.

    python benchmarks/thin_links.py speed
    FEDLOOM_LAB=FOLDER python benchmarks/thin_links.py links tinyshakespeare.txt [key=value ...]
    python benchmarks/thin_links.py long gloo|grpc [MBIT]

The job is examples/diloco.yaml, with these overrides. FOLDER holds the `hosts` script, which makes test hosts in
network namespaces. `long` instead times a 100 MB model over a link of 1,000 Mbit/s whose round trip takes 100 ms.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lab
import long_link
import torch

import fedloom
from fedloom.aggregation.part import Sender
from fedloom.config.job import Job
from fedloom.plan import Plan

JOB = Path(__file__).resolve().parents[1] / "examples" / "diloco.yaml"
INT4 = "compression={name: int4, error_feedback: true, download: true}"
SITES, RATE, ROUNDS = 4, "20mbit", 4
CONTENDERS = Path(__file__).resolve().parent / "speed" / "contenders"


def median_seconds(call, *arguments):
    times = []
    for _ in range(5):
        began = time.perf_counter()
        call(*arguments)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def speed():
    torch.set_num_threads(1)
    delta, algorithm = torch.randn(25_000_000), fedloom.Algorithm()
    algorithm.uploads = lambda: {"parameters": fedloom.Upload(len(delta))}
    print("| Compression | Encode | Encode with error feedback | Decode |")
    for name in ("int8", "int4", "topk"):
        jobs = (Job(task="any", rounds=1, compression={"name": name, "error_feedback": on}) for on in (False, True))
        codecs = [Plan(job, algorithm, None).transforms[0] for job in jobs]
        seconds = [median_seconds(codec.encode, {"parameters": delta}, Sender("a", 1, {}, {})) for codec in codecs]
        seconds.append(median_seconds(codecs[0].unpack, codecs[0].pack(delta, 0), len(delta)))
        print(f"| `{name}` |", " | ".join(f"{value:.2f} s" for value in seconds), "|", flush=True)


def over_links(name, overrides):
    with tempfile.TemporaryDirectory() as folder:
        before = sum(lab.interface_bytes("head"))
        lines = lab.run([JOB, *overrides, f"rounds={ROUNDS}", "eval.every=0"], Path(folder, "run"), [[]] * SITES)
    seconds = statistics.median(line["seconds"] for line in lines if line["round"] > 1)
    training = statistics.median(line["time"]["training"] for line in lines if line["round"] > 1)
    tensors = sum(line.get("bytes_up", 0) + line.get("bytes_down", 0) for line in lines)
    counted = sum(lab.interface_bytes("head")) - before
    return f"| {name} | {seconds:.2f} s | {training:.2f} s | {tensors / 1e6:.2f} MB | {counted / 1e6:.2f} MB |"


def links(overrides):
    with lab.up(SITES):
        for host in ("head", *(f"node{site}" for site in range(1, SITES + 1))):
            subprocess.run(lab.hosts("shape", host, RATE), check=True)
        rows = [over_links("fp32", overrides), over_links("int4 both ways", [*overrides, INT4])]
    print("| | A round after the first | Its training | Tensors | On the master's interface |", *rows, sep="\n")


def long(transport, megabits=1000):
    with long_link.up(int(megabits) * 1e6, round_trip=0.1), tempfile.TemporaryDirectory() as folder:
        keys = ["task.clients=1", "cluster.workers=1", f"cluster.transport={transport}", f"rounds={ROUNDS}"]
        job = [CONTENDERS / "ballast.yaml", *keys, "cluster.device=cpu", f"out={folder}/run"]
        address = f"{long_link.ADDRESSES['master']}:5000"
        environment = os.environ | {"FEDLOOM_TOKEN": os.urandom(16).hex(), "PYTHONPATH": str(CONTENDERS)}
        processes = [
            subprocess.Popen(
                long_link.on(host, sys.executable, "-m", "fedloom", host, *job, flag, address), env=environment
            )
            for host, flag in (("master", "--listen"), ("worker", "--master"))
        ]
        if {process.wait() for process in processes} != {0}:
            sys.exit("The master or the worker has failed.")
        lines = [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()]
    lines = [line for line in lines if line["round"] > 1]
    seconds = statistics.median(line["seconds"] for line in lines)
    rate = 8e-6 * (lines[0]["bytes_down"] + lines[0]["bytes_up"]) / seconds
    print(f"| `{transport}` | {seconds:.2f} s | {rate:.0f} Mbit/s |")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed"]:
            speed()
        case ["links", text, *overrides]:
            links([f"task.data={Path(text).resolve()}", *overrides])
        case ["long", transport, *megabits]:
            long(transport, *megabits)
        case _:
            sys.exit(__doc__)
