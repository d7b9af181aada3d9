"""Runs that were stored with their secret in the run folder, or when `server.clip` weighed clients by their examples.

Never write them again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file

import fedloom
from fedloom.report.run import RunReader
from fedloom.system.state_folder import find_privacy_folder, state_folder
from support.jobs import lines, weights

STORED = Path(__file__).with_name("stored_private")
HOLDERS = {"client": "client/privacy", "example": "example/site/privacy"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "moved")


@pytest.mark.parametrize("unit", HOLDERS)
@pytest.mark.parametrize("overwrite", [False, True])
def test_the_secret_and_the_ledger_move_out(folder, unit, overwrite):
    run = fedloom.run(folder / f"{unit}.yaml", overwrite=overwrite)
    assert not [path for path in run.out.rglob("*") if path.name in ("secret", "ledger")]
    secret, ledger = ((STORED / HOLDERS[unit] / name).read_bytes() for name in ("secret", "ledger"))
    (kept,) = [path.parent for path in state_folder().glob("privacy/*/secret") if path.read_bytes() == secret]
    assert (kept / "ledger").read_bytes() == ledger
    assert (find_privacy_folder(folder / HOLDERS[unit]) != kept) == overwrite
    assert ("epsilon_total" in run.summary) == overwrite


@pytest.mark.parametrize(("name", "round"), [("example", 3), ("clip", 4)])
def test_a_run_goes_on_as_it_would_have(folder, name, round):
    """DP-SGD's noise follows from the model's bits, so only the first new round has that of the earlier release."""
    fedloom.run(folder / f"{name}.yaml", {"rounds": 3})
    run = fedloom.run(folder / f"{name}.yaml", {"rounds": round})
    expected = load_file(STORED / f"{name}-after-round-{round}.safetensors")
    torch.testing.assert_close(weights(run.out), expected, rtol=1e-4, atol=1e-5)


def test_client_privacy_goes_on_with_its_noise_and_counts_its_earlier_rounds(folder):
    history = fedloom.run(folder / "client.yaml", {"rounds": 4}).history
    assert history[:3] == lines(STORED / "client")
    reference = PRVAccountant()
    reference.history = [(history[2]["noise"], 0.5, 4)]
    assert history[4]["noise"] == history[2]["noise"]
    assert history[4]["epsilon"] == pytest.approx(reference.get_epsilon(1e-5), rel=0.01)
    assert "epsilon_total" not in history[4]


def test_what_a_run_recorded_of_its_clients_reaches_no_report_and_no_fork(folder):
    assert "examples" in lines(folder / "client")[1]
    fork = fedloom.run(folder / "client.yaml", {"fork": f"{folder}/client@2", "out": folder / "fork", "rounds": 3})
    for line in [*RunReader(folder / "client").lines(), *fork.history]:
        assert set(line) <= {
            "round",
            "seconds",
            "test",
            "intervals",
            "epsilon",
            "noise",
            "epsilon_total",
            "delta_total",
        }
    assert RunReader(folder / "client").client_sizes == {}
    assert not (fork.out / "checkpoints" / "clients").exists()
    roster = json.loads((fork.out / "checkpoints" / "roster.json").read_text())
    assert [site["sizes"] for site in roster["sites"].values()] == [{"a": -1, "b": -1}]
    assert (folder / "client" / "privacy" / "secret").exists(), "a fork only reads"


@pytest.mark.parametrize(("old", "new"), [(b" 1.5", b" 9.5"), (b" 0.5 ", b" 0.1 "), (b"\n2 ", b"\n")])
def test_a_damaged_ledger_is_refused_where_it_lies(folder, old, new):
    ledger = folder / "client" / "privacy" / "ledger"
    ledger.write_bytes(ledger.read_bytes().replace(old, new, 1))
    with pytest.raises(fedloom.InputError, match=f"{ledger} is missing or damaged"):
        fedloom.run(folder / "client.yaml", {"rounds": 4})
    shutil.copy(STORED / "client" / "privacy" / "ledger", ledger)
    assert fedloom.run(folder / "client.yaml", {"rounds": 3}).summary["rounds"] == 3
