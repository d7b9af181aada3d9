"""A changed default changes no resumed run.

The stored run was left after round 2, when error feedback kept its residuals at the master by default. Never write
it again.
"""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import fedloom
from fedloom.config.training import ClientSettings
from fedloom.system.files import read_sealed, write_sealed
from fedloom.system.state_files import RECEIPT
from support.jobs import PLAIN, bits, weights

STORED = Path(__file__).with_name("stored_feedback")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "moved")


def place_of_state(run):
    files = list((run / "checkpoints" / "clients").rglob("*.safetensors"))
    (at_site,) = {set(load_file(path)) == {RECEIPT} for path in files}
    return "site" if at_site else "master"


def assert_goes_on_as_it_would_have(run):
    torch.testing.assert_close(weights(run), load_file(STORED / "after-round-4.safetensors"), rtol=1e-4, atol=1e-5)


def test_a_new_run_keeps_its_residuals_at_the_site(folder):
    run = fedloom.run(folder / "job.yaml", {"out": folder / "new", "rounds": 4}).out
    assert place_of_state(run) == "site"
    assert_goes_on_as_it_would_have(run)
    assert yaml.safe_load((run / "job.yaml").read_text())["client"]["state_at"] is None


def test_a_stored_run_keeps_its_residuals_at_the_master_and_its_workers_learn_that(folder):
    fedloom.run(folder / "job.yaml", {"rounds": 3, "cluster.workers": 1})
    run = fedloom.run(folder / "job.yaml", {"rounds": 4}).out
    assert place_of_state(run) == "master" and not (run / "site").exists()
    assert_goes_on_as_it_would_have(run)


def test_a_fork_keeps_the_state_where_it_is(folder):
    fork = {"fork": f"{folder}/run@2", "out": folder / "fork"}
    fedloom.run(folder / "job.yaml", fork | {"rounds": 3})
    run = fedloom.run(folder / "job.yaml", fork | {"rounds": 4}).out
    assert place_of_state(run) == "master"
    assert_goes_on_as_it_would_have(run)


def test_a_resume_may_name_the_stored_default_but_no_other_value(folder):
    with pytest.raises(fedloom.InputError, match=r"client\.state_at was 'master' and is now 'site'"):
        fedloom.run(folder / "job.yaml", {"rounds": 4, "client.state_at": "site"})
    fedloom.run(folder / "job.yaml", {"rounds": 3, "client.state_at": "master", "server.weighting": "uniform"})
    assert_goes_on_as_it_would_have(fedloom.run(folder / "job.yaml", {"rounds": 4}).out)


def test_a_run_from_before_clip_weighed_clients_alike_says_so_and_its_fork_weighs_them_alike(tmp_path, caplog):
    folder = shutil.copytree(STORED.with_name("stored_private"), tmp_path / "moved")
    fork = fedloom.run(folder / "clip.yaml", {"fork": f"{folder}/clip@2", "out": folder / "fork", "rounds": 3})
    assert "goes on weighing" not in caplog.text
    assert "server.weighting.name was 'examples' and is now 'uniform'" in caplog.text
    resumed = fedloom.run(folder / "clip.yaml", {"rounds": 3})
    assert "goes on weighing clients by the examples" in caplog.text
    assert bits(resumed.out) != bits(fork.out)


def test_a_value_that_the_job_had_set_is_not_kept_when_the_key_is_removed(train):
    out = train(PLAIN, server={"weighting": "uniform"}).out
    with pytest.raises(fedloom.InputError, match=r"server\.weighting\.name was 'uniform' and is now 'examples'"):
        train(PLAIN, out=out, rounds=3)


def test_any_default_that_a_run_has_stored_is_kept(train):
    job = PLAIN | {"client": {}}
    out = train(job, client={"batch_size": 3}, checkpoint={"keep": 1}).out
    (path,) = out.glob("checkpoints/round-*/manifest.json")
    manifest = read_sealed(path)
    assert manifest["progress"]["defaults"]["client.accumulate"] == ClientSettings().accumulate
    manifest["progress"]["defaults"]["client.batch_size"] = 3  # as if that had been the default
    write_sealed(path, manifest)
    assert bits(train(job, out=out, rounds=4).out) == bits(train(job, client={"batch_size": 3}, rounds=4).out)
