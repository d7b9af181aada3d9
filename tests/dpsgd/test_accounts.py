"""A plain worker's secret and account, and those that an earlier release has stored. Never write `stored/` again."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import fedloom
from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.dpsgd.ledger import releases_in
from fedloom.federation.disclosure import budgets
from fedloom.system.state_folder import find_privacy_folder, state_folder
from support.federation import TABLE, Consortium, offered, write_table
from support.jobs import PLAIN, bits, merged, weights
from support.site_master import Heard, Master

STORED = Path(__file__).with_name("stored")
TERMS = {"unit": "example", "clip": 1.0, "noise": 2.0, "delta": 1e-5}
PRIVATE = merged(PLAIN, {"privacy": TERMS, "task": {"sizes": [12]}, "client": {"batch_size": 4}, "rounds": 2})
ROUND = Steps(1 / 3, 2.0, 3)


def test_a_stored_run_goes_on_with_its_secret_and_its_account(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "moved")
    secret = (folder / "run" / "site" / "privacy" / "secret").read_bytes()
    result = fedloom.run(folder / "job.yaml", {"rounds": 9})

    assert (result.summary["rounds"], result.summary["reason"]) == (3, "privacy budget")
    assert result.history[-1]["epsilon"] == pytest.approx(2.99847, abs=1e-4)
    expected = load_file(STORED / "after-round-3.safetensors")
    torch.testing.assert_close(weights(folder / "run"), expected, rtol=1e-4, atol=1e-5)
    assert not any(secret in path.read_bytes() for path in (folder / "run").rglob("*") if path.is_file())
    assert len(releases_in(find_privacy_folder(folder / "run" / "site" / "privacy"))) == 6


def test_a_stored_sites_ledger_keeps_what_was_spent_and_gets_its_anchors(tmp_path):
    site = Consortium(tmp_path).site("va", approve="builtin", max_epsilon=2.6)
    cost = Steps(16 / 60, 2.0, 4)
    ledger = shutil.copytree(STORED / "site", site.folder / "privacy") / "ledger"
    assert budgets(site, site.settings(), ["heart"])[0].spent == pytest.approx(epsilon([cost] * 2, 1e-5), rel=1e-4)
    assert sorted(path.name for path in ledger.parent.iterdir()) == ["ledger", "secret"]

    job = merged(TABLE, {"task": {"standardize": False}, "privacy": TERMS, "seed": 7})
    with Master(offered(site, job)) as master:
        assert master.admit().ask()[0].budget_spent
        with pytest.raises(Heard, match="past its budget"):
            master.ask(round=2)
    assert ledger.read_bytes().startswith((STORED / "site" / "ledger").read_bytes())
    shutil.copyfile(STORED / "site" / "ledger", ledger)
    with pytest.raises(fedloom.InputError, match="has lost its last lines"):
        budgets(site, site.settings(), ["heart"])


def test_a_stored_ledger_that_ends_inside_a_line_is_not_guessed_at(tmp_path):
    ledger = shutil.copytree(STORED / "site", tmp_path / "privacy") / "ledger"
    os.truncate(ledger, ledger.stat().st_size - 30)
    with pytest.raises(fedloom.InputError, match=f"{ledger} ends inside a line"):
        releases_in(ledger.parent)
    ledger.write_text(ledger.read_text().splitlines(keepends=True)[0])
    assert len(releases_in(ledger.parent)) == 1


def test_the_secret_lies_outside_the_run_and_a_run_without_it_does_not_go_on(train, tmp_path):
    run = train(PRIVATE)
    (secret,) = state_folder().rglob("secret")
    assert not [*run.out.rglob("secret"), *run.out.rglob("ledger")]
    secret.parent.rename(tmp_path / "away")
    with pytest.raises(fedloom.InputError, match=f"It should be {secret}"):
        train(PRIVATE, out=run.out, rounds=3)
    (tmp_path / "away").rename(secret.parent)
    assert train(PRIVATE, out=run.out, rounds=3).history[-1]["epsilon"] == epsilon([ROUND] * 3, 1e-5)


@pytest.mark.parametrize("other", [{"client": {"optimizer": {"name": "sgd", "lr": 0.3}}}, {"seed": 1}], ids=str)
def test_epsilon_holds_over_all_runs_of_a_site_folder(train, tmp_path, other):
    budget = epsilon([ROUND] * 3, 1e-5) + 0.05
    job = merged(PRIVATE, {"privacy": {"epsilon": budget}, "cluster": {"site_dir": str(tmp_path / "site")}})
    first, second = train(job), train(job, **other)
    assert (second.summary["rounds"], second.summary["reason"]) == (1, "privacy budget")
    with pytest.raises(fedloom.InputError, match="for all the runs of a site's folder together"):
        train(job, seed=2)
    assert bits(train(job).out) == bits(first.out)
    assert train(job, seed=2, privacy={"epsilon": 2 * budget}).summary["rounds"] == 2


def test_a_delta_of_one_over_the_examples_is_refused(train):
    with pytest.raises(fedloom.InputError, match=r"privacy.delta: a δ of 0.025 would allow"):
        train(PRIVATE, task={"sizes": [2] * 20}, privacy={"delta": 1 / 40})
    assert train(PRIVATE, task={"sizes": [2] * 20}, privacy={"delta": 1 / 41}, rounds=1).summary["rounds"] == 1


def test_a_table_is_tested_only_on_rows_that_are_kept_apart(train, tmp_path):
    (tmp_path / "tables").mkdir()
    for name in ("a", "held"):
        write_table(tmp_path / "tables" / f"{name}.csv", 20, name)
    task = TABLE["task"] | {"data": str(tmp_path / "tables"), "standardize": False}
    job = PRIVATE | {"task": task | {"test": str(tmp_path / "tables" / "held.csv")}}
    assert "test" in train(job).history[-1]
    with pytest.raises(fedloom.InputError, match=r"task.test: it holds a file that task.data trains on"):
        train(job, task={"data": job["task"]["test"]})


def test_pictures_that_are_trained_on_are_not_tested_on(train, tmp_path):
    for number, label in enumerate(["cat", "dog"] * 4):
        (tmp_path / "train/a" / label).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (number, 0, 0)).save(tmp_path / "train/a" / label / f"{number}.png")
    (tmp_path / "test").symlink_to(tmp_path / "train/a")
    task = {"name": "image-folder", "data": tmp_path, "classes": ["cat", "dog"], "model": "mlp", "size": 16}
    with pytest.raises(fedloom.InputError, match=r"holds a file that task\.data trains on"):
        train(PRIVATE | {"task": task})
