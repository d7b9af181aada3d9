"""Secure aggregation between sites that have keys and policies."""

import json

import numpy as np
import pytest

from fedloom.errors import InputError
from fedloom.federation.disclosure import describe
from fedloom.federation.jobs import jobs_of
from support.federation import TABLE, audit, configure, offered, states
from support.jobs import lines, merged, write_job
from support.processes import wait_until

SECURE = merged(TABLE, {"server": {"aggregate": "secure"}, "cluster": {"workers": 4}, "task": {"validation": 0.25}})
SIZES = {"a": 60, "b": 90, "c": 200, "d": 400}


def printed(output):
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@pytest.fixture
def sites(consortium, cli):
    sites = [consortium.site(name, rows) for name, rows in SIZES.items()]
    for site in sites:
        peers = [other.fingerprint.upper() for other in sites if other is not site]
        configure(site, approve="builtin", require="secure_aggregation", peers=peers)
        cli.start("site", "serve", site.folder)
    return sites


def approve_other_members(master, sites):
    for site in sites:
        master.until(f"the site {site.name} has yet to approve")
        assert "not those of the site's last secure job" in jobs_of(site)[-1].status(site.settings()).reason
        jobs_of(site)[-1].approve()


def test_a_run_and_then_the_same_without_a_site_which_needs_each_operator(sites, consortium, cli, tmp_path):
    job = write_job(tmp_path, SECURE)
    cli("master", job, "--federation", "fed")
    assert lines(tmp_path / "run")[-1]["examples"] == 563 and "validation" in lines(tmp_path / "run")[-1]
    uploads = [(line["bytes"], line["sha256"]) for line in audit(tmp_path / "fed", "upload") if line["site"] == "a"]
    assert uploads == [(line["bytes"], line["sha256"]) for line in audit(sites[0].folder, "upload")]
    assert lines(tmp_path / "run")[-1]["validation"]["accuracy"] > 0.8  # the columns' scaling has come through the sum

    consortium.federation.remove("d")
    again = ("master", job, "cluster.workers=3", "out=again", "eval.every=0", "rounds=1", "--federation", "fed")
    master = cli.start(*again)
    approve_other_members(master, sites[:3])
    output = master.wait(2)
    assert "has opened this sum before" in output and "without d." in output
    for site in sites[:3]:
        wait_until(lambda: states(site)[-1] == "refused")  # noqa: B023
        cli("site", "approve", site.folder, jobs_of(site)[-1].id)
        assert len(audit(site.folder, "allowed")) == 1
    cli(*again)
    assert lines(tmp_path / "again")[-1]["clients"] == 3


def test_statistics_are_pooled_and_no_more(sites, consortium, cli, tmp_path):
    job = write_job(tmp_path, SECURE)
    found = printed(cli("stats", job, "--federation", "fed"))
    assert (found["sites"], found["summed_sites"]) == ({}, list(SIZES))
    assert "secure sums over a, b, c, d" in (tmp_path / "stats.html").read_text()
    rows = np.vstack([np.loadtxt(s.folder / "heart.csv", delimiter=",", skiprows=1, usecols=(2, 4)) for s in sites])
    pooled, age = found["pooled"], found["pooled"]["columns"]["age"]
    assert pooled["classes"]["counts"] == {"0": sum(rows[:, 1] == 0), "1": sum(rows[:, 1] == 1)}
    assert (age["mean"], age["deviation"]) == pytest.approx((rows[:, 0].mean(), rows[:, 0].std()))
    counts = np.array([count or 0 for count in age["histogram"]["counts"]])
    true = np.histogram(rows[:, 0], [-np.inf, *age["histogram"]["edges"], np.inf])[0]
    assert (counts <= true).all() and 500 < counts.sum() == 750 - age["histogram"]["withheld"]
    wait_until(lambda: all(states(site) == ["done"] for site in sites))
    assert [line["kind"] for line in audit(sites[0].folder, "upload")] == ["sum", "sum"]

    consortium.federation.remove("d")
    job = write_job(tmp_path, SECURE, cluster={"workers": 3})
    asking = cli.start("stats", job, "--federation", "fed")
    approve_other_members(asking, sites[:3])
    assert "has opened this sum before" in asking.wait(1)
    output = cli("stats", job, "server.aggregate=mean", "--federation", "fed", code=1)
    assert output.count("policy.peers: the site wants secure aggregation") == 3


def test_the_operator_is_told_what_the_masks_are_worth(consortium):
    site = consortium.site("va")
    assert describe(offered(site, TABLE), site.settings()).startswith("The master will see this site's own update, ")
    assert "could invent the other sites" in describe(offered(site, SECURE), site.settings())
    configure(site, peers=[site.fingerprint[:-1]])
    with pytest.raises(InputError, match="is no fingerprint"):
        site.settings()


def test_the_operator_is_told_what_noise_in_shares_is_worth_and_that_a_simulation_has_none(consortium):
    site = consortium.site("va")
    job = merged(SECURE, {"privacy": {"clip": 1, "epsilon": 3, "delta": 1e-5}})
    shown = " ".join(describe(offered(site, job), site.settings()).split())
    assert "update (masked and noisy)" in shown and "only if no site sides with the master" in shown
    assert "at most ε = 3 on each client" in shown and "validation (" not in shown
    simulated = " ".join(describe(offered(site, job, privacy={"seed": 0}), site.settings()).split())
    assert "update (masked):" in simulated and "the master can take its noise off" in simulated
    assert "no ε" in simulated and "ε = 3" not in simulated
