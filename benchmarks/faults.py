"""Random faults at random moments, and the time that a killed worker costs.

    python benchmarks/faults.py random [--faults 200] [--seed 0]
    python benchmarks/faults.py cost [--kills 10]

Needs the `dev` extra. Exits with 1 on a hang, a failed run or a changed bit.
"""

import argparse
import contextlib
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from fedloom.errors import FedloomError
from fedloom.launch.status import ask_master
from support.faults import STATEFUL, Rig
from support.jobs import bits, lines, merged, results
from support.processes import Launcher, wait_until

HEARTBEAT = 2
JOB = merged(
    STATEFUL,
    {
        "task": {"hidden": 7000},
        "rounds": 30,
        "clients_per_round": 3,
        "eval": {"every": 5, "batch_size": 64},
        "cluster": {"heartbeat_timeout": HEARTBEAT},
    },
)
#: How often each signal is drawn. A stopped process goes on after up to one and a half heartbeat timeouts.
SIGNALS = {signal.SIGKILL: 3, signal.SIGSTOP: 2, signal.SIGTERM: 1}


@contextlib.contextmanager
def new_rig(**changes):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Launcher(folder)) as cli:
        yield Rig(cli, JOB, troubled=False, **changes)


def phase_of(rig, victim, master):
    """What the master says just before the fault."""
    try:
        status = ask_master(rig.address, None)
    except FedloomError:
        return "starting" if victim is master else "joining"
    workers = {worker["pid"]: worker["phase"] for worker in status["workers"]}
    return status["phase"] if victim is master else workers.get(victim.pid, "joining")


def disturb(rig, draw, limit):
    """Run the job to its end under at most `limit` faults, and give them."""
    processes, faults = [rig.master(), rig.worker(), rig.worker()], []

    def has_ended():
        return processes[0].poll() is not None

    while len(faults) < limit and not has_ended():
        if draw.random() < 0.75:  # the others strike during the recovery from the last
            done = len(lines(rig.out))
            wait_until(lambda done=done: len(lines(rig.out)) > done or has_ended(), lambda: processes[0].output)
        time.sleep(draw.uniform(0, 0.3))
        place, (number,) = draw.randrange(3), draw.choices(list(SIGNALS), SIGNALS.values())
        victim, phase = processes[place], phase_of(rig, processes[place], processes[0])
        if has_ended() or len(lines(rig.out)) > JOB["rounds"]:
            break
        victim.signal(number)
        faults.append(("worker" if place else "master", number.name, phase))
        print(f"  {number.name} to a {faults[-1][0]} while {phase}, after round {len(lines(rig.out)) - 1}", flush=True)
        if number == signal.SIGSTOP:
            time.sleep(draw.uniform(0, 1.5 * HEARTBEAT))
            victim.signal(signal.SIGCONT)
        else:
            said = victim.wait(None)
            assert victim.poll() in (0, 75, -number), said
            processes[place] = rig.worker() if place else rig.master()
    processes[0].wait(0)
    return faults


def random_faults(count, seed):
    with new_rig() as rig:
        rig.run("cluster.workers=0").wait(0)
        expected = bits(rig.out), results(rig.out)
    draw, faults, runs, began = random.Random(seed), [], 0, time.monotonic()
    for transport in itertools.cycle(["gloo", "grpc", "rpc"]):
        if len(faults) == count:
            break
        with new_rig(cluster={"transport": transport}) as rig:
            faults += disturb(rig, draw, count - len(faults))
            if (bits(rig.out), results(rig.out)) != expected:
                sys.exit(f"the {transport} run differs from the undisturbed one")
        runs += 1
        print(f"{transport}: the same bits and metrics; {len(faults)} faults so far", flush=True)
    print(f"\n{count} faults in {runs} runs and {time.monotonic() - began:.0f} s: no hang, no changed bit")
    for columns in ((0, 1), (0, 2)):
        tally = Counter(" ".join(fault[column] for column in columns) for fault in faults)
        print(", ".join(f"{kind}: {times}" for kind, times in sorted(tally.items())))


def kill_once(rig, run):
    """Seconds until the master knew, and seconds that the run fell behind."""

    def after_rounds(count):
        goal = len(lines(rig.out)) + count
        run.until(lambda: len(lines(rig.out)) >= goal)
        return [line["seconds"] for line in lines(rig.out)]

    before = after_rounds(10)
    lost, joined = run.output.count("lost worker"), run.output.count("joined")
    next(process for process in run.descendants() if process.ppid() != run.pid).kill()
    killed_at = time.monotonic()
    run.until(lambda: run.output.count("lost worker") > lost)
    noticed = time.monotonic() - killed_at
    run.until(lambda: run.output.count("joined") > joined)
    since = after_rounds(10)[len(before) :]
    return noticed, sum(since) - len(since) * statistics.median(before[-10:])


def cost(kills):
    print("| Transport | Workers | Round | Noticed after | Run delayed by |\n|---|---|---|---|---|")
    for transport, workers in itertools.product(["gloo", "grpc"], [1, 2]):
        cluster = {"transport": transport, "workers": workers, "heartbeat_timeout": 30}
        with new_rig(rounds=10**6, eval={"every": 0}, checkpoint={"every": None}, cluster=cluster) as rig:
            run = rig.run(cold=True)
            noticed, delay = map(statistics.median, zip(*(kill_once(rig, run) for _ in range(kills)), strict=True))
            usual = statistics.median(line["seconds"] for line in lines(rig.out))
        print(f"| {transport} | {workers} | {usual:.3f} s | {noticed:.2f} s | {delay:.2f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["random", "cost"])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=10)
    given = parser.parse_args()
    if given.what == "random":
        random_faults(given.faults, given.seed)
    else:
        cost(given.kills)
