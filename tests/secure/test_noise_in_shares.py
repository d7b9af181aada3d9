"""Client-level privacy under masks: whole runs in one process, and real sites under a master that lies."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import dp_accounting
import numpy as np
import pytest
import torch

import fedloom
from fedloom.aggregation.noise_in_shares import CLIENTS, SLOTS, Clipping
from fedloom.config.jobfile import load_job
from fedloom.launch.load import load_program
from fedloom.privacy.releases import Kind, Subject, declare
from fedloom.protos import control_pb2 as pb
from fedloom.secure.messages import DELTA, MASKED, SCALE, Answer, Slot, Terms
from fedloom.secure.threshold import ThresholdServer
from fedloom.worker.parts import open_executor
from fedloom.worker.secure import SecureSite, client_with_own_key
from support.faults import Rig
from support.jobs import PLAIN, bits, merged, weights
from support.own_algorithms import Wide
from support.reference import flat, gradient, seeded, setting
from support.sums import open_sum

SUPPORT = Path(__file__).parents[1] / "support"
WIDE = {"name": f"{SUPPORT / 'own_algorithms.py'}:Wide"}
TERMS = {"clip": 0.05, "noise": 2.0, "delta": 1e-5}
JOB = merged(PLAIN, {"privacy": TERMS, "server": {"aggregate": "secure"}, "checkpoint": {"keep": 9}})
#: A simulation of so large a cohort has next to no noise.
QUIET = {"seed": 0, "cohort": 10**7}
CONNECTION = SimpleNamespace(begin=None, store=None, tick=lambda: None, stepped=lambda client: None)


def costs(sums, noise=2.0):
    reference = dp_accounting.rdp.RdpAccountant(orders=range(2, 257))
    reference.compose(dp_accounting.GaussianDpEvent(noise), sums)
    return pytest.approx(reference.get_epsilon(1e-5))


# Whole runs


@pytest.mark.parametrize("changes", [{}, {"client": {"lockstep": True}}, {"round": {"min_sites": 3, "timeout": 60}}])
def test_without_its_noise_a_run_is_the_mean_of_clipped_deltas(train, changes):
    run = train(merged(JOB, changes), privacy=QUIET)
    model, x, clients = setting()
    for _ in range(2):
        deltas = [0.1 * gradient(model, x, data) for data in clients.values()]
        assert max(delta.norm() for delta in deltas) > 0.05
        x = x - sum(delta * min(1, 0.05 / delta.norm()) for delta in deltas) / 4
    torch.testing.assert_close(flat(run.model), x, atol=1e-6, rtol=0, check_dtype=False)


def test_an_adaptive_clip_moves_as_it_does_on_a_trusted_master(train):
    job = merged(JOB, {"privacy": QUIET | {"clip": {"name": "adaptive", "start": 0.05}, "cohort": None}, "rounds": 6})
    # So little noise leaves the votes a deviation of 0.2, and so the bounds of two runs close together.
    runs = [train(job, privacy={"noise": 1e-4}, server={"aggregate": name}) for name in ("secure", "mean")]
    masked, trusted = ([line["clip"] for line in run.history] for run in runs)
    assert masked[-1] > 1.2 * masked[0]
    assert masked == pytest.approx(trusted, rel=0.08)


@pytest.mark.parametrize(
    ("terms", "deviation"),
    [
        ({}, 2 * 0.05 / 3),
        ({"clip": "adaptive"}, 2 / 0.75**0.5 * 0.1 / 3),
        ({"seed": 0, "cohort": 50}, 2 * 0.05 / 50),
    ],
)
def test_the_mean_has_the_whole_noise_and_a_sample_makes_no_round_cheaper(train, terms, deviation):
    run = train(JOB, task=WIDE, privacy=terms, rounds=1, clients_per_round=3, eval={"every": 0})
    assert (flat(run.model) - flat(seeded(Wide().model))).std() == pytest.approx(deviation, rel=0.02)
    [line] = run.history
    name = "simulated_epsilon" if "seed" in terms else "epsilon"
    assert line[name] == costs(1)
    assert line.keys() - {"clip"} == {"round", "seconds", "noise", name}


def test_a_budget_lasts_for_its_rounds_through_a_resume_and_a_fork(train):
    job = merged(JOB, {"privacy": {"noise": None, "epsilon": 3.0, "rounds": 3, "clip": "adaptive"}, "rounds": 5})
    run = train(job, out=train(job, rounds=2).out)
    fork = train(job, fork=f"{run.out}@2")
    for one in (run, fork):
        assert (one.summary["reason"], one.summary["rounds"]) == ("privacy budget", 3)
        assert 2.99 < one.history[-1]["epsilon"] <= 3
    assert fork.history[-1]["clip"] == run.history[-1]["clip"]
    assert bits(fork.out) != bits(run.out)
    assert fork.history[-1]["epsilon_total"] > 3


def test_a_round_that_runs_again_has_new_noise_and_is_charged_again(train):
    first = train(JOB)
    model = bits(first.out)
    shutil.rmtree(max((first.out / "checkpoints").glob("round-*")))
    again = train(JOB, out=first.out)
    assert bits(again.out) != model
    assert again.history[-1]["epsilon"] == costs(3)


def test_a_simulation_repeats_through_a_resume_with_compressed_downloads(train):
    job = merged(JOB, {"privacy": {"seed": 0, "clip": "adaptive"}, "compression": {"name": "int8", "download": True}})
    assert bits(train(job, out=train(job, rounds=1).out).out) == bits(train(job).out)


def test_the_sites_own_ledgers_end_a_second_run_on_the_same_folders(train, tmp_path, caplog):
    job = merged(JOB, {"privacy": {"epsilon": 4.2}, "cluster": {"site_dir": str(tmp_path / "site")}})
    assert train(job).summary["rounds"] == 2
    second = train(job, seed=1)
    assert (second.summary["reason"], second.summary["rounds"]) == ("privacy budget", 1)
    assert "a site has spent its privacy.epsilon" in caplog.text


def test_a_site_that_dies_at_its_upload_leaves_the_mean_of_the_others_clients(cli, train):
    task = {"name": f"{SUPPORT / 'troubled.py'}:TroubledPlain", "sizes": [5, 9, 3], "first": "{worker}"}
    job = merged(JOB, {"task": task, "privacy": QUIET, "round": {"min_sites": 3}})
    rig = Rig(cli, job, troubled=False, cluster={"workers": 4, "heartbeat_timeout": 5})
    rig.plan("SIGKILL", "site-delta-masking", round=1, client="c09")
    master = rig.master()
    for index in range(4):
        rig.worker("--index", index)
    master.wait(0)
    assert "round 1 closed without the site or sites of 'c09'" in master.output
    trusted = train(JOB, task={"sizes": [5, 9, 3] * 3}, privacy=QUIET, server={"aggregate": "mean"})
    torch.testing.assert_close(weights(rig.out), weights(trusted.out), atol=1e-6, rtol=0)


def test_the_master_tests_on_its_own_data_and_no_site_is_asked_to(train, caplog):
    assert "test" in train(JOB).history[-1] and "no test figures" not in caplog.text
    assert "test" not in train(JOB, eval={"where": "workers"}).history[-1]
    assert caplog.text.count("no test figures") == 1
    with pytest.raises(fedloom.InputError, match="sites give no figures"):
        train(JOB, eval={"where": "workers"}, stop={"patience": 2})


def test_only_the_sum_is_declared_and_a_simulations_is_not_noisy():
    for terms, kind in (({}, Kind.MASKED | Kind.NOISY), ({"seed": 0}, Kind.MASKED)):
        declared = declare(load_job(merged(JOB, {"privacy": terms})).job)
        assert {subject: one.kind for subject, one in declared.items()} == {Subject.UPDATE: kind}


# A master that lies


class Site:
    def __init__(self, folder, index, job):
        program = load_program(merged(job, {"task": {"first": "{worker}"}, "cluster": {"workers": 5}}))
        code = {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
        settings = json.dumps(program.job.plain() | code)
        self.executor = open_executor(program, settings, index, torch.device("cpu"))
        self.executor.start({})
        self.executor.broadcast = {role: flat.clone() for role, flat in self.executor.model.weights().items()}
        keys = [client_with_own_key(folder / str(index))]
        self._site = SecureSite(self.executor, keys, pb.Welcome(settings=settings, run="run"), "data")
        self._site.start(b"")

    def train(self, kind=pb.Work.TRAIN, bound=0.05, cohort=12):
        orders = Clipping(bound=bound, cohort=cohort).model_dump_json().encode()
        work = pb.Work(kind=kind, round=1, clients=self.executor.workload.ids, step=orders)
        self.told = self._site.run(work, CONNECTION)
        self.member = Answer.model_validate_json(self.told.result.answer or "{}").member
        return self

    def answer(self, step):
        result, _, upload = self._site.run(pb.Work(kind=pb.Work.SUM, step=step.pack()), CONNECTION)
        return Answer.model_validate_json(result.answer), upload[MASKED].numpy().view(np.uint32) if upload else None


def terms_for(sites, scale=20, **changes):
    size = len(sites[0].executor.broadcast["parameters"]) + 1
    form = {"purpose": DELTA, "slots": dict(SLOTS), "values": size, "settled": {SCALE: [scale]}} | changes
    return Terms(run="run", round=1, members=[site.member for site in sites], **form)


def opened(sites, **changes):
    """The sum's values, in units of the bound."""

    def ask(step, take):
        for site in sites:
            take(*site.answer(step))

    return open_sum(terms_for(sites, **changes), ask).values / 2**20


