"""Example-level privacy at a site, against a master that asks for what it likes."""

import json
import shutil

import pytest
import torch

from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.federation.disclosure import describe
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.quiet import _warn
from fedloom.protos import control_pb2 as pb
from support.federation import TABLE, configure, offered, states, write_table
from support.jobs import bits, lines, merged, write_job
from support.processes import wait_until
from support.site_master import Heard, Master

TERMS = {"unit": "example", "clip": 1.0, "noise": 2.0, "delta": 1e-5}
PRIVATE = merged(TABLE, {"task": {"standardize": False}, "privacy": TERMS, "rounds": 50})
ROUND = Steps(16 / 60, 2.0, 4)
#: It pays for three rounds on 60 rows, and not for four.
BUDGET = 2.6


@pytest.fixture
def site(consortium):
    assert epsilon([ROUND] * 3, 1e-5) < BUDGET < epsilon([ROUND] * 4, 1e-5)
    return consortium.site("va", approve="builtin", max_epsilon=BUDGET)


def first_round(job, run="run", change=lambda model: None):
    """From a worker that has just started."""
    master = Master(job, approve=False)
    master._welcome.run = run
    with master:
        with torch.no_grad():
            change(master.admit()._worker._executor.model.module)
        result, upload, _ = master.ask()
    return result, upload["parameters"]


def nudge(model):
    model[1].bias[0] += 1e-6


def test_only_an_exact_replay_repeats_its_noise_and_is_free(site):
    job = offered(site, PRIVATE)
    result, upload = first_round(job)
    assert (result.epsilon, result.budget_spent) == (epsilon([ROUND], 1e-5), False)
    for run in ("run", "other"):
        again, same = first_round(job, run)
        assert (again.epsilon, same.tolist()) == (result.epsilon, upload.tolist())
    assert f"heart: ε = {result.epsilon:.3f} of 2.6" in describe(job, site.settings())
    for asked, may_run_out in ((2.6, True), (0.01, False)):
        later = offered(site, PRIVATE, privacy={"epsilon": asked})
        assert ("may end early" in describe(later, site.settings())) == may_run_out

    on_another_model, other = first_round(job, change=nudge)
    assert on_another_model.epsilon == epsilon([ROUND] * 2, 1e-5)
    # Nobody is 200, so the data is the same. The same upload would say so.
    last, probing = first_round(offered(site, PRIVATE, task={"missing": {"age": [200]}}), "third")
    assert min((other - upload).norm(), (probing - upload).norm()) > 1e-3
    assert (last.epsilon, last.budget_spent) == (result.epsilon, True)

    with pytest.raises(Heard, match=r"policy.max_epsilon: this round would take 'heart' past its budget of 2.6"):
        first_round(offered(site, PRIVATE, seed=1), "fourth")
    assert first_round(job, "fifth")[1].tolist() == upload.tolist()


def test_the_budget_stays_with_the_data_and_leaves_other_data_alone(site):
    with Master(offered(site, PRIVATE)) as master:
        assert [master.admit().ask()[0].budget_spent, *(master.ask(round=n)[0].budget_spent for n in (2, 3))] == [
            *(False, False, True)
        ]
        with pytest.raises(Heard, match=r"past its budget.*rounds=3"):
            master.ask(round=4)
    assert [message.WhichOneof("kind") for message in master.said[-2:]] == ["begin", "failure"]
    write_table(site.folder / "lung.csv", 60)
    write_table(site.folder / "heart.csv", 61)
    configure(site, {"renamed": "heart.csv", "lung": "lung.csv"}, approve="builtin", max_epsilon=BUDGET)
    with pytest.raises(Heard, match="take 'renamed' past"):
        first_round(offered(site, PRIVATE, task={"data": ["site:lung", "site:renamed"]}))
    assert first_round(offered(site, PRIVATE, task={"data": "site:lung"}))[0].epsilon > 0


def test_a_result_has_nothing_from_the_data_but_the_upload(site):
    def spoil(model):
        model[1].weight[0, 0] = 3e38  # every example's loss overflows

    for change in (nudge, spoil):
        result, upload = first_round(offered(site, PRIVATE, eval={"per_client": True}), change.__name__, change)
        del result.tensors[:]
        result.ClearField("enclosed")
        report = pb.ClientReport(client="va/0", examples=60, steps=4)
        assert result == pb.Result(clients=[report], totals=pb.Totals(), epsilon=epsilon([ROUND], 1e-5))
        assert upload.isfinite().all()


