"""A round over shaped links, with a host for each worker, beside gloo's own all-reduce of the same bytes.

    FEDLOOM_LAB=FOLDER python benchmarks/relay.py round WORKERS [key=value ...]
    FEDLOOM_LAB=FOLDER python benchmarks/relay.py all-reduce WORKERS

Every host's link carries 100 Mbit/s each way. The model has 10 MB, and each worker trains one client for one step.
FOLDER holds the `hosts` script, which makes test hosts in network namespaces. Needs the `dev` extra.
"""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import lab
import torch
import torch.distributed as dist

from support.jobs import lines
from support.processes import HostPrefix, Launcher, enter_host

CONTENDERS = HERE / "speed" / "contenders"
PARAMETERS, RATE, ROUNDS = 2_500_000, "100mbit", 6


@contextlib.contextmanager
def shaped_hosts(workers):
    nodes = [f"node{number}" for number in range(1, workers + 1)]
    with lab.up(workers), tempfile.TemporaryDirectory() as folder:
        for host in ("head", *nodes):
            subprocess.run(lab.hosts("shape", host, RATE), check=True)
        yield nodes, Path(folder)


def report(name, workers, seconds):
    """The first round opens the links, and is left out."""
    seconds = seconds[1:]
    print(f"| {name} | {workers} | {statistics.median(seconds):.2f} s | {min(seconds):.2f} to {max(seconds):.2f} s |")


def time_rounds(workers, overrides):
    keys = [f"task.parameters={PARAMETERS}", f"task.clients={workers}", f"rounds={ROUNDS}", "cluster.device=cpu"]
    job = [CONTENDERS / "ballast.yaml", *keys, f"cluster.workers={workers}", *overrides]
    job.append("client.lockstep=false")  # or two workers would take all these tiny clients
    with shaped_hosts(workers) as (nodes, folder), contextlib.closing(Launcher(folder)) as launcher:

        def start(host, command, *options):
            prefix = HostPrefix(lab.hosts("run", host))
            return launcher.start(command, *job, f"out={folder / 'run'}", *options, prefix=prefix)

        master = start("head", "master", "--listen", "0.0.0.0:5000")
        for node in nodes:
            start(node, "worker", "--master", "head:5000")
        print(master.wait(), file=sys.stderr)
        rounds = [line for line in lines(folder / "run") if line["round"]]
    if any(len(line["memory"]) < workers for line in rounds):
        sys.exit("Not every worker has trained in every round.")
    seconds = [line["seconds"] for line in rounds]
    report(" ".join(["fedloom", *overrides]), workers, seconds)


def all_reduce(prefix, rank, workers, store):
    enter_host(prefix, os.environ)
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), world_size=workers, rank=rank)
    model = torch.zeros(PARAMETERS)
    seconds = []
    for _ in range(ROUNDS):
        dist.barrier()
        began = time.monotonic()
        dist.all_reduce(model)
        dist.barrier()
        seconds.append(time.monotonic() - began)
    if rank == 0:
        report("gloo's all-reduce", workers, seconds)
    dist.destroy_process_group()


def time_all_reduce(workers):
    with shaped_hosts(workers) as (nodes, folder):
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=all_reduce, args=(lab.hosts("run", node), rank, workers, folder / "store"))
            for rank, node in enumerate(nodes)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["round", workers, *overrides]:
            time_rounds(int(workers), overrides)
        case ["all-reduce", workers]:
            time_all_reduce(int(workers))
        case _:
            sys.exit(__doc__)
