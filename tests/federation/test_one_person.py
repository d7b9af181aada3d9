"""Two data sets that differ in one person give the same messages, apart from the payloads of declared releases."""

from copy import deepcopy

import pytest

from fedloom.privacy.releases import Kind, Subject, declare
from fedloom.protos import control_pb2 as pb
from fedloom.worker.door import SUBJECTS
from support.federation import TABLE, audit
from support.jobs import merged, write_job
from support.replay import Replay

PLAIN = merged(TABLE, {"rounds": 2, "task": {"validation": 0.3, "metrics": ["accuracy", "f1"]}, "eval": {"every": 2}})
SECURE = {"server": {"aggregate": "secure"}, "cluster": {"workers": 3}}
NOISE = {"privacy": {"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}}
BUDGET = {"privacy": {"unit": "example", "clip": 1, "epsilon": 3, "delta": 1e-5}, "policy": {"max_epsilon": 3}}
PERSONS = {"privacy": {"unit": "person"}, "task": {"person": "mrn"}}
TWO_CLIENTS = {"task": {"partition": {"name": "iid", "clients": 2}}}
FEEDBACK = {"compression": {"name": "int8", "error_feedback": True}}
STATS = {"stats": True}
CLIENTS = {"privacy": {"unit": "client", "clip": "adaptive", "epsilon": 50}, "task": {"standardize": False}}
JOBS = {
    "plain": [TWO_CLIENTS, {"client": {"state_at": "master"}, "algorithm": "scaffold"}],
    "masks": [SECURE, TWO_CLIENTS, {"algorithm": "scaffold", "round": {"on_error": "skip"}, "log": {"every": 1}}],
    "masks, own models": [SECURE, TWO_CLIENTS, FEEDBACK, {"client": {"local": "*.bias", "lockstep": True}}],
    "masks, shares, buffered": [SECURE, {"round": {"min_sites": 3}, "asynchronous": {"buffer": 3}}],
    "masks, statistics": [SECURE, STATS],
    "noise, a budget": [BUDGET],
    "noise, statistics": [BUDGET, STATS],
    "masks and noise, persons": [SECURE, NOISE, PERSONS],
    "noise, statistics of persons": [BUDGET, PERSONS, STATS],
    "noise in shares": [SECURE, NOISE, TWO_CLIENTS, CLIENTS],
}


def with_cell(column, cell):
    def change(rows):
        cells = rows[7].split(",")
        cells[column] = cell
        return [*rows[:7], ",".join(cells), *rows[8:]]

    return change


CHANGES = {
    "added": lambda rows: [*rows, "MRN1,oncology,91.3,333,1"],
    "changed": with_cell(2, "82.2"),
    "changed so that training diverges": with_cell(2, "3e38"),
}
UNREADABLE = {
    "with an age that cannot be read": with_cell(2, "see notes"),
    "with a target that cannot be read": with_cell(4, "maybe"),
    "cut short": lambda rows: [*rows[:7], "MRN7007,oncology", *rows[8:]],
}


def _blank_result(result, has_public_size):
    """The payload of a release that has no mask. The names of its parts stay."""
    result.figures = b""
    for values in (result.totals.sums, *(report.metrics for report in result.clients)):
        for name in values:
            values[name] = 0
    if has_public_size:
        result.epsilon = result.totals.count = 0
        for name in result.totals.counts:
            result.totals.counts[name] = 0
        for report in result.clients:
            report.examples = report.steps = 0


def apart_from_payloads(heard, declared, size_differs):
    """Gives the messages without the payloads of declared releases, and those payloads."""
    size_is_out = size_differs and Subject.SIZES in declared and declared[Subject.SIZES].kind is Kind.PLAIN
    messages, payloads = [], []
    chunks_are_payload = False
    for work, message in heard:
        whole = message.SerializeToString(deterministic=True)
        if message.HasField("chunk"):
            if chunks_are_payload:
                payloads.append(whole)
                continue
        elif message.HasField("ready") and size_is_out:
            del message.ready.sizes[:]
        elif message.HasField("client_state"):
            chunks_are_payload = Subject.STATE in declared
        elif message.HasField("result") and work.kind == pb.Work.SUM:
            chunks_are_payload = [spec.name for spec in message.result.tensors] == ["masked"]
        elif message.HasField("result"):
            kind = declared[SUBJECTS[work.kind]].kind
            chunks_are_payload = Kind.MASKED not in kind
            if chunks_are_payload:
                payloads.append(whole)
            if kind is Kind.PLAIN:
                message = pb.Message(result=pb.Result())
            elif kind is Kind.NOISY:
                for result in (message.result, *message.result.more):
                    _blank_result(result, size_is_out)
        messages.append(message)
    return messages, payloads


@pytest.mark.parametrize("name", JOBS)
def test_one_person_changes_only_the_payloads_of_declared_releases(consortium, cli, tmp_path, monkeypatch, name):
    job = PLAIN
    for changes in JOBS[name]:
        job = merged(job, changes)
    stats = job.pop("stats", False)
    policy = job.pop("policy", {})
    sites = [consortium.site(name, 100, **policy) for name in "abc"[: job.get("cluster", {}).get("workers", 1)]]
    master = cli.start("stats" if stats else "master", write_job(tmp_path, job), "--federation", "fed")
    replay = Replay(monkeypatch, sites, master, stats)
    declared = declare(replay.job.offer().job, stats)
    released = {item for line in audit(sites[0].folder, "release") for item in line["kinds"].items()}
    assert released and released <= {(one.subject, str(one.kind)) for one in declared.values()}

    changes = dict(CHANGES)
    if name == "plain":  # that a client has diverged is a part of its release, and it then stores no state
        del changes["changed so that training diverges"]
    else:
        changes |= UNREADABLE
        plain = {one.subject for one in declared.values() if one.kind is Kind.PLAIN}
        assert plain == (set() if len(sites) > 1 or stats else {Subject.SIZES})
    unchanged = replay.heard()
    for how, change in changes.items():
        before, old_payloads = apart_from_payloads(deepcopy(unchanged), declared, how == "added")
        after, new_payloads = apart_from_payloads(replay.heard(change), declared, how == "added")
        assert after == before, how
        assert new_payloads != old_payloads, how
