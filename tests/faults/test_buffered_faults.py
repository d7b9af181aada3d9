"""Buffered rounds with real processes that die, hang, come late or are retired."""

import json
import signal

from support.faults import Rig
from support.jobs import FRAGILE, bits, lines, merged, results

#: Each client keeps its optimizer and a layer at the site.
BUFFERED = merged(
    FRAGILE,
    {
        "rounds": 16,
        "clients_per_round": 7,
        "asynchronous": {"buffer": 3},
        "client": {"state": "keep", "local": "5.*"},
        "cluster": {"group_size": None},
    },
)


def arrivals(run):
    return [json.loads(line) for line in (run / "arrivals.jsonl").read_text().split("\n")[:-1]]


def test_a_simulated_run_keeps_its_bits_through_crashes(cli, train):
    rig = Rig(cli, BUFFERED, simulate={"dropout": 0.1}, checkpoint={"every": 2})
    faults = [(3, "training"), (6, "summing"), (9, "committing"), (12, "checkpointing")]
    for round, phase in faults:
        rig.plan("SIGKILL", phase, round=round)
    workers = [rig.worker(), rig.worker()]
    for _ in faults[1:]:
        rig.master().wait(-signal.SIGKILL)
    rig.master().wait(0)
    assert len(rig.hits()) == len(faults) and -signal.SIGKILL in [worker.poll() for worker in workers]
    rig.assert_undisturbed(train)


def test_a_crash_loses_no_step_and_uses_no_delta_twice(cli, train):
    rig = Rig(cli, BUFFERED, checkpoint={"every": 100})
    rig.plan("SIGKILL", "recording", round=9)
    rig.worker(), rig.worker()
    rig.master().wait(-signal.SIGKILL)
    written, recorded = arrivals(rig.out), results(rig.out)
    assert (len(written), len(recorded)) == (9, 9)
    assert "after round 1\n" in rig.master().wait(0)
    assert arrivals(rig.out)[:9] == written and results(rig.out)[:9] == recorded
    deltas = [delta for round in arrivals(rig.out) for delta in round["arrived"].items()]
    assert len(set(deltas)) == len(deltas) == 16 * 3
    rig.assert_undisturbed(train, asynchronous={"replay": str(rig.out)})


def test_a_site_that_hangs_holds_up_nobody_and_can_be_retired(cli, train):
    silos = {"task": {"clients": 2, "first": "{worker}"}, "clients_per_round": 1.0, "asynchronous": {"buffer": 2}}
    rig = Rig(cli, BUFFERED, **silos, rounds=100_000, eval={"every": 0}, round={"timeout": 1})
    rig.plan("pause", "training", round=3, client="c02", repeat=True)
    master = rig.master()
    rig.worker("--index", 0), rig.worker("--index", 1)
    master.until(lambda: any(line.get("left_out", {}).get("c02") == "no answer" for line in lines(rig.out)))
    cli("retire", rig.out, "c02")
    master.until(lambda: any("retired_clients" in line for line in lines(rig.out)[:-2]))
    master.signal(signal.SIGTERM)
    master.wait(75)
    left_out = {why for line in lines(rig.out) for why in line.get("left_out", {}).values()}
    assert left_out <= {"no answer", "retired"} and arrivals(rig.out)[-1]["arrived"].keys() == {"c00", "c01"}

    # One worker that holds all four clients repeats it, the retirement included.
    done = lines(rig.out)[-1]["round"]
    rig.master(f"rounds={max(done, len(arrivals(rig.out)))}", "round.timeout=null").wait(0)
    keys = {"asynchronous": {"replay": str(rig.out)}, "task": {"clients": 4, "first": 0}, "cluster": {"workers": 0}}
    replayed = train(merged(rig.plain, keys), rounds=lines(rig.out)[-1]["round"], round={"timeout": None})
    assert bits(replayed.out) == bits(rig.out)
