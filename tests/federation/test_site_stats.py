"""`fedloom stats --federation`."""

import json
import threading
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from unittest.mock import Mock

import numpy as np
import pytest

from fedloom.errors import InputError
from fedloom.evaluation.metrics import Totals
from fedloom.federation import site_stats
from fedloom.federation.disclosure import describe
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.migrate import migrate_site
from fedloom.federation.offer import stats_offer
from fedloom.federation.policy import PolicyRefusal
from fedloom.federation.site_stats import StatsSite
from fedloom.launch import site_job
from fedloom.launch.load import load_program
from fedloom.launch.site import own_cluster
from fedloom.protos import control_pb2 as pb
from fedloom.stats.sums import Sums
from fedloom.transport.channel import PROTOCOL, Disconnected
from fedloom.transport.control import DialedChannel
from fedloom.worker.analysis import Answers
from fedloom.worker.connection import BaseWorker, Leave
from fedloom.worker.door import Released
from fedloom.worker.without_model import serve_without_model
from support.federation import TABLE, audit, offered, poll, states, take_part
from support.jobs import write_job
from support.processes import wait_until

DIGITS = {"task": "digits", "rounds": 1}
WITHOUT_MODEL = """
import fedloom


class Patients(fedloom.Task):
    def model(self):
        raise AssertionError("statistics need no model")

    def clients(self):
        return {"miller": [(0.5, 1)] * 30}
"""
STATS = pb.Work(kind=pb.Work.STATS)


def printed(output):
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def test_sites_answer_once_they_approve_and_within_their_policy(consortium, cli, tmp_path):
    va, zurich = consortium.site("va", 200), consortium.site("zurich", 90, approve="builtin", min_examples=20)
    tiny = consortium.site("tiny", 9, approve="builtin")
    table = (zurich.folder / "heart.csv").read_text()
    (zurich.folder / "heart.csv").write_text(table + "MRN1,oncology,see MRN4711,200,1\n")
    servers = [cli.start("site", "serve", site.folder) for site in (va, zurich, tiny)]
    job = write_job(tmp_path, TABLE)

    asking = cli.start("stats", job, "--federation", "fed")
    asking.until("the site va has yet to approve")
    asking.until("the site tiny refuses")
    assert not audit(va.folder, "upload") and not servers[0].descendants()
    [offer] = jobs_of(va)
    assert "Nothing is trained" in describe(offer, va.settings())
    offer.approve()
    found = printed(output := asking.wait(0))
    assert list(found["sites"]) == ["va"] and "MRN" not in output + (tmp_path / "stats.html").read_text()
    assert found["missing_sites"]["tiny"].startswith("policy.min_examples")
    assert found["missing_sites"]["zurich"].startswith("InputError at the site zurich")
    assert "tiny is missing" in (tmp_path / "stats.html").read_text()
    wait_until(lambda: states(va) == ["done"])
    [sent], [taken] = audit(va.folder, "upload"), audit(tmp_path / "fed", "upload")
    assert (sent["sha256"], sent["bytes"]) == (taken["sha256"], offer.stats.stat().st_size)

    # The approval holds whatever the training's keys are, and a failure that has been mended is forgotten.
    (zurich.folder / "heart.csv").write_text(table)
    found = printed(cli("stats", job, "rounds=9", "--federation", "fed"))
    tables = [np.loadtxt(s.folder / "heart.csv", delimiter=",", skiprows=1, usecols=(2, 4)) for s in (va, zurich)]
    for figures, rows in zip([*found["sites"].values(), found["pooled"]], [*tables, np.vstack(tables)], strict=True):
        assert figures["classes"]["counts"] == {"0": sum(rows[:, 1] == 0), "1": sum(rows[:, 1] == 1)}
        age, least = figures["columns"]["age"], figures.get("min_examples", 10)
        assert (age["mean"], age["deviation"]) == pytest.approx((rows[:, 0].mean(), rows[:, 0].std()))
        counts = [*filter(None, age["histogram"]["counts"]), age["histogram"]["withheld"]]
        assert min(counts) >= least and sum(counts) == len(rows) == figures["examples"]
    assert found["sites"]["zurich"]["min_examples"] == 20 and not (tmp_path / "run").exists()

    output = cli("stats", job, f"task.data={va.folder / 'heart.csv'}", "--federation", "fed", code=1)
    assert output.count("task.data must be site:NAME") == 3 and "no site has given statistics" in output


