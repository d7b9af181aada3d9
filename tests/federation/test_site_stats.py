"""`fedloom stats --federation`."""

import json

import numpy as np
import pytest

from fedloom.errors import InputError
from fedloom.federation import stats
from fedloom.federation.calls import Rejected, send_stats
from fedloom.federation.disclosure import describe
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.migrate import migrate_site
from fedloom.federation.offer import stats_offer
from fedloom.federation.policy import PolicyRefusal
from fedloom.launch.site import own_cluster
from fedloom.stats.rows import Outline, Rows
from fedloom.stats.sums import Sums
from support.federation import TABLE, audit, offered, states
from support.jobs import write_job
from support.processes import wait_until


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


def test_the_master_takes_only_fitting_sums_of_members_and_waits_for_as_many_as_the_job_says(consortium, cli, tmp_path):
    va, gone = consortium.site("va"), consortium.site("gone")
    consortium.site("absent")
    consortium.federation.remove("gone")
    job = write_job(tmp_path, {"task": "digits", "rounds": 1, "cluster": {"workers": 1}})
    asking = cli.start("stats", job, "--federation", "fed")
    [started] = asking.until(lambda: audit(tmp_path / "fed", "started"))

    def send(site, id=started["job"], **changes):
        content = {"clients": 1, "examples": 50, "min_examples": 10, "classes": {"shown": [[3, 50]]}} | changes
        send_stats(site.address, own_cluster(site, []), (id + json.dumps(content)).encode())

    with pytest.raises(Rejected, match="removed"):
        send(gone)
    for wrong in ({"id": "0" * 32}, {"id": ""}, {"examples": -1}, {"classes": {"shown": [[10, 50]]}}):
        with pytest.raises(Rejected, match="not those of the job"):
            send(va, **wrong)
    send(va)
    found = printed(asking.wait(0))
    assert (found["pooled"]["classes"]["counts"]["3"], list(found["missing_sites"])) == (50, ["absent"])


def test_an_approval_of_statistics_is_none_of_training(consortium):
    site = consortium.site("va")
    training = offered(site, TABLE)
    offer = training.offer()
    asking = SiteJob.receive(site, type(offer)(offer.settings, offer.files, stats=True).content)
    asking.approve()
    assert [job.status(site.settings()).state for job in (asking, training)] == ["approved", "pending"]


def test_two_answers_never_differ_by_a_few_examples(consortium):
    site, sent = consortium.site("va"), []
    job = SiteJob.receive(site, stats_offer(TABLE["task"], 0).content)

    def answer(values):
        rows = Rows(len(values), None, np.array([values], np.float32))
        stats.answer(job, stats.sums_of(EgressFilter(job), {"all": rows}, Outline(None, {"x": ()}), 10), sent.append)

    first = list(range(100))
    answer(first)
    answer(first[::-1])
    for close in ([*first, 7], first[9:], [0.5, *first[1:]]):
        with pytest.raises(PolicyRefusal, match="fewer than 10 examples have changed"):
            answer(close)
    answer(first[10:])
    assert [Sums.model_validate_json(content[32:]).examples for content in sent] == [100, 100, 90]


@pytest.mark.parametrize("first_format", [False, True])
def test_the_record_of_the_last_answer_is_not_trusted_after_damage(consortium, first_format):
    job = SiteJob.receive(consortium.site("va"), stats_offer(TABLE["task"], 0).content)

    def sums(count):
        rows = Rows(count, None, np.arange(count, dtype=np.float32)[None])
        return stats.sums_of(EgressFilter(job), {"all": rows}, Outline(None, {"x": ()}), 10)

    sums(100)
    [record] = job.run.parent.iterdir()
    if first_format:
        digests = bytes.fromhex(json.loads(record.read_text())["digests"])
        record.unlink()
        record.with_suffix("").write_bytes(digests)
        migrate_site(job.site.folder)
    with pytest.raises(PolicyRefusal, match="fewer than 10 examples have changed"):
        sums(101)
    record.write_bytes(record.read_bytes()[:301])
    with pytest.raises(InputError, match=f"{record}, the record of the site's last statistics, is damaged"):
        sums(101)
