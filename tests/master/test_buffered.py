"""Buffered rounds and the simulated clock: their maths, their bits, and what they refuse."""

import json
import random
import shutil

import pytest
import torch

import fedloom
from fedloom.config.job import Job
from fedloom.datasets.client_seconds import read_seconds
from fedloom.master.schedules.clock import Clock
from fedloom.model.seeding import derive
from fedloom.plan import Plan
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, results
from support.reference import assert_weights, gradient, setting

SIZES = (5, 9, 3, 12, 7, 4, 8)
SECONDS = {"c00": 1.0, "c01": 2.3, "c02": 3.7, "c03": 13.1, "c04": 1.9, "c05": 5.3, "c06": 0.7}
SEVEN = merged(PLAIN, {"task": {"sizes": SIZES}, "rounds": 12})
#: Every client has state of three kinds, and some are too stale or drop out.
SIMULATED = merged(
    FRAGILE,
    {
        "rounds": 8,
        "clients_per_round": 1.0,
        "client": {"state": "keep", "local": ["5.*"]},
        "cluster": {"group_size": None, "workers": 0},
        "compression": "int8",
        "asynchronous": {"buffer": 3, "concurrency": 7, "max_staleness": 3},
        "simulate": {"dropout": 0.2},
        "checkpoint": {"every": 2},
    },
)


@pytest.fixture
def measured(tmp_path):
    path = tmp_path / "seconds.csv"
    path.write_text("client,seconds\n" + "".join(f"{client},{seconds}\n" for client, seconds in SECONDS.items()))
    return {"seconds": str(path)}


def arrivals(run):
    return [json.loads(line) for line in (run / "arrivals.jsonl").read_text().splitlines()]


def fedbuff(rounds, buffer, concurrency, power, limit, momentum):
    """Each client trains at the moment when it begins. Only the draws are fedloom's."""
    model, x, data = setting(sizes=SIZES)
    ids, training, waiting, history = sorted(data), {}, {}, []
    now = begun = 0
    velocity = torch.zeros_like(x)
    while len(history) < rounds:
        while len(training) < concurrency and len(training) + len(waiting) < len(ids):
            draw = random.Random(derive(0, "trip", begun)).random
            client = next(c for c in iter(lambda: ids[int(draw() * len(ids))], None) if c not in training | waiting)  # noqa: B023
            training[client] = (now + SECONDS[client], begun, len(history), 0.1 * gradient(model, x, data[client]))
            begun += 1
        client = min(training, key=lambda c: training[c][:2])
        now, _, version, delta = training.pop(client)
        waiting[client] = (len(history) - version, delta)
        if len(waiting) == buffer:
            total = sum(len(data[c]) * (1 + age) ** -power * delta for c, (age, delta) in waiting.items())
            velocity = momentum * velocity + total / sum(len(data[c]) for c in waiting)
            x = x - velocity
            ages = [age for age, _ in waiting.values()]
            history.append((now, {"mean": sum(ages) / buffer, "max": max(ages)}))
            training, waiting = {c: trip for c, trip in training.items() if len(history) - trip[2] <= limit}, {}
    return x, history


@pytest.mark.parametrize(
    ("buffer", "concurrency", "power", "limit", "momentum"),
    [(2, 5, 0.5, None, 0), (1, 7, 1.0, None, 0), (3, 6, 0.5, 1, 0.9), (5, 2, 0, None, 0), (2, 4, 0.5, 0, 0)],
)
def test_it_matches_an_event_loop(train, measured, buffer, concurrency, power, limit, momentum):
    keys = {"buffer": buffer, "concurrency": concurrency, "staleness": power, "max_staleness": limit}
    run = train(SEVEN, asynchronous=keys, simulate=measured, server={"optimizer": {"momentum": momentum}})
    x, history = fedbuff(12, buffer, concurrency, power, 99 if limit is None else limit, momentum)
    assert_weights(run, x)
    assert [(line["simulated_seconds"], line["staleness"]) for line in run.history[1:]] == history
    reasons = {why for line in run.history for why in line.get("left_out", {}).values()}
    assert reasons == (set() if limit is None else {"too stale"})


