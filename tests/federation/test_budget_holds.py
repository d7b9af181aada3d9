"""A master that tries to get more from a site than its budget allows, and accidents that must give none back."""

import os
import shutil

import pytest
import torch

from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.dpsgd.ledger import releases_in
from fedloom.errors import InputError
from fedloom.federation.disclosure import budgets
from fedloom.worker.trainers.private_client import PrivateClient
from support.federation import TABLE, configure, offered, write_table
from support.jobs import merged
from support.site_master import Heard, Master

TERMS = {"unit": "example", "clip": 1.0, "noise": 2.0, "delta": 1e-5}
PRIVATE = merged(TABLE, {"task": {"standardize": False}, "privacy": TERMS, "rounds": 5, "eval": {"every": 0}})
ROUND = Steps(16 / 60, 2.0, 4)
#: It pays for two rounds on 60 rows, and not for three.
BUDGET = 2.2


@pytest.fixture
def site(consortium):
    assert epsilon([ROUND] * 2, 1e-5) < BUDGET < epsilon([ROUND] * 3, 1e-5)
    return consortium.site("va", approve="builtin")


def ask(job, run="run", nudge=0.0):
    """Round 1 of a run, on a model that the master has chosen."""
    master = Master(job, approve=False)
    master._welcome.run = run
    with master:
        with torch.no_grad():
            master.admit()._worker._executor.model.trained[0].add_(nudge)
        result, upload, _ = master.ask()
    return result, upload["parameters"]


def paid(site):
    return releases_in(site.folder / "privacy")


@pytest.fixture
def steps_taken(monkeypatch):
    taken, backward = [], PrivateClient.backward
    monkeypatch.setattr(PrivateClient, "backward", lambda *call: taken.append(call) or backward(*call))
    return taken


DERIVED = merged(PRIVATE, {"privacy": {"noise": None, "epsilon": 50}, "rounds": 2000})
#: It takes the gradients' signs alone, so on data with a signal its upload is the same at any small noise.
SIGNS = {"batch_size": 60, "optimizer": {"name": "rprop", "lr": 2**-7}}


@pytest.mark.parametrize("patient", ["MRN7007", "MRN9999"])
@pytest.mark.parametrize("other", [{"rounds": 1000}, {"cluster": {"threads": 2}}, {"clients_per_round": 0.9}], ids=str)
def test_other_settings_are_no_replay_whoever_is_in_the_table(site, steps_taken, patient, other):
    configure(site, approve="builtin", max_epsilon=0.7)
    probing = merged(DERIVED, {"client": SIGNS, "task": {"target": "mrn", "classes": [patient, "nobody"]}})
    ask(offered(site, probing))
    assert 0.5 < budgets(site, site.settings(), ["heart"])[0].spent < 0.7
    steps_taken.clear()
    with pytest.raises(Heard, match="past its budget"):
        ask(offered(site, probing, **other), "second")
    assert not steps_taken


def test_two_noise_levels_share_no_draws(site):
    """With the same draws, the uploads' difference would give the noise, and so the exact gradient."""
    job = merged(DERIVED, {"client": {"batch_size": 60}, "task": {"hidden": [200]}, "privacy": {"epsilon": 0.01}})
    uploads = torch.stack([ask(offered(site, job, rounds=rounds), f"run{rounds}")[1] for rounds in (1, 2)])
    assert uploads.corrcoef()[0, 1].abs() < 0.2


def test_a_round_that_fails_is_paid_for_and_its_repetition_is_not(site, monkeypatch):
    job = offered(site, PRIVATE)
    with monkeypatch.context() as patch:
        patch.setattr(PrivateClient, "check_buffers", lambda _: 1 / 0)
        with pytest.raises(Heard, match="at the site"):
            ask(job)
    assert budgets(site, site.settings(), ["heart"])[0].spent == epsilon([ROUND], 1e-5)
    assert ask(job)[0].epsilon == epsilon([ROUND], 1e-5)
    assert len(paid(site)) == 1


@pytest.mark.parametrize("by_a_person", [True, False])
def test_an_approved_epsilon_holds_over_all_runs_until_it_is_approved_again(site, steps_taken, by_a_person):
    job = offered(site, PRIVATE, privacy={"epsilon": BUDGET})
    if by_a_person:
        configure(site)
        job.approve()
    assert [ask(job, f"run{n}", n / 100)[0].budget_spent for n in (1, 2)] == [False, True]
    steps_taken.clear()
    with pytest.raises(Heard, match=r"has yet to approve the job: approval: privacy.epsilon is 2.2 for all runs"):
        ask(job, "run3", 0.03)
    assert not steps_taken
    assert ask(job, "replay", 0.01)[0].epsilon == epsilon([ROUND], 1e-5)
    job.approve()
    assert [ask(job, f"run{n}", n / 100)[0].budget_spent for n in (3, 4)] == [False, True]
    assert len(paid(site)) == 4


def link(original, path):
    path.hardlink_to(original)


def folder_with_a_link(original, path):
    path.mkdir()
    (path / "inside.csv").symlink_to(original)


@pytest.mark.parametrize("alias", [link, shutil.copyfile, folder_with_a_link])
def test_another_name_for_the_same_file_has_no_budget_of_its_own(site, alias):
    alias(site.folder / "heart.csv", site.folder / "alias.csv")
    configure(site, {"heart": "heart.csv", "alias": "alias.csv"}, approve="builtin", max_epsilon=BUDGET)
    for nudge in (0, 0.01):
        ask(offered(site, PRIVATE), nudge=nudge)
    with pytest.raises(Heard, match="take 'alias' past its budget"):
        ask(offered(site, PRIVATE, task={"data": "site:alias"}, seed=1))