class Scripted(BaseWorker):
    def __init__(self, name, run):
        super().__init__(load_program(DIGITS), name)
        self._run = run

    def _serve(self, channel, welcome):
        self._welcome = welcome
        serve_without_model(channel, [f"{self._name}/all"], pb.Ready(), self._run, on_join=lambda: None)


def join(site, asking, run):
    """Join as the site's worker on a thread, and do the work with `run`. Gives the worker's future."""
    asking.until("listening")
    egress = EgressFilter(SiteJob.receive(site, poll(site).offer.encode()))
    worker = Scripted(site.name, run)
    return in_background(site_job._serve_master, worker, egress, own_cluster(site, []))


def in_background(function, *arguments):
    future = Future()

    def call():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


def saying(**changes):
    content = {"clients": 1, "examples": 50, "min_examples": 10, "classes": {"shown": [[3, 50]]}} | changes
    return lambda work: Released(pb.Result(figures=json.dumps(content).encode()), Totals(), {})


def leaves(work):
    raise Leave


def refusal_of(site, offer):
    channel = DialedChannel(site.address, own_cluster(site, []), "")
    with suppress(Disconnected):  # the refusal may come first, and only reading tells the reason
        channel.send(pb.Message(hello=pb.Hello(protocol=PROTOCOL, offer=offer)))
    with pytest.raises(Disconnected) as end:
        channel.receive()
    channel.close()
    return end.value.text


def test_the_master_takes_only_fitting_sums_of_members_and_waits_for_as_many_as_the_job_says(consortium, cli, tmp_path):
    va, gone, negative, foreign, _ = map(consortium.site, ("va", "gone", "negative", "foreign", "absent"))
    consortium.federation.remove("gone")
    asking = cli.start("stats", write_job(tmp_path, DIGITS, cluster={"workers": 3}), "--federation", "fed")
    [started] = asking.until(lambda: audit(tmp_path / "fed", "started"))
    assert "removed" in refusal_of(gone, started["job"])
    for wrong in ("0" * 32, ""):
        assert "another job" in refusal_of(va, wrong)

    answers = {va: saying(), negative: saying(examples=-1), foreign: saying(classes={"shown": [[10, 50]]})}
    workers = [join(site, asking, run) for site, run in answers.items()]
    found = printed(asking.wait(0))
    assert all(worker.result() for worker in workers)
    assert (found["pooled"]["classes"]["counts"]["3"], list(found["sites"])) == (50, ["va"])
    unfit = "its statistics are not those of the job on offer"
    assert found["missing_sites"] == {"absent": "it has not answered yet", "foreign": unfit, "negative": unfit}


def test_a_site_that_is_lost_is_asked_again_and_one_that_then_refuses_is_left_out(consortium, cli, tmp_path):
    va, zurich = map(consortium.site, ("va", "zurich"))
    asking = cli.start("stats", write_job(tmp_path, DIGITS), "--federation", "fed")
    losses = [Disconnected()]

    def lost_once(work):
        if losses:
            raise losses.pop()
        return saying()(work)

    join(va, asking, lost_once)
    assert isinstance(join(zurich, asking, leaves).exception(), Leave)
    poll(zurich, job=jobs_of(zurich)[0].id, state="refused", reason="the site's operator has refused it")
    found = printed(output := asking.wait(0))
    assert "the site va has joined" in output and "' to join again" in output
    assert "joined with" not in output and "round 0" not in output
    assert not losses and list(found["sites"]) == ["va"]
    assert found["missing_sites"] == {"zurich": "the site's operator has refused it"}


def test_a_secure_sum_ends_with_the_reason_of_a_site_that_it_has_lost(consortium, cli, tmp_path):
    *others, zurich = map(consortium.site, ("a", "b", "zurich"))
    asking = cli.start("stats", write_job(tmp_path, DIGITS, server={"aggregate": "secure"}), "--federation", "fed")
    workers = [join(site, asking, lambda work: Released(pb.Result(), Totals(), {})) for site in others]
    assert isinstance(join(zurich, asking, leaves).exception(), Leave)
    consortium.federation.remove("zurich")
    assert "the sum needs the site zurich, but it was removed" in asking.wait(1)
    assert not any(worker.result() for worker in workers)


