"""Random faults at random moments, and the time that a killed worker costs.

    python benchmarks/faults.py random [--faults 200] [--seed 0] [--only JOB...]
    python benchmarks/faults.py cost [--kills 10]

The random faults are spread evenly over jobs that use different features, each of which is also run undisturbed.
Needs the `dev` extra. Exits with 1 on a hang, a failed run or a changed bit.
"""

import argparse
import contextlib
import itertools
import math
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import tiny_federation

from fedloom.errors import FedloomError
from fedloom.launch.status import ask_master
from support.faults import STATEFUL, Rig
from support.jobs import TASKS, bits, lines, merged, results, write_job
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
#: For features that refuse BatchNorm, random inputs or SCAFFOLD.
PLAIN_JOB = JOB | {
    "task": {"name": f"{TASKS}:Plain", "sizes": [5, 9, 4, 12, 7, 8, 6, 10], "hidden": 7000},
    "algorithm": "fedavg",
    "client": {"optimizer": {"name": "sgd", "lr": 0.01}, "batch_size": 4},
}
LOCKSTEP_JOB = merged(PLAIN_JOB, {"clients_per_round": 6, "client": {"lockstep": True}, "cluster": {"group_size": 3}})
JOBS = {
    "scaffold": JOB,
    "secure": merged(
        JOB,
        {
            "task": {"clients": 2, "first": "{worker}"},
            "clients_per_round": 4,
            "server": {"aggregate": "secure"},
            "cluster": {"workers": 3},
        },
    ),
    "lockstep": LOCKSTEP_JOB | {"algorithm": "scaffold"},
    "lockstep-median": merged(LOCKSTEP_JOB, {"server": {"aggregate": "median"}}),
    "buffered": PLAIN_JOB
    | {
        "clients_per_round": 1.0,
        "asynchronous": {"buffer": 3, "concurrency": 5},
        "simulate": {"seconds": {"name": "lognormal"}, "dropout": 0.1},
    },
    "dp-sgd": PLAIN_JOB | {"privacy": {"unit": "example", "clip": 0.5, "noise": 0.7, "delta": 1e-5}},
    "error-feedback": PLAIN_JOB | {"compression": {"name": "int4", "error_feedback": True, "download": True}},
    "subtrees": merged(
        JOB, {"task": {"clients": 44, "hidden": 700}, "clients_per_round": 40, "cluster": {"group_size": None}}
    ),
    "relay": merged(JOB, {"clients_per_round": 5, "cluster": {"workers": 4, "relay": True}}),
    "journals": merged(LOCKSTEP_JOB, {"algorithm": "scaffold", "client": {"state_at": "site"}}),
    "streamed-step": merged(
        PLAIN_JOB, {"task": {"sizes": [2, 3, 1, 2], "hidden": 400_000}, "rounds": 12, "cluster": {"relay": True}}
    ),
    "federation": {
        "task": tiny_federation.TASK,
        "rounds": 150,
        "algorithm": "scaffold",
        "server": {"aggregate": "mean"},
        "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 16},
        "eval": {"every": 5},
        "checkpoint": {"every": 1},
        "cluster": {"workers": len(tiny_federation.SITES), "heartbeat_timeout": HEARTBEAT},
    },
}
#: In these jobs, the workers decide which subtrees they add up, or a secure sum's steps are sent again.
BYTES_UP_VARY = {"subtrees", "secure", "relay", "streamed-step"}
TRANSPORTS = ["gloo", "grpc", "rpc"]
#: How often each signal is drawn. A stopped process goes on after up to one and a half heartbeat timeouts.
SIGNALS = {signal.SIGKILL: 3, signal.SIGSTOP: 2, signal.SIGTERM: 1}


@contextlib.contextmanager
def new_launcher():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Launcher(folder)) as cli:
        yield cli


@contextlib.contextmanager
def new_rig(**changes):
    with new_launcher() as cli:
        yield Rig(cli, JOB, troubled=False, **changes)


class Cluster:
    """A master and its workers. They are replicas of one site, unless the job has a site for each."""

    def __init__(self, cli, job, transport):
        settings = {"transport": transport}
        if "privacy" in job:
            settings["site_dir"] = str(site_with_known_secret(cli.folder / "site"))
        self._rig = Rig(cli, job, troubled=False, cluster=settings)
        self._rig.env["FEDLOOM_STATE"] = str(cli.folder / "state")  # no run may find another's records
        self.out = self._rig.out
        self.workers = job["cluster"].get("workers", 2)
        self._is_one_site = "first" not in job["task"]

    def master(self):
        return self._rig.master()

    def worker(self, index):
        return self._rig.worker("--index", index)

    def run_undisturbed(self):
        overrides = ["cluster.workers=0"] if self._is_one_site else []
        self._rig.run(*overrides).wait(0)

    def phase_of(self, victim, is_master):
        """What the master says just before the fault."""
        try:
            status = ask_master(self._rig.address, None)
        except FedloomError:
            return "starting" if is_master else "joining"
        workers = {worker["pid"]: worker["phase"] for worker in status["workers"]}
        return status["phase"] if is_master else workers.get(victim.pid, "joining")


