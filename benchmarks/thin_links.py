"""What compression costs and saves: its speed, DiLoCo's bytes and loss, and a round over 20 Mbit/s links.

    python benchmarks/thin_links.py speed
    python benchmarks/thin_links.py loss tinyshakespeare.txt [key=value ...]
    FEDLOOM_LAB=FOLDER python benchmarks/thin_links.py links tinyshakespeare.txt [key=value ...]

The job is examples/diloco.yaml, with these overrides. FOLDER holds the `hosts` script, which makes test hosts in
network namespaces.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import fedloom
from fedloom.aggregation.combination import build_pipeline
from fedloom.aggregation.compression import Codec
from fedloom.config.job import Job
from fedloom.config.jobfile import load_job

JOB = Path(__file__).resolve().parents[1] / "examples" / "diloco.yaml"
INT4 = "compression={name: int4, error_feedback: true, download: true}"
SITES, RATE, ROUNDS = 4, "20mbit", 5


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
        codecs = [build_pipeline(job, algorithm, None).stage(Codec) for job in jobs]
        seconds = [median_seconds(codec.encode, {"parameters": delta}, 0) for codec in codecs]
        seconds.append(median_seconds(codecs[0].unpack, codecs[0].pack(delta, 0), len(delta)))
        print(f"| `{name}` |", " | ".join(f"{value:.2f} s" for value in seconds), "|", flush=True)


def history(overrides):
    with tempfile.TemporaryDirectory() as folder:
        return fedloom.run(JOB, [*overrides, "cluster.workers=0", "eval.every=1000000", f"out={folder}/run"]).history


def loss(overrides):
    """Every run trains on as many tokens. Bytes are counted as if each client had a link of its own."""
    job = load_job(JOB, overrides).job
    steps, averaging = job.rounds * job.client.steps, "server.optimizer={name: sgd}"
    runs = {
        "DiLoCo, fp32": [],
        "DiLoCo, int4 both ways": [INT4],
        "Pooled": ["task.partition.clients=1", f"client.batch_size={SITES * job.client.batch_size}", averaging],
    }
    for name, changes in runs.items():
        lines = history([*overrides, *changes])
        moved = sum(line["client_bytes_up"] + line["client_bytes_down"] for line in lines) * (name != "Pooled")
        print(f"| {name} | {moved / 1e6:,.1f} MB | {lines[-1]['test']['loss']:.4f} |", flush=True)
    line = history([*overrides, "client.steps=1", "rounds=1", averaging])[-1]  # each such round moves the same
    moved = steps * (line["client_bytes_up"] + line["client_bytes_down"])
    print(f"| Averaging after every step | {moved / 1e6:,.1f} MB | |")


def hosts(*arguments):
    script = Path(os.environ["FEDLOOM_LAB"]).resolve() / "hosts"
    return ["env", f"LAB_NAME=thin{os.getpid()}", script, *map(str, arguments)]


def masters_bytes():
    """Received and sent on the master's interface, with all headers."""
    table = subprocess.check_output(hosts("run", "head", "cat", "/proc/net/dev"), text=True)
    counters = next(row for row in table.splitlines() if "eth0:" in row).partition(":")[2].split()
    return int(counters[0]) + int(counters[8])


def over_links(name, overrides):
    with tempfile.TemporaryDirectory() as folder:
        command, before = [sys.executable, "-m", "fedloom"], masters_bytes()
        job = [JOB, *overrides, f"rounds={ROUNDS}", f"cluster.workers={SITES}", "eval.every=0", f"out={folder}/run"]
        processes = [subprocess.Popen(hosts("run", "head", *command, "master", *job, "--listen", "0.0.0.0:5000"))]
        for site in range(1, SITES + 1):
            worker = hosts("run", f"node{site}", *command, "worker", *job, "--master", "head:5000")
            processes.append(subprocess.Popen(worker))
        if any(process.wait() for process in processes):
            sys.exit("the run failed")
        lines = [json.loads(line) for line in Path(folder, "run", "metrics.jsonl").read_text().splitlines()]
    seconds = statistics.median(line["seconds"] for line in lines[1:])
    tensors = sum(line["bytes_up"] + line["bytes_down"] for line in lines)
    print(f"| {name} | {seconds:.2f} s | {tensors / 1e6:.2f} MB | {(masters_bytes() - before) / 1e6:.2f} MB |")


def links(overrides):
    os.environ["FEDLOOM_TOKEN"] = os.urandom(16).hex()
    try:
        subprocess.run(hosts("up", SITES), check=True)
        for host in ("head", *(f"node{site}" for site in range(1, SITES + 1))):
            subprocess.run(hosts("shape", host, RATE), check=True)
        print("| | A round after the first | Tensors | On the master's interface |", flush=True)
        over_links("fp32", overrides)
        over_links("int4 both ways", [*overrides, INT4])
    finally:
        subprocess.run(hosts("down"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["speed"]:
            speed()
        case ["loss" | "links" as part, text, *overrides]:
            (loss if part == "loss" else links)([f"task.data={Path(text).resolve()}", *overrides])
        case _:
            sys.exit(__doc__)
