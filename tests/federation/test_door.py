"""A master looks for what rides beside a site's releases. The sites are real, and in this process."""

import os
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from fedloom.config.job import Job
from fedloom.dpsgd import accountant
from fedloom.errors import UnskippableError
from fedloom.evaluation.metrics import Totals
from fedloom.federation.disclosure import describe
from fedloom.privacy.releases import declare
from fedloom.protos import control_pb2 as pb
from fedloom.secure import census
from fedloom.secure.messages import MASKED, Answer, Terms
from fedloom.secure.values import SCALE
from fedloom.worker.door import Door
from fedloom.worker.work import WorkOutput
from support.federation import TABLE, audit, offered
from support.jobs import merged
from support.site_master import Heard, Master
from support.sums import open_sum

SECURE = merged(TABLE, {"server": {"aggregate": "secure"}, "task": {"standardize": False}})
PRIVACY = {"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}


def answer_of(result):
    return Answer.model_validate_json(result.answer)


def ages(site):
    return np.loadtxt(site.folder / "heart.csv", delimiter=",", skiprows=1, usecols=2)


def overflowing_above(age):
    def craft(weights):
        weights["parameters"].zero_()
        weights["parameters"][0] = torch.finfo(torch.float32).max / age

    return craft


def first_sum(masters, craft):
    """Each site trains, and the master opens the sum that has the census."""
    members = [answer_of(master.ask(craft=craft)[0]).member for master in masters]

    def ask(step, take):
        for master in masters:
            result, upload, _ = master.step(step)
            take(answer_of(result), upload[MASKED].numpy().view(np.uint32) if upload else None)

    return open_sum(Terms(run="run", round=1, purpose=SCALE, members=members, slots=census.SLOTS), ask)


@pytest.fixture
def masters(consortium):
    """Gives a master for each of so many sites, which have approved one secure job."""
    with ExitStack() as stack:

        def admit(count):
            sites = [consortium.site(name) for name in "abcd"[:count]]
            found = [Master(offered(site, SECURE)) for site in sites]
            for master in found:
                master._welcome = found[0]._welcome
            return [stack.enter_context(master).admit() for master in found]

        yield admit


@pytest.mark.parametrize("state", ["reset", "keep"])
def test_weights_that_overflow_above_an_age_do_not_find_the_oldest_patient(consortium, caplog, state):
    site = consortium.site("va")
    changes = {"task": {"metrics": ["accuracy", "auroc"]}, "client": {"batch_size": 60, "state": state}}
    job = offered(site, SECURE, **changes)
    heard, diverged = [], []
    for threshold in (ages(site).max() - 0.1, 1e30):
        caplog.clear()
        with Master(job) as master:
            result, upload, _ = master.admit().ask(craft=overflowing_above(threshold))
        answer = answer_of(result)
        result.answer = b""  # its tag follows from the model
        heard.append((master.said, upload, answer.slots, answer.member.cohort))
        diverged.append("its update is not finite" in caplog.text)
    assert diverged == [True, False]
    assert heard[0] == heard[1]


def test_clients_that_diverge_are_counted_in_the_sum(masters):
    three = masters(3)
    oldest = sorted(ages(master.egress.job.site).max() for master in three)
    found = census.Census.read(first_sum(three, overflowing_above(oldest[0] - 0.1)))
    assert (found.sites, found.uncounted) == (0, {"not finite": 3})
    found = census.Census.read(first_sum(three, overflowing_above(1e38)))
    assert (found.sites, found.uncounted) == (3, {})


def test_a_site_that_is_given_no_client_does_not_pass_for_one_of_three(masters):
    [master] = masters(1)
    assert not master.ask(clients=[])[0].answer


def test_a_tensor_that_the_job_does_not_use_makes_no_new_model(masters):
    [master] = masters(1)
    with pytest.raises(Heard, match="has the tensor 'unused', which the job does not use"):
        master.ask(craft=lambda weights: weights.update(unused=torch.zeros(1)))


def test_two_jobs_tags_do_not_tell_whether_a_patient_has_an_age(consortium):
    site = consortium.site("va")

    def tag(age):
        with Master(offered(site, SECURE, task={"missing": {"age": [age]}})) as master:
            return answer_of(master.admit().ask()[0]).member.tag

    absent, also_absent, present = tag(200.0), tag(201.0), tag(float(ages(site)[0]))
    assert len({absent, also_absent, present}) == 3
    assert tag(200.0) == absent  # a sum that has broken off can be taken up again


@pytest.mark.parametrize("budget", [{}, {"epsilon": 9}])
def test_under_masks_the_privacy_spent_does_not_tell_the_size(consortium, budget):
    told = set()
    for rows in (260, 303, 500):
        job = offered(consortium.site(f"s{rows}", rows), SECURE, privacy=PRIVACY | budget)
        with Master(job) as master:
            result = master.admit().ask()[0]
        told.add((result.epsilon, result.budget_spent))
        assert result.epsilon >= accountant.epsilon([accountant.Steps(16 / rows, 1.0, -(-rows // 16))], 1e-5)
    assert len(told) == 1


def test_the_kind_of_an_error_stays_at_a_site_that_uses_masks(consortium):
    with Master(offered(consortium.site("va"), SECURE)) as master, pytest.raises(Heard, match=r"^an error at the site"):
        master.admit().ask(craft=lambda weights: weights.update(parameters=torch.zeros(1, 1, 2)))
    assert not master.said[-1].failure.bad_input


def test_updates_may_have_masks_while_figures_are_open(consortium):
    site = consortium.site("va", 90)
    job = offered(site, SECURE, task={"validation": 0.3}, eval={"per_client": True})
    with Master(job) as master:
        trained, upload, totals = master.admit().ask()
        validated, _, figures = master.ask(pb.Work.VALIDATION)
    assert answer_of(trained).member and not (upload or totals.count or trained.clients[0].metrics)
    assert figures.count == 27 and "accuracy" in validated.clients[0].metrics
    kinds = [line["kinds"] for line in audit(site.folder, "release")]
    assert kinds == [{"update": "masked", "training": "masked"}, {"validation": "plain"}]
    shown = describe(job, site.settings())
    assert shown.startswith("The updates leave under masks, but the master will see each client's figures")
    assert "- update (masked): In each of 3 rounds" in shown and "- validation (plain): " in shown


@pytest.mark.parametrize(
    ("keys", "kind", "refusal"),
    [
        ({"eval": {"every": 0}}, pb.Work.VALIDATION, "declares no such release"),
        ({}, pb.Work.STATS, "declares no such release"),
        ({"privacy": PRIVACY}, pb.Work.TRAIN, "none was paid for"),
        ({"server": {"aggregate": "secure"}}, pb.Work.TRAIN, "declares masks"),
    ],
)
def test_nothing_leaves_in_another_kind_than_the_declared_one(keys, kind, refusal):
    door = Door(declare(Job(task="any", rounds=1, **keys)))
    with pytest.raises(UnskippableError, match=refusal):
        door.release(pb.Work(kind=kind), WorkOutput(pb.Result(), Totals(), {"parameters": torch.ones(1)}))


def test_what_the_door_does_not_know_stays_behind():
    door = Door(declare(Job(task="any", rounds=1, privacy=PRIVACY)))
    report = pb.ClientReport(client="a", examples=7, metrics={"loss": 0.3})
    result = pb.Result(clients=[report], counts={"ill": 2}, peak_allocated=5, answer=b"41.5")
    released = door.release(pb.Work(), WorkOutput(result, Totals(7.0), {}, noisy=True))
    assert released == (pb.Result(clients=[pb.ClientReport(client="a", examples=7)]), Totals(), {})


def test_a_trait_of_a_few_rows_is_not_in_a_plain_update(consortium):
    """Two patients are on a rare ward, and have the only 1 of a column."""
    task = {"features": ["age", "hiv", "ward"], "categories": {"ward": ["oncology", "cardiology", "burns"]}}
    heard = []
    for with_trait in (2, 0):
        site = consortium.site(f"with-{with_trait}")
        table = site.folder / "heart.csv"
        rows = ["age,hiv,ward,ill"]
        for row in range(60):
            ward = "oncology" if row < 40 else "cardiology"
            rows.append(f"{40 + row},1,burns,1" if row < with_trait else f"{40 + row},0,{ward},{int(row < 30)}")
        table.write_text("\n".join(rows) + "\n")
        with Master(offered(site, TABLE, task=task, client={"batch_size": 60})) as master:
            heard.append(master.admit().ask(craft=lambda weights: weights["parameters"].zero_()))
    (hidden, upload, _), (nothing_to_hide, usual, _) = heard
    torch.testing.assert_close(upload, usual)
    assert (dict(hidden.counts), dict(nothing_to_hide.counts)) == ({"blanked_columns": 2}, {})


def test_the_account_names_the_jobs_that_had_no_noise(consortium):
    site = consortium.site("va")
    plain, private = offered(site, TABLE), offered(site, TABLE, privacy=PRIVACY, task={"standardize": False})
    for job in (private, plain):
        assert "This ε leaves out" not in describe(private, site.settings())
        with Master(job) as master:
            master.admit().ask()
    assert f"jobs without DP-SGD have told of it: {plain.id}\n" in describe(private, site.settings()).replace("'", "")


def test_under_masks_many_cells_that_cannot_be_read_are_still_an_error(consortium, caplog):
    site = consortium.site("va")
    table = site.folder / "heart.csv"
    table.write_text(table.read_text() + "MRN1,oncology,old,200,1\n" * 9)
    with Master(offered(site, SECURE)) as master:
        master.admit()
    assert "9 of the cells cannot be read" in caplog.text
    table.write_text(table.read_text() + "MRN1,oncology,old,200,1\n")
    with Master(offered(site, SECURE)) as master, pytest.raises(Heard, match="an error at the site"):
        master.admit()


def test_a_sum_without_a_member_is_refused_even_on_a_model_that_differs_in_one_bit(masters):
    four = masters(4)
    assert census.Census.read(first_sum(four, lambda weights: weights["parameters"].zero_())).sites == 4
    with pytest.raises(Heard, match="the sum lacks"):
        first_sum(four[:3], lambda weights: weights["parameters"].zero_()[0].fill_(1e-45))


def test_the_operator_is_shown_a_cell_that_the_job_would_pass_over(consortium, cli):
    site = consortium.site("va")
    table = site.folder / "heart.csv"
    table.write_text(table.read_text() + "MRN1,oncology,old,200,1\n")
    last = cli("site", "show", "va", offered(site, SECURE).id).splitlines()[-1]
    assert "line 62, column 'age'" in last


def test_a_master_cannot_ask_without_limit_by_offering_jobs(consortium):
    site = consortium.site("va", approve="builtin", daily_jobs=2)
    jobs = [offered(site, TABLE, seed=seed) for seed in range(3)]
    assert [job.status(site.settings()).state for job in jobs] == ["approved", "approved", "pending"]
    assert "policy.daily_jobs" in jobs[2].status(site.settings()).reason
    for job in jobs:
        os.utime(site.folder / "jobs" / job.id / "offer.json", (0, 0))
    assert offered(site, TABLE, seed=3).status(site.settings()).state == "approved"