class Federation:
    """A master and three sites with certificates. A worker here is a site's `fedloom site serve`."""

    workers = len(tiny_federation.SITES)

    def __init__(self, cli, job):
        tiny_federation.enrol(cli.folder)
        self._cli = cli
        self._job = write_job(cli.folder, job)
        self.out = cli.folder / "run"

    def master(self):
        return self._cli.start("master", self._job, "--federation", self._cli.folder / "fed")

    def worker(self, index):
        return self._cli.start("site", "serve", self._cli.folder / list(tiny_federation.SITES)[index])

    def run_undisturbed(self):
        for index in range(self.workers):
            self.worker(index)
        self.master().wait(0)

    def phase_of(self, victim, is_master):
        return "in a federation"


def site_with_known_secret(folder):
    """DP-SGD's noise follows from its site's secret, so two runs with one secret have the same bits."""
    (folder / "privacy").mkdir(parents=True)
    (folder / "privacy" / "secret").write_bytes(bytes(range(32)))
    (folder / "privacy" / "ledger").touch()
    return folder


@contextlib.contextmanager
def parties_for(name, transport):
    with new_launcher() as cli:
        yield Federation(cli, JOBS[name]) if name == "federation" else Cluster(cli, JOBS[name], transport)


def outcome(name, out):
    """All that no fault may change."""
    metrics = results(out)
    if name in BYTES_UP_VARY:
        metrics = [line | {"bytes_up": None} for line in metrics]
    return bits(out), metrics


def rounds_done(out):
    return max((line["round"] for line in lines(out)), default=-1)


def disturb(parties, rounds, draw, limit):
    """Run the job to its end under at most `limit` faults, and give them."""
    starters = [parties.master, *(partial(parties.worker, index) for index in range(parties.workers))]
    processes = [start() for start in starters]
    faults = []

    def has_ended():
        return processes[0].poll() is not None

    def wait_for_a_round():
        done = rounds_done(parties.out)
        wait_until(lambda: rounds_done(parties.out) > done or has_ended(), lambda: processes[0].output)

    while len(faults) < limit and not has_ended():
        if draw.random() < 0.75:  # the others strike during the recovery from the last
            wait_for_a_round()
        time.sleep(draw.uniform(0, 0.3))
        place = draw.randrange(len(processes))
        [number] = draw.choices(list(SIGNALS), SIGNALS.values())
        victim = processes[place]
        role = "worker" if place else "master"
        phase = parties.phase_of(victim, is_master=place == 0)
        if has_ended() or rounds_done(parties.out) >= rounds:
            break
        victim.signal(number)
        faults.append((role, number.name, phase))
        print(f"  {number.name} to a {role} while {phase}, after round {rounds_done(parties.out)}", flush=True)
        if number == signal.SIGSTOP:
            time.sleep(draw.uniform(0, 1.5 * HEARTBEAT))
            victim.signal(signal.SIGCONT)
        else:
            said = victim.wait(None)
            assert victim.poll() in (0, 75, -number), said
            processes[place] = starters[place]()
    processes[0].wait(0)
    return faults


def faults_in_job(name, count, draw, transports):
    """Run one job as often as it takes to meet so many faults. Gives them, and the number of runs."""
    with parties_for(name, "gloo") as parties:
        parties.run_undisturbed()
        expected_bits, expected_metrics = outcome(name, parties.out)
    faults = []
    runs = 0
    while len(faults) < count:
        transport = "grpc" if name == "federation" else next(transports)
        with parties_for(name, transport) as parties:
            faults += disturb(parties, JOBS[name]["rounds"], draw, count - len(faults))
            found_bits, found_metrics = outcome(name, parties.out)
        if found_bits != expected_bits:
            sys.exit(f"{name} over {transport} ends with another model than the undisturbed run")
        for found, expected in itertools.zip_longest(found_metrics, expected_metrics):
            if found != expected:
                sys.exit(f"{name} over {transport} has the metrics\n{found}\nand the undisturbed run\n{expected}")
        runs += 1
        print(f"{name} over {transport}: the same bits and metrics, after {len(faults)} of {count} faults", flush=True)
    return faults, runs


def random_faults(count, seed, names):
    draw = random.Random(seed)
    transports = itertools.cycle(TRANSPORTS)
    faults = []
    runs = 0
    began = time.monotonic()
    for index, name in enumerate(names):
        share = math.ceil((count - len(faults)) / (len(names) - index))
        its_faults, its_runs = faults_in_job(name, share, draw, transports)
        faults += its_faults
        runs += its_runs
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
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS), metavar="JOB")
    parser.add_argument("--kills", type=int, default=10)
    given = parser.parse_args()
    if given.what == "random":
        random_faults(given.faults, given.seed, given.only)
    else:
        cost(given.kills)