@pytest.mark.parametrize("simulate", [None, {}])
def test_a_buffer_of_all_clients_is_fedavg_on_the_same_clock(train, simulate):
    job = merged(FRAGILE, {"clients_per_round": 1.0, "cluster": {"group_size": 1, "workers": 0}, "simulate": simulate})
    plain, buffered = train(job), train(job, asynchronous={"buffer": 14, "concurrency": 14})
    assert bits(buffered.out) == bits(plain.out)
    assert [line["staleness"] for line in buffered.history[1:]] == [{"mean": 0, "max": 0}] * 4
    differing = {"staleness": None, "bytes_up": None}  # a synchronous round uploads sums
    assert [line | differing for line in results(buffered.out)] == [line | differing for line in results(plain.out)]


def test_time_grows_with_steps_and_a_synchronous_round_waits_for_the_slowest(train, measured):
    alike = {"seconds": {"sigma": 0, "median": 0.5}}
    run = train(PLAIN, simulate=alike, client={"batch_size": 2, "accumulate": 2, "epochs": 3})
    assert [line["simulated_seconds"] for line in run.history] == [0, 4.5, 9]  # 12 examples: 3 × 3 steps
    assert bits(run.out) == bits(train(PLAIN, client={"batch_size": 2, "accumulate": 2, "epochs": 3}).out)
    assert train(SEVEN, rounds=1, simulate=measured).history[1]["simulated_seconds"] == 13.1


def test_a_table_of_seconds_may_come_from_a_spreadsheet(tmp_path):
    (tmp_path / "s.csv").write_text("\ufeffTimings\r\nSeconds;Client\r\n1,234;a\r\n\r\n2,5;b\r\n")
    assert read_seconds(tmp_path / "s.csv") == {"a": 1.234, "b": 2.5}


def test_a_table_of_seconds_that_is_missing_costs_no_earlier_run_and_starts_no_sweep(train, tmp_path):
    earlier = train(PLAIN)
    model = bits(earlier.out)
    job = PLAIN | {"simulate": {"seconds": {"name": "csv", "file": str(tmp_path / "misspelt.csv")}}}
    with pytest.raises(fedloom.InputError, match="misspelt"):
        fedloom.run(job | {"out": earlier.out}, overwrite=True)
    assert bits(earlier.out) == model
    with pytest.raises(fedloom.InputError, match="misspelt"):
        fedloom.sweep(job | {"out": tmp_path / "sweep"}, {"seed": [0, 1]})


def test_speeds_are_log_normal():
    job = Job(task="x", rounds=1, client={"steps": 3}, simulate={"seconds": {"sigma": 0.5, "median": 2}})
    clock = Clock(Plan(job, fedloom.Algorithm(), None), job.simulate, sizes=None)
    logs = torch.tensor([clock.play_client(f"c{at}", at)[0] / 6 for at in range(4000)]).log()
    assert abs(logs.mean()) < 0.03 and abs(logs.std() - 0.5) < 0.02
    assert clock.play_client("c1", 1) == clock.play_client("c1", 2)


def test_clients_drop_out_of_synchronous_rounds_and_the_clock_resumes(train):
    job = merged(SEVEN, {"simulate": {"dropout": 0.3}, "eval": {"per_client": True, "every": 5}})
    whole = train(job)
    assert results(train(job, out=train(job, rounds=5).out).out) == results(whole.out)
    model, x, data = setting(sizes=SIZES)
    for line in whole.history[1:]:
        stayed = line["per_client"]["train"].keys()
        assert line.get("left_out", {}) == dict.fromkeys(data.keys() - stayed, "dropped out")
        x = x - 0.1 * sum(len(data[c]) * gradient(model, x, data[c]) for c in stayed) / line["examples"]
    assert_weights(whole, x)
    assert 15 < sum(7 - line["clients"] for line in whole.history[1:]) < 35  # of 84


def test_a_simulated_run_has_the_same_bits_with_workers_and_from_any_checkpoint(train, tmp_path):
    whole = train(SIMULATED)
    assert {why for line in whole.history for why in line.get("left_out", {}).values()} == {"too stale", "dropped out"}
    assert "personal" in whole.history[-1]
    parts = train(SIMULATED, rounds=4, cluster={"workers": 2})
    train(SIMULATED, out=parts.out)
    assert bits(parts.out) == bits(whole.out) and results(parts.out) == results(whole.out)
    for lost in ("round-000008", "round-000006"):
        shutil.rmtree(parts.out / "checkpoints" / lost)
    train(SIMULATED, out=parts.out)
    assert bits(parts.out) == bits(whole.out) and results(parts.out) == results(whole.out)
    assert arrivals(parts.out) == arrivals(whole.out)


