"""The model that a site is left with, against what `fedloom export --client` makes of the same run, and with a liar."""

import hashlib
import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save

import fedloom
from fedloom.errors import FedloomError
from fedloom.federation import runs
from fedloom.federation.calls import PollReply
from fedloom.federation.egress import EgressFilter
from fedloom.federation.handover import take_model
from fedloom.launch.export import export
from fedloom.launch.load import load_program
from fedloom.launch.predict import predict
from fedloom.launch.site import own_cluster
from fedloom.launch.site_job import load_approved
from fedloom.master.store.client_states import ClientStates
from fedloom.system.files import read_sealed
from support.federation import TABLE, offered, take_part
from support.jobs import bits, lines, merged, weights, write_job
from support.site_master import Master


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
        take_model(job, load_program(whole), PollReply(model="0" * 64, run=name), fetch)
    assert not job.model.exists()
    take_model(job, load_program(whole), PollReply(model=hashlib.sha256(bits(run)).hexdigest(), run=name), fetch)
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
    job, reply = offered(site, TABLE), PollReply(model=hashlib.sha256(bits(run)).hexdigest())
    take_model(job, load_program(whole), reply, lambda wish: [bits(run) if wish.part == "model" else b"[]"])
    rows = list(predict(job.run, table))
    assert len(rows) == 61 and rows == list(predict(run, table))


SHIFTED = """
import torch

import fedloom


class Shifted(fedloom.Algorithm):
    shift = 0.0

    def broadcast(self, server):
        return super().broadcast(server) | {"shift": torch.tensor([float(server.round)])}

    def load(self, model, message):
        super().load(model, message)
        self.shift = message["shift"].item()

    def personalize(self, model, state):
        for parameter in model.module.parameters():
            parameter.data += self.shift
"""


def test_a_clients_own_model_gets_what_the_algorithm_loads_from_the_last_broadcast(consortium, cli, tmp_path):
    site = consortium.site("va")
    (tmp_path / "shifted.py").write_text(SHIFTED)
    job = write_job(tmp_path, TABLE, task={"standardize": False}, algorithm="shifted.py:Shifted", rounds=2)
    master = cli.start("master", job, "--federation", "fed")
    own = weights(take_part(site, master).result().run)
    master.wait(0)
    shared = weights(tmp_path / "run")
    trained = [name for name in shared if name.endswith(("weight", "bias"))]
    assert trained and all(torch.equal(own[name], shared[name] + 3) for name in trained)


def model_of(program, value):
    tensors = program.build_task().model().state_dict()
    return save({name: torch.full_like(tensor, value) for name, tensor in tensors.items()})


def hand_over(job, program, content, run="run", clients=b"[]", pieces=None):
    parts = {"model": pieces or [content], "clients": [clients], "state": []}
    take_model(
        job, program, PollReply(model=hashlib.sha256(content).hexdigest(), run=run), lambda wish: parts[wish.part]
    )


@pytest.fixture
def served(consortium):
    """An approved job that has its first model, and its program."""
    site = consortium.site("va")
    job = offered(site, TABLE)
    job.approve()
    program = load_approved(EgressFilter(job), site.settings(), own_cluster(site, []))
    hand_over(job, program, model_of(program, 1), "january")
    return job, program


@pytest.mark.parametrize(
    ("lie", "words"),
    [
        ({"content": save({"junk": torch.zeros(1 << 20)})}, "more than the approved job can have"),
        ({"pieces": itertools.repeat(bytes(1000))}, "more than the approved job can have"),
        ({"content": save({"junk": torch.zeros(1)})}, "which the task's model lacks"),
        ({"content": save({})}, "which the task's model needs"),
        ({"content": b"no model"}, "not a whole safetensors file"),
        ({"clients": json.dumps([f"va/{number}" for number in range(1000)]).encode()}, "more than this site holds"),
        ({"clients": b'{"va/0": 1}'}, "makes no sense"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_master_can_neither_fill_the_disk_nor_spoil_the_last_model(served, lie, words):
    job, program = served
    with pytest.raises(FedloomError, match=words):
        hand_over(job, program, **{"content": model_of(program, 2)} | lie)
    assert bits(job.run) == model_of(program, 1)
    assert list(job.site.folder.rglob("*.safetensors*")) == [job.model]


def test_a_run_that_fails_leaves_the_last_model_in_its_place(served):
    job, program = served
    with Master(job) as master:
        master.admit().ask()
    assert bits(job.run) == model_of(program, 1) and not lines(job.run)
    hand_over(job, program, model_of(program, 2))  # the same run, resumed
    assert bits(job.run) == model_of(program, 2) and lines(job.run)[0]["round"] == 1
    assert bits(job.run.with_suffix(".1")) == model_of(program, 1)


def test_a_site_keeps_its_last_runs_and_failures_push_out_no_model(served, monkeypatch):
    job, program = served
    monkeypatch.setattr(runs, "KEPT", 2)
    states = job.site.folder / "state" / "home"

    def begin(run):
        job.folder_for(run)
        (states / run).mkdir(parents=True)

    for value in range(2, 7):
        begin(f"good{value}")
        hand_over(job, program, model_of(program, value), f"good{value}")
    (offered(job.site, TABLE, rounds=9).folder_for("failed0") / "metrics.jsonl").touch()  # it went on as another job
    for number in range(6):
        begin(f"failed{number}")
    kept = {path.read_bytes() for path in job.run.parent.glob("*/model.safetensors")}
    assert kept == {model_of(program, value) for value in (4, 5, 6)} and bits(job.run) == model_of(program, 6)
    assert {path.name for path in states.iterdir()} == {
        *("good4", "good5", "good6", "failed0", "failed3", "failed4", "failed5")
    }


@pytest.mark.parametrize("name", ["model.safetensors", "run.json"])
def test_a_damaged_result_is_named_and_fetched_again(served, caplog, name):
    job, program = served
    assert job.received
    (job.run / name).write_bytes((job.run / name).read_bytes()[:-2])
    assert not job.received and f"{job.run / name} is damaged" in caplog.text
    hand_over(job, program, model_of(program, 1), "january")
    assert job.received and bits(job.run) == model_of(program, 1)
