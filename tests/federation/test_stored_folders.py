"""A federation, a site and a run that release d91789f stored. Only their two keys are made here, from fixed numbers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from safetensors.torch import load_file

from fedloom.federation import offer, runs
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.jobs import SiteJob, jobs_of
from fedloom.federation.policy import PolicyRefusal
from fedloom.federation.site import SiteFolder
from fedloom.system.files import read_sealed
from fedloom.system.keys import key_pem
from support.federation import audit, take_part
from support.jobs import bits, weights
from support.processes import free_address
from support.site_master import Master

STORED = Path(__file__).with_name("stored_federation")
DONE, APPROVED, REFUSED = (
    "08b553c5811bd413b10013a1323056e5",
    "866b6701e5cb4a39f4165526a798df7e",
    "77e2981d8ff118117be6c6050fb7c68a",
)


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for number, path in enumerate(("fed/authority.key", "va/site.key"), 1):
        (tmp_path / path).write_bytes(key_pem(ec.derive_private_key(number, ec.SECP256R1())))
    return tmp_path


@pytest.fixture
def site(stored):
    return SiteFolder(stored / "va")


def test_members_decisions_and_models_are_as_they_were(site, tmp_path):
    members = Federation(tmp_path / "fed").members()
    assert {name: member.removed for name, member in members.items()} == {"crc": True, "va": False}
    assert members["va"].fingerprint == site.fingerprint
    assert members["va"].expires == site.certificate.not_valid_after_utc
    states = {job.id: job.status(site.settings()).state for job in jobs_of(site)}
    assert states == {DONE: "done", APPROVED: "approved", REFUSED: "refused"}
    assert SiteJob(site, DONE).received == audit(site.folder, "model")[1]["sha256"]
    with Master(SiteJob(site, APPROVED), approve=False) as master:
        assert len(master.admit().ids) == 1


def test_the_run_goes_on_from_the_state_at_the_site(site, cli, tmp_path):
    (tmp_path / "fed" / "federation.yaml").write_text(f"address: {free_address()}")
    federation = Federation(tmp_path / "fed")
    federation.add(site.folder / "request.pem", tmp_path / "invite")  # for the new port, and a valid certificate
    site.join(tmp_path / "invite")
    assert federation.members()["crc"].removed
    master = cli.start("master", "job.yaml", "--federation", "fed", "out=february", "rounds=4")
    job = take_part(site, master).result()
    assert "after round 2" in master.wait(0)
    torch.testing.assert_close(weights(tmp_path / "february"), load_file(STORED / "after-round-4.safetensors"))
    assert bits(job.run) == bits(tmp_path / "february")


def test_the_runs_that_it_kept_are_never_deleted(site, monkeypatch):
    monkeypatch.setattr(runs, "KEPT", 1)
    job = SiteJob(site, DONE)
    for number in range(4):
        folder = job.folder_for(f"run{number}")
        (folder / "model.safetensors").write_text("a model")
        job.runs.finish(folder, "0" * 64)
    assert sorted(path.suffix for path in job.run.parent.iterdir()) == ["", ".1", ".2", ".5"]
    assert bits(job.run.with_suffix(".2")) == bits(STORED / "february")
    assert len(list(site.folder.glob("state/*/*"))) == 2


@pytest.mark.parametrize("was_opened", [False, True])
def test_an_approval_does_not_pass_to_what_replaces_a_lost_offer(stored, monkeypatch, was_opened):
    if was_opened:
        SiteFolder(stored / "va")
    (stored / "va" / "jobs" / APPROVED / "offer.json").unlink()
    site = SiteFolder(stored / "va")
    other = SiteJob(site, REFUSED).offer().content
    monkeypatch.setattr(offer, "id_of", lambda content: APPROVED)
    monkeypatch.setattr("fedloom.federation.jobs.id_of", offer.id_of)
    assert SiteJob.receive(site, other).status(site.settings()).state == ("refused" if was_opened else "pending")


def test_an_approval_keeps_the_name_under_which_it_has_spent_privacy(site):
    assert SiteJob(site, APPROVED).approval == APPROVED


def test_a_refusal_that_the_data_showed_still_holds(site):
    job = SiteJob(site, APPROVED)
    job.record_refusal(PolicyRefusal("policy.min_examples: too few"), site.settings())
    path = site.folder / "jobs" / APPROVED / "breach.json"
    path.write_text(json.dumps(read_sealed(path)))  # the first format has no checksum
    SiteFolder(site.folder)
    assert job.status(site.settings()) == ("refused", "policy.min_examples: too few")


def test_a_folder_is_converted_once(stored):
    def open_both():
        SiteFolder(stored / "va")
        Federation(stored / "fed")
        return {path: path.stat().st_ino for path in stored.rglob("*")}

    assert open_both() == open_both()