def test_max_staleness_bounds_the_versions_on_disk(train, measured):
    job = merged(SEVEN, {"rounds": 40, "simulate": measured, "checkpoint": {"keep": 1, "every": 40}})
    counts = [
        len(list((train(job, asynchronous=keys).out / "checkpoints" / "versions").iterdir()))
        for keys in ({"buffer": 1}, {"buffer": 1, "max_staleness": 1})
    ]
    assert counts[0] > 3 and counts[1] <= 2


def test_a_replay_repeats_real_arrivals(train):
    job = merged(SIMULATED, {"simulate": None, "asynchronous": {"max_staleness": 2}})
    real = train(job, cluster={"workers": 2})
    assert max(line["staleness"]["max"] for line in real.history[1:]) > 0
    again = merged(job, {"asynchronous": {"replay": real.out}})
    replayed = train(again, out=train(again, rounds=4).out)
    assert bits(replayed.out) == bits(real.out) and results(replayed.out) == results(real.out)

    with pytest.raises(fedloom.InputError, match=r"end, or are damaged, after round 8. Set rounds=8"):
        train(again, out=replayed.out, rounds=9)
    with pytest.raises(fedloom.InputError, match=r"round . of .* is not the one that this run has made"):
        train(again, out=train(job, seed=1, rounds=2).out, seed=1)
    with pytest.raises(fedloom.InputError, match=r"buffer is 2, but .* made with 3"):
        train(again, asynchronous={"buffer": 2})
    with pytest.raises(fedloom.InputError, match=r"needs the client 'c..', which no worker holds"):
        train(again, task={"clients": 8})
    with pytest.raises(fedloom.InputError, match="own folder"):
        fedloom.run(merged(again, {"out": real.out}), overwrite=True)
    assert len(lines(train(job, out=replayed.out, rounds=10).out)) == 11


def test_a_replay_needs_as_many_clients_at_work_under_either_key(train):
    job = merged(SEVEN, {"rounds": 3, "clients_per_round": 4, "asynchronous": {"buffer": 2}})
    first = train(job).out
    assert bits(train(job, clients_per_round=1.0, asynchronous={"replay": first, "concurrency": 4}).out) == bits(first)
    with pytest.raises(fedloom.InputError, match=r"clients_per_round is 3, but .* made with 4"):
        train(job, clients_per_round=3, asynchronous={"replay": first})


def test_a_run_in_which_nobody_answers_fails(train, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import threading\nfrom support.tasks import Plain\n\n"
        "class Stuck(Plain):\n    def loss(self, output, target):\n        threading.Event().wait()\n"
    )
    keys = {"asynchronous": {"buffer": 2}, "round": {"timeout": 0.3}, "eval": {"every": 0}, "cluster": {"workers": 1}}
    with pytest.raises(fedloom.FedloomError, match="13 clients in a row have not answered"):
        train(PLAIN, task={"name": f"{tmp_path}/stuck.py:Stuck"}, **keys)


def test_a_time_limit_is_said_to_count_real_seconds(train, caplog):
    run = train(PLAIN, simulate={"seconds": {"median": 1000}}, round={"timeout": 300})
    assert "round.timeout counts real seconds" in caplog.text and "left_out" not in run.history[-1]


