"""Seeded schedules of faults. Each run must end with the bits of one that was left alone."""

import os
import random
import re
import signal

import pytest

from support.faults import Rig
from support.processes import is_running, wait_until

WORKER_FAULTS = [(action, phase) for action in ("SIGKILL", "SIGSTOP") for phase in ("training", "uploading")]
MASTER_FAULTS = [("SIGKILL", phase) for phase in ("summing", "committing", "recording", "checkpointing")]
OTHER_FAULTS = [("SIGKILL", "downloading"), ("SIGKILL", "evaluating"), ("SIGTERM", "training"), ("SIGTERM", "summing")]


def plan(rig, faults, seed, apart=1):
    """One fault every `apart` rounds, from round 2."""
    for place, (action, phase) in enumerate(random.Random(seed).sample(faults, len(faults))):
        rig.plan(action, phase, round=2 + apart * place)


def assert_all_hit(rig, faults):
    for hit in rig.hits():
        print(f"{hit['action']} hit process {hit['pid']} while {hit['phase']} in round {hit['round']}")
    assert sorted((hit["action"], hit["phase"]) for hit in rig.hits()) == sorted(faults)


@pytest.mark.parametrize("seed, transport", list(enumerate(["gloo", "grpc", "rpc"])))
def test_master_and_workers_survive_a_schedule(cli, train, seed, transport):
    faults = WORKER_FAULTS + MASTER_FAULTS + OTHER_FAULTS
    rig = Rig(cli, rounds=3 * len(faults) + 2, cluster={"transport": transport})
    # Workers can be two rounds past the checkpoint that is being written, and faults must not collide.
    plan(rig, faults, seed, apart=3)
    workers, masters, thawed = [rig.worker(), rig.worker()], [rig.master()], set()

    def tend():
        if (code := masters[-1].poll()) is not None:
            assert code in (0, 75, -signal.SIGKILL), masters[-1].output
            if code == 0:
                return True
            masters.append(rig.master())
        hits = {hit["pid"]: hit for hit in rig.hits()}
        for place, worker in enumerate(workers):
            hit = hits.get(worker.pid, {})
            if hit.get("action") == "SIGSTOP":
                # Thawed once its work has gone to another, so that it comes back with a late answer.
                lost = rf"lost worker \S+:{worker.pid} while \w+ in round {hit['round']}\n"
                orphaned = f":{worker.pid} joined" not in masters[-1].output  # it froze under an earlier master
                if hit["name"] not in thawed and (orphaned or re.search(lost, masters[-1].output)):
                    thawed.add(hit["name"])
                    os.kill(worker.pid, signal.SIGCONT)
            elif hit and worker.poll() is not None:
                workers[place] = rig.worker()
        return False

    wait_until(tend, lambda: masters[-1].output)
    assert_all_hit(rig, faults)
    assert (len(masters), len(thawed)) == (6, 2)
    rig.assert_undisturbed(train)
    said = "".join(master.output for master in masters)
    assert "lost worker" in said and "while uploading" in said and "while training" in said
    assert "Traceback" not in said and "damaged" not in said
    for worker in workers:
        worker.wait(0)


@pytest.mark.parametrize("transport", ["gloo", "grpc"])
def test_fedloom_run_restarts_its_workers_and_leaves_no_orphan(cli, train, transport):
    rig = Rig(cli, rounds=7, cluster={"transport": transport, "workers": 1})
    plan(rig, WORKER_FAULTS, seed=3)
    pause = rig.plan("pause", "training", round=6)
    first = rig.run()
    first.until(lambda: rig.hits(pause))
    family = first.descendants()
    assert len(family) == 2
    first.signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, family)), "the orphans to end")

    assert "resuming" in rig.run().wait(0)
    assert_all_hit(rig, [*WORKER_FAULTS, ("pause", "training")])
    rig.assert_undisturbed(train)


def test_fedloom_run_survives_the_death_of_its_supervisor(cli, train):
    rig = Rig(cli)
    pause = rig.plan("pause", "training", round=2)
    run = rig.run()
    run.until(lambda: rig.hits(pause))
    family = run.descendants()
    next(process for process in family if process.ppid() == run.pid).kill()
    run.wait(0)
    assert not any(map(is_running, family))
    rig.assert_undisturbed(train)
