"""Scoring a model at the sites: as a job, at one site, and at a site that never trains."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from fedloom import Algorithm, InputError
from fedloom.config.jobfile import load_job
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.disclosure import describe
from fedloom.federation.egress import EgressFilter
from fedloom.federation.policy import PolicyRefusal
from fedloom.federation.site_rules import ApprovedWork
from fedloom.launch.eval_at_sites import SiteRun, _evaluation_job, evaluate_in_federation
from fedloom.launch.evaluate import score
from fedloom.launch.load import load_program
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from support.federation import TABLE, audit, configure, offered, take_part, write_table
from support.jobs import lines, merged, write_job

JOB = merged(TABLE, {"task": {"validation": 0.4, "metrics": ["auroc"]}, "rounds": 1})


def with_all(sites, master):
    jobs = [part.result() for part in [take_part(site, master) for site in sites]]
    master.wait()
    return jobs


def loss_at(site, model_file, parts):
    """By plain torch, on the training data, the validation data or both."""
    task = load_program(merged(JOB, {"task": {"data": str(site.folder / "heart.csv")}})).build_task()
    data = {"training": task.clients()["heart"], "validation": task.validation_data("heart")}
    inputs, labels = torch.utils.data.default_collate([row for part in parts for row in data[part]])
    model = task.model().eval()
    model.load_state_dict(load_file(model_file))
    return torch.nn.functional.cross_entropy(model(inputs), labels).item()


def test_a_site_is_held_out_and_then_all_sites_score_the_model(consortium, cli, tmp_path):
    sites = [consortium.site(name, rows=100) for name in ("a", "b", "va")]
    job = write_job(tmp_path, JOB, eval={"holdout": "va"})
    jobs = with_all(sites, cli.start("master", job, "--federation", "fed"))
    model = tmp_path / "run" / "model.safetensors"
    line = lines(tmp_path / "run")[-1]
    assert line["clients"] == 2
    assert line["holdout"]["loss"] == pytest.approx(loss_at(sites[2], model, ["training", "validation"]), rel=1e-5)
    subjects = {subject for line in audit(sites[2].folder, "release") for subject in line["kinds"]}
    assert subjects == {"holdout", "sizes", "test"}
    assert "such a study has open updates and figures" in describe(jobs[0], sites[0].settings())

    own = [loss_at(site, model, ["validation"]) for site in sites]
    assert score(SiteRun(jobs[0].model, jobs[0].model.parent, []))["validation"]["loss"] == pytest.approx(own[0])
    at_va = json.loads(cli("eval", jobs[2].model.parent))
    assert at_va["holdout"] == pytest.approx(line["holdout"], abs=0.01)

    master = cli.start("eval", "run", "--federation", "fed", "eval.holdout=[]")
    jobs = with_all(sites, master)
    [line] = lines(tmp_path / "run-eval")
    assert line["validation"]["loss"] == pytest.approx(sum(own) / 3, rel=1e-5)
    assert json.dumps(line["intervals"]) in master.output
    assert "validation calibration" in (tmp_path / "run-eval" / "report.html").read_text()
    shown = describe(jobs[0], sites[0].settings())
    assert "figures only in a sum of 3" in shown and "Nothing is trained" in shown and "update (" not in shown
    released = [line["kinds"] for line in audit(sites[0].folder, "release") if line["job"] == jobs[0].id]
    assert {kind for kinds in released for kind in kinds.values()} == {"masked"}


WITH_TEST_SETS = """
from fedloom.tasks.tabular import Csv

class Mine(Csv):
    def test_sets(self):
        return {"again": self.test_data()}
"""


def test_sites_score_named_sets_and_own_models_under_masks(consortium, cli, tmp_path):
    sites = [consortium.site(name) for name in "abc"]
    for site in sites:
        write_table(site.folder / "later.csv", 30, f"later {site.name}")
        configure(site, {"heart": "heart.csv", "later": "later.csv"})
    (tmp_path / "mine.py").write_text(WITH_TEST_SETS)
    job = write_job(tmp_path, JOB, task={"name": "mine.py:Mine", "test": "site:later"}, algorithm="ditto")
    jobs = with_all(sites, cli.start("master", job, "--federation", "fed"))
    line = lines(tmp_path / "run")[-1]
    assert line["tests"] == {"again": line["test"]}
    own = [score(SiteRun(job.model, job.model.parent, []))["test"]["loss"] for job in jobs]
    assert line["personal_test"]["loss"] == pytest.approx(sum(own) / 3, rel=1e-5)
    assert "personal_test (masked)" in describe(jobs[0], sites[0].settings())
    with pytest.raises(InputError, match="models of their own"):
        evaluate_in_federation(tmp_path / "run", [], tmp_path / "fed", None)


def test_an_evaluation_keeps_the_runs_privacy_and_names_no_path_of_the_coordinator(consortium, tmp_path):
    settings = tmp_path / "fed" / "federation.yaml"
    settings.write_text(yaml.safe_dump(yaml.safe_load(settings.read_text()) | {"data": {"heart": "own.csv"}}))
    privacy = {"unit": "example", "clip": 1, "epsilon": 3, "delta": 1e-5, "rounds": 20}
    trained = load_job(merged(JOB, {"task": {"data": str(tmp_path / "fed" / "own.csv")}, "privacy": privacy})).job
    for name in ("run/job.yaml", "run/model.safetensors", "run-eval/job.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    job = _evaluation_job(trained, tmp_path / "run", Federation(tmp_path / "fed"))
    assert (job["task"]["data"], job["privacy"]["epsilon"]) == ("site:heart", 3)
    assert job["out"] == str(tmp_path / "run-eval-2")


@pytest.mark.parametrize(
    ("kind", "client", "allowed"),
    [("TRAIN", "va/0", False), ("VALIDATION", "va/0", False), ("HOLDOUT", "va/1", False), ("HOLDOUT", "va/0", True)],
)
def test_a_site_holds_the_master_to_the_holdout(consortium, kind, client, allowed):
    job = offered(consortium.site("va"), JOB, eval={"holdout": "va/0"})
    settings = job.offer().job
    workload = SimpleNamespace(job=settings, ids=["va/0", "va/1"])
    rule = ApprovedWork(workload, Plan(settings, Algorithm(), None), EgressFilter(job))
    work = pb.Work(kind=kind, round=1, clients=[client])
    with nullcontext() if allowed else pytest.raises(PolicyRefusal, match="approved job does not have"):
        rule.check_work(work)
