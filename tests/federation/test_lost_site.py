"""A federation with secure sums, one of whose four sites is killed and never comes back."""

import json
from types import SimpleNamespace

import pytest

from fedloom.config.job import Job
from fedloom.federation.attendance import Attendance
from fedloom.federation.jobs import jobs_of
from fedloom.federation.reports import SiteReports
from fedloom.report.wording import status_text
from support.federation import TABLE, audit, take_part
from support.jobs import lines, write_job

SIZES = {"a": 40, "b": 60, "c": 80, "va": 160}
ROUNDS = 14


@pytest.fixture
def sites(consortium):
    return [consortium.site(name, rows) for name, rows in SIZES.items()]


def test_with_min_sites_the_others_finish_and_the_best_model_is_a_trained_one(sites, cli, tmp_path):
    *others, lost = sites
    keys = {"task": {"validation": 0.25}, "round": {"min_sites": 3}, "cluster": {"heartbeat_timeout": 4}}
    master = cli.start("master", write_job(tmp_path, TABLE, rounds=ROUNDS, **keys), "--federation", "fed")
    parts = [take_part(site, master) for site in others]
    serving = cli.start("site", "serve", lost.folder)
    serving.until("waits for approval")
    jobs_of(lost)[-1].approve()
    master.until(lambda: len(lines(tmp_path / "run")) > 1)
    for process in serving.descendants():
        process.kill()
    serving.kill()

    output = master.wait(0)
    assert "secure sums over 'a', 'b', 'c', 'va'" in output and "va did not fetch the model" in output
    assert output.count("closed without") == 1 and output.count("evaluated without") <= 1
    history = lines(tmp_path / "run")
    assert [line["round"] for line in history] == list(range(ROUNDS + 1))
    assert (history[1]["examples"], history[-1]["examples"]) == (255, 135)
    assert history[-1]["left_out"] == {"va/0": "no answer"} and history[-1]["validation"]["accuracy"] > 0.8
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["best"]["round"] > 0
    model = (tmp_path / "run" / "model.safetensors").read_bytes()
    for site, part in zip(others, parts, strict=True):
        assert (site.folder / "runs" / part.result().id / "model.safetensors").read_bytes() == model
        assert not audit(site.folder, "refused")
        assert {kind for line in audit(site.folder, "release") for kind in line["kinds"].values()} == {"masked"}


def test_without_it_the_status_gives_the_choices_that_a_federation_has(sites, consortium):
    job = Job(task="csv", rounds=ROUNDS, server={"aggregate": "secure"})
    master = SimpleNamespace(store=SimpleNamespace(job=job), sites=SimpleNamespace(waiting_for=["va/0"]))
    waiting = {"phase": "training", "round": 3, "rounds": ROUNDS, "seconds_left": 4.0, "waiting_for": ["va/0"]}

    def shown():
        reports = SiteReports(consortium.federation, "job")
        attendance = Attendance(consortium.federation, reports, master, None, lambda: None)
        return status_text(waiting | {"workers": [], "metrics": {}} | attendance.status())

    assert shown().startswith("training: 3 of 14 rounds done\n")
    assert "`fedloom federation remove`" in shown() and "round.min_sites" in shown() and "retire" not in shown()
    consortium.federation.remove("a")
    assert "cannot go on without it" in shown() and "remove" not in shown()
