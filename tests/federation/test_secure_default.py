"""When a federation's job gets secure sums that it has not asked for."""

import pytest

from fedloom.config import yamlfile
from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.federation.jobs import jobs_of
from fedloom.launch.federation import _FederatedJob
from fedloom.master.store.sites import SiteFiles, digest_of
from fedloom.site import Site
from support.federation import TABLE, audit, poll, take_part
from support.jobs import lines, write_job

EACH = """
import fedloom

class Each(fedloom.Algorithm):
    def uploads(self):
        return {"size": fedloom.Upload(self.layout.zeros().numel(), reduce="each")}
"""
CLIENT_PRIVACY = {"clip": 1.0, "noise": 1.0, "delta": 1e-5}


@pytest.fixture
def sites(consortium):
    return [consortium.site(name) for name in "abcd"]


def store_run(job):
    (job.out / "checkpoints" / "round-000010").mkdir(parents=True)
    (job.out / "job.yaml").write_text(yamlfile.dump(job.plain()))


def prepared(consortium, overwrite=False, **changes):
    found = load_job(write_job(consortium.folder, TABLE, **changes))
    return _FederatedJob(consortium.federation, consortium.federation.folder, found, overwrite)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cluster": {"workers": 4}},
        {"algorithm": "scaffold"},
        {"clients_per_round": 0.5},
        {"eval": {"per_client": True}},
        {"round": {"timeout": 5, "min_sites": 3}, "cluster": {"workers": 3}},
        {"round": {"timeout": 5}, "server": {"aggregate": "secure"}},
    ],
    ids=str,
)
def test_secure_sums_over_all_members(consortium, sites, changes):
    job = prepared(consortium, **changes)
    assert job.program.job.secure and not job.why_plain
    assert job.members == {site.name: site.fingerprint for site in sites}


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"server": {"aggregate": "mean"}}, "the job sets server.aggregate"),
        ({"server": {"aggregate": "median"}}, "the job sets server.aggregate"),
        ({"server": {"clip": 1.0}}, "server.clip"),
        ({"privacy": CLIENT_PRIVACY, "task": {"standardize": False}}, "privacy"),
        ({"client": {"state_at": "master"}}, "client.state_at"),
        ({"algorithm": "each.py:Each"}, "reduce='each'"),
        ({"clients_per_round": 3}, "leaves sites out"),
        ({"round": {"timeout": 5}}, "with round.timeout the run may go on without a site"),
        ({"round": {"on_error": "skip"}}, "has no round.min_sites"),
        ({"cluster": {"workers": 3}}, "with cluster.workers: 3 the run may go on without a site"),
        ({"asynchronous": {"buffer": 3}}, "asynchronous"),
    ],
    ids=str,
)
def test_a_job_stays_plain_and_says_why(consortium, sites, tmp_path, changes, why):
    (tmp_path / "each.py").write_text(EACH)
    job = prepared(consortium, **changes)
    assert not job.program.job.secure and not job.members and why in job.why_plain


def test_two_sites_are_too_few(consortium, sites):
    consortium.federation.remove("a")
    assert prepared(consortium).members.keys() == {"b", "c", "d"}
    consortium.federation.remove("b")
    assert "the federation has 2" in prepared(consortium).why_plain


@pytest.mark.parametrize("began_secure", [False, True])
def test_a_stored_run_and_its_forks_go_on_as_they_were(consortium, sites, tmp_path, began_secure):
    began = prepared(consortium, server={"aggregate": "secure" if began_secure else "mean"}).program.job
    store_run(began)
    for changes in ({}, {"round": {"timeout": 5}}, {"out": "fork", "fork": {"run": str(began.out), "round": 10}}):
        assert prepared(consortium, **changes).program.job.secure == began_secure
    assert prepared(consortium, overwrite=True).program.job.secure


def test_a_stored_secure_run_of_some_members_goes_on_with_those(consortium, sites):
    began = prepared(consortium).program.job
    store_run(began)
    files = SiteFiles(began.out)
    roster = [Site(digest_of([f"{name}/0"]), [f"{name}/0"], {}, since=1) for name in "abd"]
    for site in roster:
        files.add(site)
    files.write(roster, {"changes": 1, "retired": []})
    assert list(prepared(consortium, cluster={"workers": 3}).members) == ["a", "b", "d"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cluster": {"workers": 3}}, "each secure sum needs all 4 members"),
        ({"round": {"min_sites": 5}}, "round.min_sites is 5|needs 5 sites"),
    ],
    ids=str,
)
def test_a_count_that_the_sites_would_refuse_is_refused_at_once(consortium, sites, changes, words):
    with pytest.raises(InputError, match=words):
        prepared(consortium, server={"aggregate": "secure"}, **changes)


def test_with_min_sites_what_is_in_the_way_of_secure_sums_is_named(consortium, sites):
    with pytest.raises(InputError, match=r"only sums, but server\.clip"):
        prepared(consortium, round={"min_sites": 3}, server={"clip": 1.0})


def test_sites_hear_why_a_job_is_plain_and_only_overwriting_renames_its_run(consortium, cli, tmp_path):
    site = consortium.site("va")
    names = set()
    for flags in ([], [], ["--overwrite"]):
        master = cli.start("master", write_job(tmp_path, TABLE), "--federation", "fed", *flags)
        master.until("listening")
        reply = poll(site)
        names.add(reply.run)
        master.kill()
    assert len(names) == 2 and reply.why_plain == "a secure sum needs 3 sites, and the federation has 1"


def test_other_members_are_offered_the_job_anew_and_crashes_cost_no_approval(consortium, sites, cli, tmp_path):
    job = write_job(tmp_path, TABLE, rounds=30, algorithm="scaffold", task={"validation": 0.25}, eval={"every": 1})
    master = cli.start("master", job, "--federation", "fed")
    master.until("secure sums over 'a', 'b', 'c', 'd'")
    consortium.federation.remove("d")
    master.until(lambda: master.output.count("listening") == 2)
    assert len({line["job"] for line in audit(tmp_path / "fed", "started")}) == 2
    parts = [take_part(site, master, polls_at_the_end=False) for site in sites[:3]]
    for rounds in (3, 9):
        master.until(lambda: len(lines(tmp_path / "run")) > rounds)  # noqa: B023
        master.kill()
        master = cli.start("master", job, "--federation", "fed")
    for part in parts:
        part.result()
    assert [line["clients"] for line in lines(tmp_path / "run")[1:]] == [3] * 30
    for site in sites[:3]:
        assert jobs_of(site)[-1].allowance.recent_runs() == 1 and len(audit(site.folder, "approved")) == 1