@pytest.fixture
def sites(tmp_path):
    return lambda count=3, **changes: [Site(tmp_path, index, merged(JOB, changes)) for index in range(count)]


def test_a_sum_of_the_fewest_sites_has_the_whole_noise(sites):
    five = [site.train() for site in sites(5, task=WIDE, round={"min_sites": 3})]
    terms = terms_for(five, min_sites=3)
    server = ThresholdServer(terms)
    for answering in (5, 5, 3, 3):  # the master calls two uploads late
        for place, step in list(server.next_steps().items())[:answering]:
            server.receive(place, *five[place].answer(step))
    unmasking = server.unmasking()
    for place in range(3):
        unmasking.receive(place, five[place].answer(unmasking.step())[0])
    total = unmasking.unmask(terms, server.total)
    assert total.wholes(CLIENTS) == [12]
    assert total.values.std() / 2**20 == pytest.approx(2.0, rel=0.02)


def test_asking_again_gives_other_noise_until_the_sites_budget_is_spent(sites):
    three = [site.train() for site in sites(task=WIDE, privacy={"epsilon": 3.5})]
    first = opened(three)
    second = opened(three)
    assert (first - second).std() == pytest.approx(2.0 * math.sqrt(2), rel=0.02)
    with pytest.raises(fedloom.InputError, match=r"would spend more than privacy\.epsilon"):
        opened(three)
    restarted = sites(1, task=WIDE, privacy={"epsilon": 3.5})[0].train()
    assert restarted.told.result.budget_spent and restarted.member is None


