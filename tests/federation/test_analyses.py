"""Analyses in a federation: the built-in ones need no approval of code, and each site guards its own sums."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import fedloom
from fedloom.analyses.cox import Stratum
from fedloom.analyses.design import CompleteRows, objection_to_weights
from fedloom.analysis import SiteLimits
from fedloom.datasets.partition import Partition
from fedloom.federation.disclosure import describe
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import jobs_of
from fedloom.federation.policy import NeedsApproval, PolicyRefusal
from fedloom.federation.site_analysis import FederationAnalysisSite
from fedloom.federation.site_report import draw_report, pooled_figures
from fedloom.federation.submission import pack
from fedloom.launch import site_job
from fedloom.launch.load import load_program
from fedloom.launch.site import own_cluster
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty
from fedloom.worker.analysis import Answers
from support import patients as own
from support.federation import IMPLIED, TABLE, audit, needs_landlock, offered, states, take_part
from support.jobs import merged, write_job
from support.patients import COX, KAPLAN_MEIER, LOGISTIC, patients, write_columns
from support.processes import wait_until

JOB = merged(LOGISTIC, {"task": {"data": "site:heart"}})
ROW = np.arange(100)


def hospital(consortium, name, seed=0, changes=(), **policy):
    site = consortium.site(name, **policy)
    write_columns(site.folder / "heart.csv", patients(100, seed) | dict(changes))
    return site


def asking(site, job=JOB, members=()):
    """The site's answer to a question, as a master that has made this offer gets it."""
    egress = EgressFilter(offered(site, job, members))
    program = site_job.load_approved(egress, site.settings(), own_cluster(site, []))
    master = load_program(merged(job, IMPLIED))
    settings = json.dumps(master.job.for_workers() | {part.section: part.portable() for part in master.components})
    guard = FederationAnalysisSite(egress, site.settings(), None, nullcontext)
    answers = Answers(program, guard.prepare(program, pb.Welcome(settings=settings)), guard, [], settings)

    def ask(round=1, **question):
        work = pb.Work(kind=pb.Work.STATS, round=round, step=json.dumps(question).encode())
        return json.loads(answers.run(work).result.figures)["sums"]

    return ask


def test_a_built_in_analysis_runs_unattended_under_masks_and_each_site_gets_the_report(consortium, cli, tmp_path):
    # The rare arm has too few rows at each site, and enough at all together.
    arms = np.where(ROW < 6, "c", np.array(["a", "b"])[ROW % 2])
    gaps = np.where(ROW == 50, np.nan, ROW % 3 == 0)
    names = ("va", "zurich", "ohio")
    changes = {"arm": arms, "ill": gaps}
    sites = [hospital(consortium, name, seed, changes, approve="builtin") for seed, name in enumerate(names)]
    for site in sites:
        cli.start("site", "serve", site.folder)
    assert "secure sums over" in cli("master", write_job(tmp_path, JOB), "--federation", "fed")

    tables = [str(site.folder / "heart.csv") for site in sites]
    pooled = fedloom.run(merged(JOB, {"task": {"data": tables}, "cluster": {"workers": 0}, "out": tmp_path / "all"}))
    result = json.loads((tmp_path / "run/analysis.json").read_text())
    assert (result["examples"], result["left_out"]) == (297, 3)
    for name, row in pooled.analysis["coefficients"].items():
        assert result["coefficients"][name] == pytest.approx(row, rel=1e-9)
    for site in sites:
        wait_until(lambda site=site: states(site) == ["done"])
        [job] = jobs_of(site)
        for name in ("analysis.json", "report.html", "coefficients.csv"):
            assert (job.run / name).read_bytes() == (tmp_path / "run" / name).read_bytes()
        releases = audit(site.folder, "release")
        assert len(releases) == json.loads((tmp_path / "run/summary.json").read_text())["sums"]
        assert all(line["kinds"] == {"statistics": "masked"} for line in releases)
    shown = describe(job, site.settings())
    assert "at most 60 different questions" in shown and "second derivatives" in shown and "Code: none" in shown


def test_under_masks_the_master_stops_at_a_small_total(consortium, cli, tmp_path):
    changes = {"arm": np.where(ROW < 4, "c", np.array(["a", "b"])[ROW % 2])}
    sites = [hospital(consortium, f"s{at}", at, changes, min_examples=10 + 5 * (at == 1)) for at in range(3)]
    master = cli.start("master", write_job(tmp_path, JOB), "--federation", "fed")
    for done in [take_part(site, master, polls_at_the_end=False) for site in sites]:
        done.result(60)
    assert "a value of 'arm' in fewer than 15 rows" in master.wait(2)
    assert len(audit(sites[0].folder, "release")) == 1