def test_a_site_builds_no_model_and_tells_no_client(consortium, cli, tmp_path):
    site = consortium.site("va")
    (tmp_path / "task.py").write_text(WITHOUT_MODEL)
    asking = cli.start("stats", write_job(tmp_path, DIGITS, task="task.py:Patients"), "--federation", "fed")
    job = take_part(site, asking, polls_at_the_end=False).result()
    assert printed(asking.wait(0))["pooled"]["examples"] == 30 and job.received
    assert "miller" not in asking.output + (tmp_path / "fed" / "audit.jsonl").read_text()


def test_an_approval_of_statistics_is_none_of_training(consortium):
    site = consortium.site("va")
    training = offered(site, TABLE)
    offer = training.offer()
    asking = SiteJob.receive(site, type(offer)(offer.settings, offer.files, stats=True).content)
    asking.approve()
    assert [job.status(site.settings()).state for job in (asking, training)] == ["approved", "pending"]


def stats_of(job, values, masked=False):
    """The site with these rows, and its answers to a master."""
    (job.site.folder / "heart.csv").write_text("age,chol,ill\n" + "".join(f"{value},200,0\n" for value in values))
    egress, settings = EgressFilter(job), job.site.settings()
    program = site_job.load_approved(egress, settings, own_cluster(job.site, []))
    site = StatsSite(egress, settings, None, nullcontext)
    return site, Answers(program, site.prepare(program, pb.Welcome()), site, [None] * masked, "{}")


@pytest.fixture
def job(consortium, monkeypatch):
    """No new row waits, as with data that is no table."""
    monkeypatch.setattr(site_stats, "NewRows", lambda *_: Mock(applied_to=lambda program: program))
    job = SiteJob.receive(consortium.site("va"), stats_offer(TABLE["task"], 0).content)
    job.approve()
    return job


@pytest.mark.parametrize(
    "work",
    [
        pb.Work(kind=pb.Work.TRAIN, round=1),
        pb.Work(kind=pb.Work.COUNT),
        pb.Work(kind=pb.Work.STATS, clients=["va/all"]),
        pb.Work(kind=pb.Work.STATS, more=[STATS]),
        pb.Work(kind=pb.Work.STATS, round=1, step=b"{}"),
    ],
    ids=["train", "count", "clients", "more", "question"],
)
def test_no_other_work_is_done_under_their_approval(job, work):
    for masked in (False, True):
        _, answers = stats_of(job, range(100), masked)
        with pytest.raises(PolicyRefusal, match="work that the approved job does not have"):
            answers.run(work)
    assert not job.stats.exists()


def test_two_answers_never_differ_by_a_few_examples(job):
    sent = []

    def answer(values):
        site, answers = stats_of(job, values)
        sent.append(answers.run(STATS).result.figures)
        site.finish()

    first = list(range(100))
    stats_of(job, first[3:])  # these never leave, so they do not count
    answer(first)
    answer(first[::-1])
    for close in ([*first, 7], first[9:], [0.5, *first[1:]]):
        with pytest.raises(PolicyRefusal, match="fewer than 10 examples have changed"):
            answer(close)
    answer(first[10:])
    assert [Sums.model_validate_json(content).examples for content in sent] == [100, 100, 90]
    assert job.stats.read_bytes() == sent[-1]
    assert (job.run.with_suffix(".1") / "stats.json").read_bytes() == sent[0]


@pytest.mark.parametrize("first_format", [False, True])
def test_the_record_of_the_last_answer_is_not_trusted_after_damage(job, first_format):
    stats_of(job, range(100))[1].run(STATS)
    [record] = job.run.parent.glob("*.json")
    if first_format:
        digests = bytes.fromhex(json.loads(record.read_text())["digests"])
        record.unlink()
        record.with_suffix("").write_bytes(digests)
        migrate_site(job.site.folder)
    with pytest.raises(PolicyRefusal, match="fewer than 10 examples have changed"):
        stats_of(job, range(101))
    record.write_bytes(record.read_bytes()[:301])
    with pytest.raises(InputError, match=f"{record}, the record of the site's last statistics, is damaged"):
        stats_of(job, range(101))
