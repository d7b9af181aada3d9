"""Memory, threads and open files of a master and a worker, over many rounds and restarts.

    python benchmarks/soak.py [--transport gloo] [--rounds 2000] [--restarts 100] [--master-restarts 20]

One worker lives throughout and is measured. The other is killed at random moments, and at last the master is.
A count of 0 skips its stage. Needs the `dev` extra. Exits with 1 if anything grows.
"""

import argparse
import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.faults import Rig
from support.jobs import FRAGILE, merged
from support.processes import Launcher

JOB = merged(
    FRAGILE,
    {
        "task": {"hidden": 7000},
        "rounds": 10**6,
        "clients_per_round": 2,
        "algorithm": "scaffold",
        "client": {"optimizer": {"name": "sgd", "lr": 1e-4}, "steps": 1},
        "server": {"optimizer": {"name": "adam", "lr": 1e-4}},
        "eval": {"every": 100, "batch_size": 64},
        "cluster": {"group_size": 1},
    },
)
#: The growth that counts as flat, in MB, threads and files. gRPC sizes its own pool of threads.
SLACK = (16, 3, 2)


def usage(process):
    """The least of several readings, which leaves out what is in use for a moment."""
    watched, readings = psutil.Process(process.pid), []
    for _ in range(10):
        memory = watched.memory_info()
        readings.append((round((memory.rss - memory.shared) / 1e6), watched.num_threads(), watched.num_fds()))
        time.sleep(0.03)
    return [min(column) for column in zip(*readings, strict=True)]


class Soak:
    def __init__(self, rig):
        self.rig, self.draw = rig, random.Random(0)
        self.master, self.worker, self.victim = rig.master(), rig.worker(), rig.worker()

    def rounds_done(self):
        metrics = self.rig.out / "metrics.jsonl"
        return metrics.read_bytes().count(b"\n") if metrics.exists() else 0

    def train(self, rounds):
        goal = self.rounds_done() + rounds
        while (done := self.rounds_done()) < goal:
            self.master.until(lambda done=done: time.sleep(0.1) or self.rounds_done() > done)

    def restart_worker(self, times):
        for _ in range(times):
            time.sleep(self.draw.uniform(0, 0.1))
            self.victim.kill()
            self.victim = self.rig.worker()
            self.master.until(f":{self.victim.pid} joined")

    def restart_master(self, times):
        for _ in range(times):
            time.sleep(self.draw.uniform(0, 0.1))
            self.master.signal(signal.SIGKILL)
            self.master.wait(None)
            self.master = self.rig.master()
            self.master.until(f":{self.worker.pid} joined")

    def stage(self, name, step, count, sides):
        """Print usage after the first tenth of `count`, half of it, and all. False if it grew."""
        if not count:
            return True
        readings = []
        for part in (count // 10, count // 2 - count // 10, count - count // 2):
            step(part)
            readings.append({side: usage(getattr(self, side)) for side in sides})
        flat = True
        for side in sides:
            columns = list(zip(*(reading[side] for reading in readings), strict=True))
            cells = [" → ".join(map(str, column)) for column in columns]
            print(f"| {count:,} {name} | {side} | {' | '.join(cells)} |", flush=True)
            flat &= all(column[-1] - column[0] <= slack for column, slack in zip(columns, SLACK, strict=True))
        return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--transport", default="gloo")
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--restarts", type=int, default=100)
    parser.add_argument("--master-restarts", type=int, default=20)
    given = parser.parse_args()
    print("| Over | Process | Private memory, MB | Threads | Open files |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Launcher(folder)) as cli:
        soak = Soak(Rig(cli, JOB, troubled=False, cluster={"transport": given.transport}))
        flat = [
            soak.stage("rounds", soak.train, given.rounds, ["master", "worker"]),
            soak.stage("worker restarts", soak.restart_worker, given.restarts, ["master", "worker"]),
            soak.stage("master restarts", soak.restart_master, given.master_restarts, ["worker"]),
        ]
    sys.exit(0 if all(flat) else "something grew")


if __name__ == "__main__":
    main()