def test_a_users_analysis_needs_a_person_and_goes_to_the_site(consortium, cli, tmp_path):
    site = hospital(consortium, "va", approve="builtin")
    job = JOB | {"analysis": {"name": f"{own.__file__}:Spread", "column": "age"}}
    assert offered(site, job).status(site.settings()).state == "pending"
    master = cli.start("master", write_job(tmp_path, job), "--federation", "fed")
    done = take_part(site, master).result(60)
    master.wait()
    assert json.loads((done.run / "analysis.json").read_text())["mean"] == pytest.approx(patients(100)["age"].mean())
    assert "class Spread" in describe(done, site.settings())


@pytest.mark.parametrize(
    ("analysis", "changes", "reason"),
    [
        (JOB["analysis"], {"age": np.where(ROW < 14, ROW, np.nan)}, "too few rows: 5 parameters need 15"),
        (JOB["analysis"], {"arm": np.where(ROW < 9, "a", np.array(["b", "c"])[ROW % 2])}, "a value of 'arm'"),
        (JOB["analysis"], {"dose": np.where(ROW < 3, ROW + 2, 1)}, "a value of 'dose'"),
        (JOB["analysis"], {"ill": 1 * (ROW > 8)}, "a value of 'ill'"),
        (COX, {"died": 1 * (ROW < 9)}, "a value of 'died'"),
        (KAPLAN_MEIER, {"arm": np.where(ROW < 9, "a", "b")}, "a value of 'arm'"),
    ],
)
def test_a_site_gives_no_open_sums_of_a_few_rows(consortium, analysis, changes, reason):
    with pytest.raises(PolicyRefusal, match=f"policy.min_examples: .*{reason}"):
        asking(hospital(consortium, "va", 0, changes, approve="builtin"), JOB | {"analysis": analysis})


@pytest.mark.parametrize("analysis", [JOB["analysis"], {"name": "glm", "family": "poisson"}, COX], ids=str)
def test_a_site_refuses_coefficients_that_single_out_a_row(consortium, analysis):
    ask = asking(hospital(consortium, "va", approve="builtin"), JOB | {"analysis": analysis})

    def with_slope(slope):
        if analysis is COX:
            return ask(estimates=[slope, 0, 0, 0])
        return ask(centre=[60, 0, 0, 0], estimates=[0, slope, 0, 0, 0])

    assert set(with_slope(0.03)) == {"log_likelihood", "score", "information"}
    for slope in (20, -20, 1e6, float("nan")):
        with pytest.raises(PolicyRefusal, match="a few rows would outweigh"):
            with_slope(slope)


def test_a_few_late_events_are_no_reason_to_refuse_a_cox_model():
    days = ROW + 1.0
    rows = CompleteRows(patients(100)["age"][:, None], {}, ROW[:0])
    sums = Stratum(rows, days, np.isin(days, [5, 99, 100])).sums(torch.zeros(1, dtype=torch.float64))
    assert objection_to_weights({name: part.numpy() for name, part in sums.items()}, SiteLimits(10, True)) is None


def test_a_site_counts_the_questions_of_a_run(consortium):
    job = JOB | {"analysis": {"name": "glm", "family": "gaussian"}}
    ask = asking(hospital(consortium, "va", approve="builtin"), job)
    for intercept in (0, 1, 2, 1):
        ask(centre=[0] * 4, estimates=[intercept, 0, 0, 0, 0])
    with pytest.raises(NeedsApproval, match="3 sums for analysis"):
        ask()
    with pytest.raises(Faulty):
        ask(round=4)


@pytest.mark.parametrize("aggregate", ["mean", "secure"])
def test_analyses_that_differ_in_a_few_rows_need_a_person(consortium, aggregate):
    site = hospital(consortium, "va", 0, {"weight": np.where(ROW, ROW, np.nan)}, approve="builtin")
    asking(site)
    further = merged(JOB, {"task": {"features": ["age", "arm", "weight"]}, "server": {"aggregate": aggregate}})
    members = [site, consortium.site("b"), consortium.site("c")] if aggregate == "secure" else []
    with pytest.raises(NeedsApproval, match="differ from an earlier one"):
        asking(site, further, members)
    offered(site, further, members).approve()
    ask = asking(site, further, members)
    assert members or ask()["left_out"] == [[], [1]]


