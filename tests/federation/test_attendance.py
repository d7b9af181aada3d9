"""Whom a federation waits for, and what it records of those who took no part."""

import json
import shutil

import pytest

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.federation import attendance, copies
from fedloom.federation.copies import Copies
from fedloom.federation.offer import id_of
from fedloom.launch.federation import be_coordinator
from fedloom.launch.stats import federation_stats
from fedloom.system.files import read_sealed, write_sealed
from support.federation import TABLE, audit, poll, take_part
from support.jobs import lines, write_job


def summary(run):
    return json.loads((run / "summary.json").read_text())


@pytest.mark.parametrize("cluster", [{}, {"workers": 0}], ids=str)
def test_round_1_waits_for_every_member(consortium, cli, tmp_path, cluster):
    va, zurich, _ = (consortium.site(name, rows) for name, rows in (("va", 20), ("zurich", 30), ("gone", 40)))
    job = write_job(tmp_path, TABLE, rounds=1, cluster=cluster, server={"aggregate": "mean"})
    master = cli.start("master", job, "--federation", "fed")
    parts = [take_part(va, master), take_part(zurich, master)]
    master.until("waiting for gone (it has not called).")
    late = consortium.site("late", 50)
    consortium.federation.remove("gone")
    master.until("waiting for late (it has not called).")
    master.until(lambda: "round 1 waits for the sites late" in cli("status", "run"))
    for part in [*parts, take_part(late, master)]:
        part.result()
    master.wait(0)
    assert lines(tmp_path / "run")[-1]["examples"] == 100
    assert summary(tmp_path / "run")["missing_sites"] == {}


def test_a_count_leaves_a_record_of_who_took_no_part_and_does_not_bar_a_resume(consortium, cli, tmp_path):
    va, zurich, full, _ = (consortium.site(name) for name in ("va", "zurich", "full", "away"))
    job = write_job(tmp_path, TABLE, rounds=1, cluster={"workers": 1})
    master = cli.start("master", job, "--federation", "fed")
    master.until("listening")
    poll(zurich, job=id_of(poll(zurich).offer.encode()), state="refused", reason="policy.require")
    poll(full, trouble="its disk is full")  # it could not even store the offer
    take_part(va, master).result()
    output = master.wait(0)
    missing = {"away": "it has not called", "full": "its disk is full", "zurich": "policy.require"}
    assert summary(tmp_path / "run")["missing_sites"] == missing
    assert {line["site"]: line["reason"] for line in audit(tmp_path / "fed", "absent")} == missing
    assert "the site away took no part" in output

    master = cli.start("master", job, "--federation", "fed", "rounds=2", "cluster.workers=5")
    take_part(va, master).result()
    assert "after round 1" in master.wait(0)


def test_a_resume_keeps_a_default_that_the_run_has_stored(consortium, cli, tmp_path):
    site = consortium.site("va")
    job = write_job(tmp_path, TABLE, rounds=1, checkpoint={"keep": 1})
    master = cli.start("master", job, "--federation", "fed", "client.accumulate=2")
    take_part(site, master).result()
    master.wait(0)
    [path] = (tmp_path / "run").glob("checkpoints/round-*/manifest.json")
    manifest = read_sealed(path)
    manifest["progress"]["defaults"]["client.accumulate"] = 2  # as if that had been the default
    write_sealed(path, manifest)
    master = cli.start("master", job, "--federation", "fed", "rounds=2")
    assert take_part(site, master).result().offer().job.client.accumulate == 2
    assert "after round 1" in master.wait(0)


@pytest.mark.parametrize(
    ("names", "changes", "words"),
    [
        ("abc", {"cluster": {"workers": 3}}, "cluster.workers is 3, but the federation has only 'b', 'c'"),
        ("abc", {"server": {"aggregate": "secure"}}, "needs 3 sites, and the federation has only 'b', 'c'"),
        ("a", {}, "has no site"),
    ],
)
def test_too_few_members_are_refused_before_a_run_is_touched(consortium, tmp_path, names, changes, words):
    for name in names:
        consortium.site(name)
    consortium.federation.remove("a")
    job, folder = write_job(tmp_path, TABLE, **changes), consortium.federation.folder
    with pytest.raises(InputError, match=words):
        federation_stats(job, [], folder, None)
    with pytest.raises(InputError, match=words):
        be_coordinator(job, [], folder, None, False)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "model.safetensors").write_text("last month's")
    with pytest.raises(InputError, match=words):
        be_coordinator(job, [], folder, None, True)
    assert (tmp_path / "run" / "model.safetensors").read_text() == "last month's"


def test_a_removal_that_makes_the_count_too_large_ends_the_wait(consortium, cli, tmp_path):
    for name in ("va", "zurich"):
        consortium.site(name)
    master = cli.start("master", write_job(tmp_path, TABLE, cluster={"workers": 2}), "--federation", "fed")
    master.until("waiting for va")
    consortium.federation.remove("zurich")
    assert "cluster.workers is 2, but the federation has only 'va'" in master.wait(2)


def test_a_restart_is_told_from_a_second_copy(monkeypatch):
    known = Copies()

    def judge(second, process, working=False):
        monkeypatch.setattr(copies, "monotonic", lambda: second)
        return known.judge("va", process, working)

    assert [judge(0, "first"), judge(1, "restarted"), judge(4, "restarted", working=True)] == [
        *("holder", "undecided", "holder")
    ]
    assert [judge(5, "copy"), judge(6, "restarted"), judge(7, "copy")] == ["undecided", "holder", "copy"]
    assert judge(15, "copy") == judge(99, "copy", working=True) == "copy"  # the holder's visits are only slow
    assert judge(100, "copy") == "holder"


def test_a_second_copy_of_a_site_is_refused(consortium, cli, tmp_path):
    site = consortium.site("va")
    shutil.copytree(site.folder, tmp_path / "copy")
    master = cli.start("master", write_job(tmp_path, TABLE), "--federation", "fed")
    first = cli.start("site", "serve", "va")
    master.until("the site va has yet to approve")
    second = cli.start("site", "serve", "copy")
    for process in (second, master):
        process.until("the site va is served twice")
    assert "twice" not in first.output and not (tmp_path / "copy" / "jobs").exists()


@pytest.mark.parametrize(
    ("aggregate", "members", "words"),
    [("mean", 4, "cluster.workers, or"), ("secure", 4, "cluster.workers and round.min_sites"), ("secure", 3, "all 3")],
)
def test_the_advice_for_a_start_with_fewer_sites_keeps_secure_sums(aggregate, members, words):
    assert words in attendance._advice(Job(task="x", rounds=1, server={"aggregate": aggregate}), members)
