"""The commands of docs/federation.md as written, on hosts that take no connection and see only their own files."""

import json
import shutil
import signal

from support.federation import audit, write_table
from support.jobs import bits, lines
from support.lab import NODES
from support.pages import blocks_on, commands_on

NO_WAY_IN = """table inet wall {
    chain in { type filter hook input priority 0; policy drop; ct state established accept; }
}"""
HOSTS = {"coordinator": "head", **dict(zip(("va", "cleveland", "zurich"), NODES, strict=True))}
SITES = list(HOSTS)[1:]


def test_from_nothing_to_a_monthly_job(lab, tmp_path):
    found, init, add, join, serve, january, status, approve, february, stats, remove, renew, rejoin = commands_on(
        "federation.md"
    )
    home = {party: tmp_path / party for party in HOSTS}
    coordinator = home["coordinator"]
    for folder in home.values():
        folder.mkdir()

    def start(party, block, site=None, **variables):
        name = site or party
        block = block.replace("--name va", f"--name {name}").replace("va.invite", f"{name}.invite")
        host = lab.on(HOSTS[party], hide=[folder for other, folder in home.items() if other != party])
        return lab.start(*host, "bash", "-ec", block, folder=home[party], env=variables)

    def invite(site, adding, joining):
        shutil.copy(home[site] / "site" / "request.pem", coordinator)
        printed = start("coordinator", adding, site).wait(0)
        shutil.copy(coordinator / f"{site}.invite", home[site])
        assert start(site, joining).wait(0).splitlines()[-2:] == printed.splitlines()[-2:]  # the fingerprints

    def set_up(site):
        lab.hosts("run", HOSTS[site], "nft", NO_WAY_IN)
        write_table(home[site] / "heart.csv", 60, site)
        start(site, init).wait(0)
        invite(site, add, join)
        return start(site, serve)

    start("coordinator", found).wait(0)
    servers = {site: set_up(site) for site in SITES[:2]}
    [job] = blocks_on("federation.md", "yaml")
    (coordinator / "job.yaml").write_text(job)
    master = start("coordinator", january)
    master.until("listening")
    servers["zurich"] = set_up("zurich")  # added to a master that is running
    master.until(lambda: master.output.count("listening") == 2)  # with three members, the job has secure sums
    id = audit(coordinator / "fed", "started")[-1]["job"]
    for site in SITES:
        master.until(f"the site {site} has yet to approve the job {id}")
    assert f"yet to approve the job {id}: cleveland, va, zurich" in start("coordinator", status).wait(0)
    for site in SITES:
        shown = start(site, approve, ID=id).wait(0)
        assert f"{id}  pending" in shown and "every sum has exactly these 3 sites" in shown
    master.wait(0)
    last = lines(coordinator / "runs" / "january")[-1]
    assert (last["round"], last["clients"], last["examples"]) == (20, 3, 135) and last["validation"]["accuracy"] > 0.8
    assert {bits(home[site] / "site" / "runs" / id) for site in SITES} == {bits(coordinator / "runs" / "january")}

    # One site renews while it is served, and one is started again, as after an upgrade.
    before = (home["va"] / "site" / "certificate.pem").read_bytes()
    invite("va", renew, rejoin)
    assert (home["va"] / "site" / "certificate.pem").read_bytes() != before
    servers["cleveland"].signal(signal.SIGTERM)
    servers["cleveland"].wait(0)
    servers["cleveland"] = start("cleveland", serve)
    write_table(home["va"] / "heart.csv", 80, "va")
    write_table(home["zurich"] / "heart.csv", 61, "zurich")  # its one new patient waits
    start("coordinator", february).wait(0)
    assert lines(coordinator / "runs" / "february")[-1]["examples"] == 150
    for site in SITES:
        runs = home[site] / "site" / "runs"
        assert [bits(runs / name) for name in (f"{id}.1", id)] == [
            bits(coordinator / "runs" / month) for month in ("january", "february")
        ]
        assert len(audit(home[site] / "site", "approved")) == 1
        assert not {"refused", "held", "error"} & {line["event"] for line in audit(home[site] / "site")}

    asking = start("coordinator", stats)
    for site in SITES:
        asking.until(f"the site {site} has yet to approve")
        start(site, approve, ID=audit(coordinator / "fed", "started")[-1]["job"]).wait(0)
    asking.wait(0)
    sites = json.loads((coordinator / "stats.json").read_text())["sites"]
    assert {site: sites[site]["examples"] for site in sites} == {"cleveland": 60, "va": 80, "zurich": 60}

    listed = start("coordinator", remove).wait(0)
    assert [row.split()[:2] for row in listed.splitlines()[-3:]] == [
        ["cleveland", "member"],
        ["va", "member"],
        ["zurich", "removed"],
    ]
