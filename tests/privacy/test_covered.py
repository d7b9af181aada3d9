"""Under client-level privacy, nothing that a run records or shows may depend on the clients but through the model."""

import json
import logging
import re
import secrets
from typing import ClassVar

import pytest
import torch
from torch.utils.data import TensorDataset

import fedloom
from fedloom.master.master import Master
from fedloom.report.page import write_report
from support.jobs import PLAIN, merged
from support.tasks import Plain, make_data

JOB = merged(PLAIN, {"privacy": {"clip": 0.1, "noise": 1.0, "delta": 1e-5}, "rounds": 5, "clients_per_round": 0.6})
JOB["client"] = JOB["client"] | {"steps": 2}
JOB |= {"eval": {"every": 1, "per_client": True}, "log": {"every": 1}, "round": {"on_error": "skip"}}
JOB |= {"checkpoint": {"every": 1, "keep": 9}, "simulate": {"seconds": {"median": 1.0, "sigma": 0.5}}}


class Silent(Plain):
    """Its gradient is zero, so the model is the noise alone, whatever `troubled` does to the clients."""

    troubled = False

    def clients(self):
        if not self.troubled:
            return super().clients()
        inputs, labels = make_data(0, 7)
        data = [make_data(0, 0), (inputs * torch.nan, labels), (inputs[:, :1], labels), make_data(3, 242)]
        return {f"c{at:02}": TensorDataset(*tensors) for at, tensors in enumerate(data)}

    def validation_data(self, client):
        return TensorDataset(*make_data(5, 9 if self.troubled else 4))

    def loss(self, output, target):
        return output.sum() * 0


class Collecting(fedloom.Tracker):
    logged: ClassVar = []

    def log(self, round, metrics):
        self.logged.append(dict(metrics))


def test_clients_whose_deltas_are_alike_leave_the_same_files_and_log(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(secrets, "token_bytes", lambda size: b"\3" * size)
    caplog.set_level(logging.INFO)
    found = []
    for troubled in (False, True):
        monkeypatch.setattr(Silent, "troubled", troubled)
        monkeypatch.setenv("FEDLOOM_STATE", str(tmp_path / f"state-{troubled}"))
        caplog.clear()
        out = train(JOB, task={"name": Silent}, out=tmp_path / "run").out
        files = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
        # Times may stay, and these checksums follow from them.
        timed = rb'"(seconds|history_crc|crc)": [-.e\d]+'
        found.append({name: re.sub(timed, b"", content) for name, content in files.items()})
        found[-1]["log"] = [re.sub(r" \| [^|]* left", "", message) for message in caplog.messages]
        out.rename(tmp_path / f"run-{troubled}")
    assert found[0].keys() == found[1].keys()
    for name in found[0]:
        assert found[0][name] == found[1][name], name
    assert "clients.json" not in found[0] and len(found[0]) > 20


def test_lines_trackers_status_and_report_have_only_what_is_covered(train, tmp_path, monkeypatch):
    statuses, run_master = [], Master._save
    monkeypatch.setattr(Master, "_save", lambda self: statuses.append(self.status()) or run_master(self))
    monkeypatch.setattr(Collecting, "logged", [])
    run = train(JOB, task={"name": Silent}, log={"trackers": [f"{__name__}:Collecting"]})
    covered = {"round", "seconds", "test", "intervals", "epsilon", "noise"}
    assert [set(line) for line in run.history[1:]] == [covered] * 5
    assert run.history[-1]["intervals"].keys() == {"test"}
    assert set(Collecting.logged[-1]) == {"seconds", "test/loss", "test/accuracy", "epsilon", "noise"}
    assert statuses[0]["workers"] and not re.search(r"c0\d|train|validation", json.dumps(statuses))
    write_report([run.out], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "is not recorded" in page and "No client was left out" not in page


def test_a_run_in_which_every_client_raises_still_fails(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Silent, "loss", lambda *_: 1 / 0)
    for _ in range(2):  # a second attempt must not take the noise so far for training
        with pytest.raises(fedloom.FedloomError, match="no client has counted in any round"):
            train(JOB, task={"name": Silent}, clients_per_round=1.0, eval={"every": 0}, out=tmp_path / "run")
