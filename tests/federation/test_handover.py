"""The model that a site is left with, against what `fedloom export --client` makes of the same run."""

import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from fedloom.errors import FedloomError
from fedloom.federation.handover import take_model
from fedloom.federation.visits import Notice
from fedloom.launch.load import load_program
from fedloom.launch.predict import predict
from fedloom.launch.saved import export
from fedloom.master.store.client_states import ClientStates
from fedloom.system.files import read_sealed
from support.federation import TABLE, offered
from support.jobs import bits, merged, weights


@pytest.mark.parametrize(
    "changes", [{"algorithm": "ditto"}, {"client": {"local": "*.bias", "state_at": "master"}}], ids=str
)
def test_each_of_a_sites_clients_gets_its_own_model(consortium, tmp_path, changes):
    site, run = consortium.site("va"), tmp_path / "run"
    table = site.folder / "heart.csv"
    task = {"data": str(table), "partition": {"name": "iid", "clients": 2}}
    whole = merged(merged(TABLE, changes), {"task": task, "cluster": {"workers": 0, "device": "cpu"}, "out": str(run)})
    fedloom.run(whole)
    states = ClientStates(run / "checkpoints" / "clients", run)

    def fetch(wish):
        if wish.part == "clients":
            return [json.dumps(["0", "1"]).encode()]
        return [bits(run) if wish.part == "model" else states.newest(wish.client).read_bytes()]

    job, name = offered(site, TABLE), read_sealed(max(run.glob("checkpoints/*/manifest.json")))["progress"]["name"]
    with pytest.raises(FedloomError, match="not the one that the master announced"):
        take_model(job, load_program(whole), Notice(model="0" * 64, run=name), fetch)
    assert not job.model.exists()
    take_model(job, load_program(whole), Notice(model=hashlib.sha256(bits(run)).hexdigest(), run=name), fetch)
    assert bits(job.run) == bits(run)
    for client in "01":
        export(run, tmp_path / client, False, client)
        own = load_file(job.run / "clients" / f"{client}.safetensors")
        torch.testing.assert_close(own, weights(tmp_path / client), rtol=0, atol=0)
        assert not all(torch.equal(own[key], tensor) for key, tensor in weights(run).items())
        ours, exported = job.run / "clients" / f"{client}.safetensors", tmp_path / client
        assert list(predict(ours, table)) == list(predict(exported, table))
    assert (job.run / "description.json").exists() == ("client" not in changes)  # only beside a whole model


def test_a_sites_folder_is_enough_to_score_a_table(consortium, tmp_path):
    site, run = consortium.site("va"), tmp_path / "run"
    table = site.folder / "heart.csv"
    whole = merged(TABLE, {"task": {"data": str(table)}, "cluster": {"workers": 0, "device": "cpu"}, "out": str(run)})
    fedloom.run(whole)
    job, notice = offered(site, TABLE), Notice(model=hashlib.sha256(bits(run)).hexdigest())
    take_model(job, load_program(whole), notice, lambda wish: [bits(run) if wish.part == "model" else b"[]"])
    rows = list(predict(job.run, table))
    assert len(rows) == 61 and rows == list(predict(run, table))