@pytest.mark.parametrize(
    "task",
    [
        {"classes": [0, 7], "class_weights": [1, 2]},
        {"features": ["age", "ward"], "categories": {"ward": ["oncology"]}},
        {"features": ["mrn"]},
        {"target": "mrn", "classes": None},
    ],
    ids=str,
)
def test_a_list_that_lacks_a_value_does_not_tell_the_master_so(site, caplog, task):
    _warn.cache_clear()  # it warns once in a process
    job = offered(site, PRIVATE, task=task)
    assert first_round(job)[0].clients[0].outcome == pb.ClientReport.DONE
    assert "the job cannot read some cells" in caplog.text
    configure(site, approve="builtin", require="example_privacy")
    assert first_round(job)[0].clients[0].outcome == pb.ClientReport.DONE


@pytest.mark.parametrize("columns", [["Doe", "55", "1"], ["Doe", "other", "1"]])
def test_a_row_that_is_given_as_the_columns_names_still_counts(site, columns):
    """Else the size, or a failure, would tell whether that row is there."""
    (site.folder / "heart.csv").write_text("Roe,60,0\n" * 30 + "Doe,55,1\n" + "Roe,60,0\n" * 29)
    job = offered(site, PRIVATE, task={"columns": columns, "features": ["Doe"], "target": "1"})
    assert first_round(job)[0].clients[0].examples == 60


def test_a_header_below_a_title_is_not_looked_for(site, caplog):
    (site.folder / "heart.csv").write_text("Ward 7\n" + (site.folder / "heart.csv").read_text())
    with pytest.raises(Heard, match="an error at the site"):
        first_round(offered(site, PRIVATE))
    assert "line 2: here the header must be the first line" in caplog.text


def test_a_row_of_an_unlisted_class_has_no_gradient(site):
    (site.folder / "heart.csv").write_text("age,chol,ill\n" + "50,200,2\n" * 60)
    configure(site, approve="builtin", max_epsilon=1e30)
    assert first_round(offered(site, PRIVATE, privacy={"noise": 1e-9}))[1].abs().max() < 1e-7


@pytest.mark.parametrize(
    ("changes", "required", "budgeted"),
    [
        ({}, "", ""),
        ({"privacy": None}, "Set privacy.unit: example", "Set privacy.unit: example"),
        ({"privacy": {"unit": "client"}}, "Set privacy.unit: example", "Set privacy.unit: example"),
        ({"task": {"validation": 0.3}}, "", ""),
        ({"task": {"partition": {"name": "column", "column": "ward"}}}, "", "task.partition reads the examples"),
        ({"task": {"partition": {"clients": 2}}}, "", ""),
    ],
)
def test_what_a_policy_refuses_unseen(site, changes, required, budgeted):
    job = offered(site, PRIVATE, **changes)
    for key, value, reason in (("require", ["example_privacy"], required), ("max_epsilon", 3, budgeted)):
        configure(site, approve="builtin", **{key: value})
        status = job.status(site.settings())
        assert status.state == ("refused" if reason else "approved")
        assert not reason or (status.reason.startswith(f"policy.{key}: ") and reason in status.reason)


def test_statistics_without_noise_are_refused(site):
    job = SiteJob.receive(site, Offer(offered(site, TABLE).offer().settings, {}, stats=True).content)
    assert "Set privacy.unit: example" in job.status(site.settings()).reason


def test_without_a_budget_a_person_must_approve_little_noise(site):
    configure(site, approve="builtin")
    job = offered(site, PRIVATE, privacy={"noise": 0.01})
    with pytest.raises(Heard, match=r"has yet to approve the job: policy.min_examples"):
        first_round(job)
    job.approve()
    assert first_round(job)[0].epsilon > 1000


def test_a_federation_stops_at_the_smallest_budget_and_hands_over_its_model(consortium, site, cli, tmp_path):
    other = consortium.site("zurich", 100, approve="builtin", require="example_privacy")
    job = write_job(tmp_path, PRIVATE, privacy={"noise": 2.0, "epsilon": 50})
    for one in (site, other):
        cli.start("site", "serve", one.folder)
    cli("master", job, "--federation", consortium.federation.folder)
    assert [line["epsilon"] for line in lines(tmp_path / "run")] == [epsilon([ROUND] * n, 1e-5) for n in range(4)]
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["reason"] == "privacy budget"
    wait_until(lambda: states(site) == ["done"], "the model at the site")

    before = bits(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    cli("master", job, "--federation", consortium.federation.folder)
    assert bits(tmp_path / "run") == before
    output = cli("master", job, "seed=1", "out=next", "--federation", consortium.federation.folder, code=2)
    assert "policy.max_epsilon: this round would take 'heart' past its budget" in output