@pytest.mark.parametrize("alias", [None, link, shutil.copyfile, folder_with_a_link])
def test_no_job_tests_on_a_file_that_it_trains_on(site, alias):
    if alias:
        alias(site.folder / "heart.csv", site.folder / "alias.csv")
    write_table(site.folder / "lung.csv", 60, "lung")
    names = {"heart": "heart.csv", "lung": "lung.csv", "alias": "alias.csv" if alias else "heart.csv"}
    configure(site, names, approve="builtin")
    for data in ("site:heart", ["site:lung", "site:heart"]):
        with pytest.raises(Heard, match=r"task.test: it holds a file that task.data trains on"):
            ask(offered(site, PRIVATE, task={"data": data, "test": "site:alias"}, eval={"every": 1}))
    assert ask(offered(site, PRIVATE, task={"test": "site:lung"}, eval={"every": 1}))[0].epsilon > 0


def cut_in_a_line(folder):
    os.truncate(folder / "privacy" / "ledger", (folder / "privacy" / "ledger").stat().st_size // 2 + 17)


def cut_whole_lines(folder):
    path = folder / "privacy" / "ledger"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))


def delete_all(folder):
    shutil.rmtree(folder / "privacy")
    (folder / "privacy.seal").unlink()


def empty_without_anchors(folder):
    for name in ("privacy.seal", "privacy/seal"):
        (folder / name).unlink()
    os.truncate(folder / "privacy" / "ledger", 0)


@pytest.mark.parametrize("damage", [cut_in_a_line, cut_whole_lines, delete_all, empty_without_anchors])
def test_damage_gives_no_budget_back(site, caplog, steps_taken, damage):
    configure(site, approve="builtin", max_epsilon=BUDGET)
    job = offered(site, PRIVATE)
    for nudge in (0, 0.01):
        ask(job, nudge=nudge)
    damage(site.folder)
    steps_taken.clear()
    for _ in range(2):
        with pytest.raises(Heard, match="an error at the site"):
            ask(job, "next", 0.02)
    assert not steps_taken
    assert str(site.folder / "privacy" / "ledger") in caplog.text
    with pytest.raises(InputError, match="privacy/ledger"):
        budgets(site, site.settings(), ["heart"])


def test_a_delta_of_one_over_the_examples_is_refused_however_they_are_cut(site):
    for task in ({}, {"partition": {"name": "iid", "clients": 3}}):
        with pytest.raises(Heard, match=r"privacy.delta: a δ of 0.0166667 would allow") as heard:
            ask(offered(site, PRIVATE, task=task, privacy={"delta": 1 / 60}))
        assert "60" not in str(heard.value)
    assert ask(offered(site, PRIVATE, privacy={"delta": 1 / 61}))[0].epsilon > 0
    configure(site, approve="builtin", max_epsilon=9, delta=0.02)
    with pytest.raises(Heard, match=r"policy.delta: a δ of 0.02"):
        ask(offered(site, PRIVATE))


@pytest.mark.parametrize("rows", [33, 60, 64])
def test_under_masks_a_refused_delta_tells_only_a_power_of_two(site, rows):
    write_table(site.folder / "heart.csv", rows)
    secure = merged(PRIVATE, {"server": {"aggregate": "secure"}})
    with Master(offered(site, secure, privacy={"delta": 1 / 64})) as master, pytest.raises(Heard, match="a δ of"):
        master.admit()
    with Master(offered(site, secure, privacy={"delta": 1 / 65})) as master:
        assert master.admit().ids


def test_peers_require_masks(site, consortium):
    members = [site, consortium.site("b"), consortium.site("c")]
    configure(site, approve="builtin", peers=[member.fingerprint for member in members])
    assert site.settings().policy.require == ("secure_aggregation",)
    assert offered(site, TABLE).status(site.settings()).reason.startswith("policy.peers: the site wants secure")
    assert offered(site, TABLE, members, server={"aggregate": "secure"}).status(site.settings()).state == "approved"


@pytest.mark.parametrize("kind", ["cox", "contrastive", "ranking", "squeeze", "padding", "dropout", "token mean"])
def test_under_a_budget_the_trial_of_a_task_meets_no_real_example(site, tmp_path, caplog, kind):
    """The real examples are all NaN, on which a trial could tell nothing."""
    (tmp_path / "own.py").write_text(
        "from support.unusual import Unusual\n"
        "class Own(Unusual):\n"
        " def clients(self):\n"
        "  data = super().clients()['a']\n"
        "  data.tensors[0][:] = float('nan')\n"
        "  return {'a': data}\n"
        " def loss(self, output, target):\n"
        "  assert not output.isnan().any()\n"
        "  return super().loss(output, target)\n"
    )
    configure(site, max_epsilon=50)
    job = offered(site, PRIVATE | {"task": {"name": f"{tmp_path}/own.py:Own", "kind": kind}})
    with Master(job) as master:
        if kind in ("padding", "dropout", "token mean"):
            assert bool(master.admit()._worker._executor.trainer.padding_rows) == (kind == "padding")
        else:
            with pytest.raises(Heard, match="an error at the site"):
                master.admit()
            assert ("batch of one" if kind == "squeeze" else "the others in its batch") in caplog.text
    assert paid(site) == []
