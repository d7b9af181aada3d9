"""The commands of docs/federation.md as written, on hosts that take no connection and see only their own files."""

import json
import shlex
import shutil
import signal
from string import Template

from support.federation import audit, needs_landlock, write_table
from support.jobs import bits, lines
from support.lab import NODES
from support.pages import blocks_on, commands_on
from support.processes import Process

NO_WAY_IN = """table inet wall {
    chain in { type filter hook input priority 0; policy drop; ct state established accept; }
}"""
HOSTS = {"coordinator": "head", **dict(zip(("va", "cleveland", "zurich"), NODES, strict=True))}
SITES = list(HOSTS)[1:]
HOSTS["ana"] = NODES[0]


@needs_landlock
def test_from_nothing_to_a_monthly_job(lab, cli, tmp_path):
    found, init, add, join, serve, init_user, join_user, *of_a_study = commands_on("federation.md")
    january, approve, fetch, february, stats, remove, renew, rejoin, verify = of_a_study
    home = {party: tmp_path / party for party in HOSTS}
    coordinator, ana = home["coordinator"], home["ana"]
    for folder in home.values():
        folder.mkdir()

    def start(party, block, site=None, **variables):
        name = site or party
        block = block.replace("--name va", f"--name {name}").replace("va.invite", f"{name}.invite")
        host = lab.on(HOSTS[party], hide=[folder for other, folder in home.items() if other != party])
        if ">" in block:
            return lab.start(*host, "bash", "-ec", block, folder=home[party], env=variables)
        # Without a redirection it needs no shell, and a warm process saves importing torch.
        log, process = tmp_path / f"block-{len(cli.started)}.log", None
        for line in Template(block).substitute(variables).splitlines()[1:]:
            program, *arguments = shlex.split(line)
            assert program == "fedloom"
            if process:
                process.wait(0)
            process = Process(arguments, home[party], log, prefix=host)
            cli.started.append(process)
        return process

    def invite(site, adding, joining):
        shutil.copy(home[site] / ("ana" if site == "ana" else "site") / "request.pem", coordinator)
        printed = start("coordinator", adding, site).wait(0)
        shutil.copy(coordinator / f"{site}.invite", home[site])
        joined = start(site, joining).wait(0)
        assert joined.splitlines()[1:3] == printed.splitlines()[1:]  # the fingerprints
        return joined

    def set_up(site):
        lab.hosts("run", HOSTS[site], "nft", NO_WAY_IN)
        write_table(home[site] / "heart.csv", 60, site)
        start(site, init).wait(0)
        invite(site, add, join)
        return start(site, serve)

    def offered_to_all():
        """The id of the newest offer, once each site has it."""

        def newest():
            id = audit(coordinator / "fed", "queued")[-1]["job"]
            return all(f"the site {site} has yet to approve the job {id}" in served.output for site in SITES) and id

        return served.until(newest)

    served = start("coordinator", found)
    served.until("serving the federation")
    servers = {site: set_up(site) for site in SITES[:2]}
    start("ana", init_user).wait(0)
    assert [row.split()[0] for row in invite("ana", add, join_user).splitlines()[3:]] == ["cleveland", "va"]
    [job] = blocks_on("federation.md", "yaml")
    (ana / "job.yaml").write_text(job)
    run, row = start("ana", january).wait(0).splitlines()
    assert run == "1" and "waiting" in row and "Heart risk" in row
    served.until("the site va has yet to approve")
    servers["zurich"] = set_up("zurich")  # with three members, the job is offered anew, with secure sums
    served.until(lambda: len(audit(coordinator / "fed", "queued")) == 2)
    id = offered_to_all()
    for site in SITES:
        shown = start(site, approve, ID=id).wait(0)
        assert f"{id}  pending" in shown and "every sum has exactly these 3 sites" in shown
    served.until("run 1 has finished")
    start("ana", fetch).wait(0)
    last = lines(ana / "runs" / "january")[-1]
    assert (last["round"], last["clients"], last["examples"]) == (20, 3, 135) and last["validation"]["accuracy"] > 0.8
    assert {bits(home[site] / "site" / "runs" / id) for site in SITES} == {bits(ana / "runs" / "january")}

    # One site renews while it is served, and one is started again, as after an upgrade.
    before = (home["va"] / "site" / "certificate.pem").read_bytes()
    invite("va", renew, rejoin)
    assert (home["va"] / "site" / "certificate.pem").read_bytes() != before
    servers["cleveland"].signal(signal.SIGTERM)
    servers["cleveland"].wait(0)
    servers["cleveland"] = start("cleveland", serve)
    write_table(home["va"] / "heart.csv", 80, "va")
    write_table(home["zurich"] / "heart.csv", 61, "zurich")  # its one new patient waits
    start("ana", february).wait(0)
    assert lines(ana / "runs" / "february")[-1]["examples"] == 150
    for site in SITES:
        runs = home[site] / "site" / "runs"
        assert [bits(runs / name) for name in (f"{id}.1", id)] == [
            bits(ana / "runs" / month) for month in ("january", "february")
        ]
        assert len(audit(home[site] / "site", "approved")) == 1
        assert not {"refused", "held", "error"} & {line["event"] for line in audit(home[site] / "site")}

    asking = start("ana", stats)
    asking.until(lambda: audit(coordinator / "fed", "queued")[-1]["run"] == "3")
    id = offered_to_all()
    for site in SITES:
        start(site, approve, ID=id).wait(0)
    asking.wait(0)
    sites = json.loads((ana / "stats.json").read_text())["sites"]
    assert {site: sites[site]["examples"] for site in sites} == {"cleveland": 60, "va": 80, "zurich": 60}

    listed = start("coordinator", remove).wait(0)
    assert [row.split()[:2] for row in listed.splitlines()[-4:]] == [
        ["cleveland", "member"],
        ["va", "member"],
        ["zurich", "removed"],
        ["ana", "member"],
    ]
    assert "is whole" in start("coordinator", verify).wait(0)