@pytest.mark.parametrize("analysis", [LOGISTIC["analysis"], COX, KAPLAN_MEIER], ids=lambda analysis: analysis["name"])
def test_analyses_that_leave_out_as_many_rows_need_a_person_unless_those_are_the_same(consortium, analysis):
    marks = {name: np.where(gap == ROW, np.nan, ROW % 2) for name, gap in {"first": 3, "same": 3, "other": 4}.items()}
    site = hospital(consortium, "va", 0, marks, approve="builtin")

    def using(column):
        grouping = {"by": column} if analysis is KAPLAN_MEIER else {}
        return merged(JOB, {"task": {"features": ["age", "arm", column]}}) | {"analysis": analysis | grouping}

    for column in ("first", "same"):
        assert asking(site, using(column))()["left_out"] == [[], [1]]
    with pytest.raises(NeedsApproval, match="differ from an earlier one"):
        asking(site, using("other"))


def test_a_value_that_is_declared_a_gap_cannot_be_swapped_for_another(consortium):
    site = hospital(consortium, "va", 0, {"age": ROW + 20}, approve="builtin")
    asking(site, merged(JOB, {"task": {"missing": {"age": [119]}}}))
    with pytest.raises(NeedsApproval, match="differ from an earlier one"):
        asking(site, merged(JOB, {"task": {"missing": {"age": [118]}}}))


def test_the_same_rows_need_no_person_however_they_are_dealt_out(consortium):
    changes = {"dose": np.where(ROW == 7, np.nan, ROW), "ward": ROW % 2}
    site = hospital(consortium, "va", 0, changes, approve="builtin")
    for seed, partition in enumerate([None, {"name": "iid", "clients": 2}, {"name": "column", "column": "ward"}]):
        job = merged(JOB, {"task": {"partition": partition}, "seed": seed})
        assert asking(site, job)()["examples"] == [[], [99]]


def test_two_rows_are_told_apart_although_two_targets_deal_them_to_one_place(consortium):
    targets = {"odd": ROW % 2, "late": ROW // 50}
    site = hospital(consortium, "va", 0, {"age": ROW + 20, **targets}, approve="builtin")
    shards = {"name": "shards", "clients": 2, "shards_per_client": 1, "seed": 0}

    def without_its_sixth_row(target):
        row = int(Partition(**shards).indices(100, targets[target])["0"][5])
        return merged(JOB, {"task": {"partition": shards, "target": target, "missing": {"age": [row + 20]}}})

    asking(site, without_its_sixth_row("odd"))
    with pytest.raises(NeedsApproval, match="differ from an earlier one"):
        asking(site, without_its_sixth_row("late"))


@needs_landlock
def test_a_submitted_cox_model_comes_back_with_its_report(consortium, cli, tmp_path):
    site = hospital(consortium, "va", approve="builtin")
    user = consortium.user("ana")
    consortium.serve(cli)
    cli.start("site", "serve", site.folder)
    job = {"task": {"name": "csv", "data": "site:heart", "features": ["age"]}, "analysis": COX}
    [run] = user.submit(pack(write_job(tmp_path, job), []))
    wait_until(lambda: user.run(run).state in ("finished", "failed"))
    assert user.run(run).state == "finished", user.run(run).error
    assert not user.run(run).rounds
    user.fetch(run, tmp_path / "fetched")
    assert json.loads((tmp_path / "fetched/analysis.json").read_text())["events"] == patients(100)["died"].sum()
    assert "Hazard ratio" in (tmp_path / "fetched/report.html").read_text()


def test_the_sites_of_a_trained_run_get_its_report_with_pooled_figures_alone(consortium, cli, tmp_path):
    sites = [consortium.site(name, 100) for name in ("va", "zurich")]
    job = write_job(tmp_path, TABLE, rounds=1, task={"validation": 0.4}, eval={"per_client": True})
    master = cli.start("master", job, "--federation", "fed")
    va, _ = [done.result(60) for done in [take_part(site, master) for site in sites]]
    master.wait()
    assert "zurich" in (tmp_path / "run/metrics.jsonl").read_text()
    assert b"zurich" not in pooled_figures(tmp_path / "run")
    assert "validation accuracy" in (va.run / "report.html").read_text() and list(va.run.glob("*.csv"))


@pytest.mark.parametrize("content", [b"", b"[]", b'{"lines": [3], "summary": {}}', b"[" * 100_000], ids=len)
def test_figures_that_make_no_sense_cost_only_the_report(tmp_path, caplog, content):
    draw_report(content, load_program(TABLE).job, "run", tmp_path)
    assert "give no report" in caplog.text and not (tmp_path / "report.html").exists()


def test_a_site_that_wants_noise_refuses_an_analysis(consortium):
    site = hospital(consortium, "va", approve="builtin", max_epsilon=3)
    assert "an analysis gives exact sums" in offered(site, JOB).status(site.settings()).reason