def test_damage_is_named_unless_it_lies_after_the_checkpoint(train):
    job = merged(SEVEN, {"asynchronous": {"buffer": 2}, "simulate": {}})
    out = train(job, rounds=5).out
    path = out / "arrivals.jsonl"
    text = path.read_text()
    path.write_text(text.replace("c0", "c1", 1))
    with pytest.raises(fedloom.InputError, match="damaged at round 1"):
        train(job, out=out)
    path.write_text(text + '{"round": 6, "arri')
    files = {version: version.read_bytes() for version in (out / "checkpoints" / "versions").iterdir()}
    for version, content in files.items():
        version.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(fedloom.InputError, match=r"missing or damaged in .*versions"):
        train(job, out=out)
    for version, content in files.items():
        version.write_bytes(content)
    whole = train(job).out
    assert bits(train(job, out=out).out) == bits(whole) and arrivals(out) == arrivals(whole)


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "fedprox", "server": {"optimizer": "fedadam", "weighting": "uniform"}},
        {"algorithm": "fednova"},
        {"algorithm": "ditto"},
        {"client": {"state": "average", "optimizer": "adam", "steps": 2}},
        {"server": {"aggregate": "median", "clip": 0.01}},
        {"server": {"aggregate": {"name": "krum", "bad_clients": 0}}},
    ],
)
def test_it_combines(train, changes):
    job = merged(merged(SEVEN, {"rounds": 3, "cluster": {"group_size": 1}}), changes)
    assert bits(train(job, asynchronous={"buffer": 7}).out) == bits(train(job).out)
    stale = [train(job, asynchronous={"buffer": 3, "staleness": power}) for power in (0, 1)]
    assert stale[0].history[-1]["staleness"]["max"] and bits(stale[0].out) != bits(stale[1].out)


def test_it_stops_at_a_target_and_reports_an_empty_client(train):
    keys = {"asynchronous": {"buffer": 2}, "eval": {"every": 1}, "stop": {"target": 0.6}, "rounds": 200}
    run = train(PLAIN, task={"sizes": (5, 0, 9, 12)}, **keys)
    assert run.summary["reason"] == "target" and any(line.get("empty") == ["c01"] for line in run.history)


class Choosy(fedloom.Algorithm):
    def select(self, server, count):
        return server.clients[:count]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"privacy": {"clip": 1, "noise": 1, "delta": 1e-5}}, "asynchronous cannot work with client-level privacy"),
        ({"algorithm": "scaffold"}, "asynchronous cannot work with scaffold"),
        ({"algorithm": "feddyn"}, "asynchronous cannot work with feddyn"),
        ({"algorithm": Choosy}, r"select\(\) of Choosy"),
        ({"algorithm": "fedkseed"}, "asynchronous.staleness above 0 acts on deltas"),
        ({"algorithm": "local"}, "Set asynchronous.staleness to 0"),
        ({"round": {"min_clients": 2}}, "round.min_clients"),
        ({"client": {"state": "average", "switch": {"round": 2, "optimizer": "adam"}}}, "client.switch"),
        ({"server": {"aggregate": {"name": "krum", "bad_clients": 1}}}, "Raise asynchronous.buffer"),
        ({"asynchronous": {"buffer": 5}}, "asynchronous.buffer is 5, but the workers hold 4"),
        ({"asynchronous": {"concurrency": 5}}, "asynchronous.concurrency is 5, but the workers hold 4"),
        ({"asynchronous": {"replay": "nowhere"}}, "nowhere has no round"),
        ({"asynchronous": {"replay": "nowhere"}, "simulate": {}}, "both decide the order"),
        ({"simulate": {"seconds": "absent.csv"}}, "absent.csv"),
        ({"simulate": {"seconds": {"name": "csv"}}}, "csv needs a file"),
        ({"asynchronous": None, "simulate": {"dropout": 0.1}, "round": {"min_clients": 2}}, "again at each resume"),
        ({"simulate": {"dropout": 1}}, "simulate.dropout"),
    ],
)
def test_refusals(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(merged(PLAIN, {"asynchronous": {"buffer": 2}}), **changes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client,seconds\nc00,1\n", "no row for the client 'c01'"),
        ("client,seconds\nc00,1\nc00,2\n", "line 3: the client 'c00' is there twice"),
        ("client,seconds\nc00,0\n", "line 2: '0' is not a number above 0"),
        ("client,seconds\nc00,nan\n", "line 2: 'nan' is not a number"),
        ("client;seconds\nc00;1,234\n", "line 2: '1,234' .* decimal mark is in doubt"),
        ("id,time\nc00,1\n", "needs the columns 'client' and 'seconds'"),
    ],
)
def test_a_bad_table_of_seconds(train, tmp_path, text, message):
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, simulate={"seconds": str(tmp_path / "s.csv")})