def test_no_bound_or_cohort_that_the_master_names_takes_noise_away(sites):
    three = sites(task=WIDE, privacy={"clip": "adaptive"})
    for site, bound, cohort in zip(three, (1e-300, 1.0, 1e300), (1, 12, 1 << 30), strict=True):
        site.train(bound=bound, cohort=cohort)
    assert opened(three).std() == pytest.approx(2.0, rel=0.02)


def test_a_site_says_the_same_whether_its_clients_train_diverge_or_are_empty(sites):
    told = []
    for sizes, rate in (((5, 9), 0.1), ((0, 2), 0.1), ((5, 9), 1e38)):
        [site] = sites(1, task={"sizes": sizes}, client={"optimizer": {"name": "sgd", "lr": rate}, "epochs": 3})
        result, totals, upload = site.train().told
        answer = Answer.model_validate_json(result.answer)
        result.answer = b""
        told.append((result, totals.count, upload, answer.slots, answer.member.cohort))
    assert told[0] == told[1] == told[2]


@pytest.mark.parametrize("kind", [pb.Work.COUNT, pb.Work.VALIDATION, pb.Work.PERSONAL])
def test_a_site_gives_no_figures(sites, kind):
    with pytest.raises(fedloom.InputError, match="nothing but the noisy sum"):
        sites(1)[0].train(kind)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"purpose": SCALE}, "another sum"),
        ({"slots": SLOTS | {"examples": Slot(format="whole")}}, "not those of a sum with noise"),
        ({"scale": 31}, "not those of a sum with noise"),
        ({"scale": 2.5}, "not those of a sum with noise"),
        ({"min_sites": 3}, "do not have the job's round.min_sites"),
    ],
)
def test_a_site_refuses_other_terms(sites, changes, reason):
    with pytest.raises(fedloom.InputError, match=reason):
        opened([site.train() for site in sites()], **changes)
