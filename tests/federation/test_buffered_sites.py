"""Buffered rounds in a federation."""

from support.federation import TABLE, states
from support.jobs import bits, lines, write_job


def test_sites_serve_a_buffered_run_and_its_replay_under_one_approval(consortium, cli, tmp_path):
    keys = {"rounds": 12, "asynchronous": {"buffer": 1}, "client": {"steps": 2}}
    job = write_job(tmp_path, TABLE, **keys)
    sites = [consortium.site(name, rows, approve="builtin") for name, rows in (("va", 32), ("zurich", 48))]
    for site in sites:
        cli.start("site", "serve", site.folder)
    cli("master", job, "--federation", "fed")
    assert max(line["staleness"]["max"] for line in lines(tmp_path / "run")[1:]) > 0
    cli("master", job, "--federation", "fed", "out=again", "asynchronous.replay=run")
    assert bits(tmp_path / "again") == bits(tmp_path / "run")
    assert [states(site) for site in sites] == [["done"], ["done"]]
