"""A master that names a site's data twice, so that one patient would count as several."""

import gzip
import os
import shutil

import pytest

from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import stats_offer
from fedloom.federation.policy import PolicyRefusal
from fedloom.launch.load import load_program
from fedloom.launch.site import own_cluster
from fedloom.launch.site_job import load_approved
from support.federation import TABLE, configure, offered, write_table
from support.site_master import Master

OWN = """
from pathlib import Path
import fedloom

class Own(fedloom.Task):
    def __init__(self, data: list[Path] | dict[str, Path] | Path, more: Path | None = None, test: Path | None = None):
        pass

    def model(self): ...

    def clients(self): ...
"""
BY_PATIENT = {"name": "column", "column": "mrn"}
#: Each of these holds the table `site:heart`.
PLACES = {
    "heart": "tables/heart.csv",
    "alias": "tables/../tables/heart.csv",
    "folder": "tables",
    "soft": "soft.csv",
    "hard": "hard.csv",
    "copy": "copy.csv",
    "packed": "packed.csv.gz",
    "linked_folder": "linked",
    "copied_folder": "backup",
}


@pytest.fixture
def site(consortium):
    site = consortium.site("va")
    folder = site.folder
    (folder / "tables").mkdir()
    table = (folder / "heart.csv").rename(folder / "tables" / "heart.csv")
    (folder / "soft.csv").symlink_to(table)
    os.link(table, folder / "hard.csv")
    shutil.copy(table, folder / "copy.csv")
    (folder / "packed.csv.gz").write_bytes(gzip.compress(table.read_bytes()))
    (folder / "linked").symlink_to(folder / "tables")
    shutil.copytree(folder / "tables", folder / "backup" / "deep")
    write_table(folder / "other.csv", 60, "other")
    configure(site, PLACES | {"other": "other.csv"})
    return site


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return {"task": {"name": f"{tmp_path}/own.py:Own"}, "rounds": 1}


def load(job):
    job.approve()
    return load_approved(EgressFilter(job), job.site.settings(), own_cluster(job.site, []))


@pytest.mark.parametrize("again", PLACES)
def test_no_job_reads_one_table_twice(site, own, again, caplog):
    twice = ["site:heart", "site:other", f"site:{again}"]
    stats = load_program({"task": TABLE["task"] | {"data": twice, "partition": BY_PATIENT}, "rounds": 0}).task.plain()
    jobs = [
        ("data", offered(site, TABLE, task={"data": twice, "partition": BY_PATIENT})),
        ("test", offered(site, TABLE, task={"test": twice})),
        ("data", offered(site, own, task={"data": twice})),
        ("data", offered(site, own, task={"data": dict(zip("abc", twice, strict=True))})),
        ("data", SiteJob.receive(site, stats_offer(stats, 0).content)),
    ]
    for key, job in jobs:
        with pytest.raises(PolicyRefusal, match=rf"data: task\.{key} names the same data twice") as refusal:
            load(job)
        assert "heart" not in str(refusal.value)
    assert str(site.folder / "tables" / "heart.csv") in caplog.text


@pytest.mark.parametrize(("first", "second"), [("heart", "heart"), ("heart", "copy"), ("folder", "linked_folder")])
def test_two_keys_of_a_task_do_not_name_the_same_thing(site, own, first, second):
    with pytest.raises(PolicyRefusal, match=r"task\.data and task\.more name the same data twice"):
        load(offered(site, own, task={"data": f"site:{first}", "more": f"site:{second}"}))


def test_data_that_is_named_once_is_read(site, own):
    load(offered(site, own, task={"data": "site:folder", "more": "site:heart", "test": "site:folder"}))
    job = offered(site, TABLE, task={"data": ["site:heart", "site:other"], "test": "site:other"})
    with Master(job) as master:
        assert [report.examples for report in master.admit().ask()[0].clients] == [60, 60]
