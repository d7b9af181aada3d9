"""A round over shaped links, with a host for each worker, beside gloo's own all-reduce of the same bytes.

    FEDLOOM_LAB=FOLDER python benchmarks/relay.py round WORKERS [key=value ...]
    FEDLOOM_LAB=FOLDER python benchmarks/relay.py all-reduce WORKERS
    FEDLOOM_LAB=FOLDER python benchmarks/relay.py capacity

Every host's link carries 100 Mbit/s each way. The model has 10 MB, and each worker trains one client for one step.
`capacity` instead measures the CPU time that a byte costs, and computes the transfers of 64 workers from that.
FOLDER holds the `hosts` script, which makes test hosts in network namespaces. Needs the `dev` extra.
"""

import contextlib
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import lab
import psutil
import torch
import torch.distributed as dist

from fedloom.transport.pieces import piece_bytes
from fedloom.transport.wire import Spec
from support.jobs import lines
from support.processes import HostPrefix, Launcher, enter_host

CONTENDERS = Path(__file__).resolve().parent / "speed" / "contenders"
PARAMETERS, RATE, ROUNDS = 2_500_000, "100mbit", 6
#: The part of an Ethernet frame that is not headers.
GOODPUT = 1448 / 1514


@contextlib.contextmanager
def hosts(workers, rate):
    nodes = [f"node{number}" for number in range(1, workers + 1)]
    with lab.up(workers), tempfile.TemporaryDirectory() as folder:
        for host in ("head", *nodes):
            subprocess.run(lab.hosts("shape", host, rate), check=True)
        yield nodes, Path(folder)


def report(name, workers, seconds):
    """The first round opens the links, and is left out."""
    seconds = seconds[1:]
    print(f"| {name} | {workers} | {statistics.median(seconds):.2f} s | {min(seconds):.2f} to {max(seconds):.2f} s |")


@contextlib.contextmanager
def running(nodes, folder, *overrides):
    """Gives the master and the workers, and then waits for the run's end."""
    keys = [f"task.clients={len(nodes)}", f"cluster.workers={len(nodes)}", f"rounds={ROUNDS}", "cluster.device=cpu"]
    keys.append("client.lockstep=false")  # or two workers would take all these tiny clients
    job = [CONTENDERS / "ballast.yaml", *keys, f"out={folder / 'run'}", *overrides]
    with contextlib.closing(Launcher(folder)) as launcher:

        def start(host, command, *options):
            return launcher.start(command, *job, *options, prefix=HostPrefix(lab.hosts("run", host)))

        master = start("head", "master", "--listen", "0.0.0.0:5000")
        yield master, [start(node, "worker", "--master", "head:5000") for node in nodes]
        print(master.wait(), file=sys.stderr)
    if any(len(line["memory"]) < len(nodes) for line in lines(folder / "run") if line["round"]):
        sys.exit("Not every worker has trained in every round.")


def time_rounds(workers, overrides):
    with hosts(workers, RATE) as (nodes, folder):
        with running(nodes, folder, f"task.parameters={PARAMETERS}", *overrides):
            pass
        seconds = [line["seconds"] for line in lines(folder / "run") if line["round"]]
    report(" ".join(["fedloom", *overrides]), workers, seconds)


def cpu_seconds_per_byte():
    """In a round, for the master and for the busiest of eight workers. More workers give neither more to do."""
    parameters, skipped, counted = 25_000_000, 2, 6
    with hosts(8, "off") as (nodes, folder):
        keys = f"task.parameters={parameters}", f"rounds={skipped + counted + 2}"
        with running(nodes, folder, *keys) as (master, workers):

            def spent_by(round):
                master.until(lambda: any(line["round"] >= round for line in lines(folder / "run")))
                return [sum(psutil.Process(process.pid).cpu_times()[:2]) for process in (master, *workers)]

            before = spent_by(skipped)
            after = spent_by(skipped + counted)
    of_master, *of_workers = (
        (end - start) / counted / (4 * parameters) for start, end in zip(before, after, strict=True)
    )
    return of_master, max(of_workers)


def seconds_on_links(size, workers, bytes_per_second):
    """The model once and two sums, and a piece's delay at each worker of the chain and at each level of the tree."""
    piece = piece_bytes({"model": Spec(torch.uint8, (int(size),))})
    hops = workers + 2 * 2 * math.ceil(math.log2(workers))
    return (3 * size + hops * piece) / (GOODPUT * bytes_per_second)


def capacity():
    of_master, of_worker = cpu_seconds_per_byte()
    print(
        f"For each GB, the master takes {of_master * 1e9:.1f} s of CPU, and the busiest worker {of_worker * 1e9:.1f} s."
    )
    print(f"For 12 workers at {RATE}, the formula gives {seconds_on_links(4 * PARAMETERS, 12, 100e6 / 8):.2f} s.")
    print("| Model | Links of 10 Gbit/s | Links of 100 Gbit/s | CPU of the master | CPU of the busiest worker |")
    for size in (1e9, 14e9):
        seconds = [
            *(seconds_on_links(size, 64, bits / 8) for bits in (10e9, 100e9)),
            of_master * size,
            of_worker * size,
        ]
        print(f"| {size / 1e9:.0f} GB |", " | ".join(f"{value:.1f} s" for value in seconds), "|")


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
    with hosts(workers, RATE) as (nodes, folder):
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
        case ["capacity"]:
            capacity()
        case _:
            sys.exit(__doc__)
