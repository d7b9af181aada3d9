from dataclasses import replace

import pytest
import torch
from torch import nn

import fedloom
from fedloom.config.jobfile import load_job
from fedloom.federation.offer import Offer, make_offer
from fedloom.launch.load import load_program, program_of
from fedloom.launch.shipping import ship
from fedloom.task import is_built_in
from fedloom.tasks import Digits
from support.jobs import bits, write_job

NETS = """
from torch import nn


def linear(side, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(side * side, classes))


def for_tables(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def wide(width):
    pass
"""
JOB = {"task": {"name": "digits", "model": "nets.py:linear"}, "rounds": 1, "cluster": {"workers": 0, "device": "cpu"}}


@pytest.fixture
def job(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return write_job(tmp_path, JOB)


def test_it_trains_on_workers_as_a_subclass_does_and_its_run_opens_again(job, train, cli):
    class Linear(Digits):
        def model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))

    cli("run", job, "cluster.workers=2")
    assert bits(job.parent / "run") == bits(train(JOB | {"task": Linear}).out)
    assert "accuracy" in cli("eval", job.parent / "run")


def test_a_table_is_still_scaled_first(job, cli):
    (job.parent / "rows.csv").write_text("a,b,y\n" + "".join(f"{at},{at % 5},{at % 2}\n" for at in range(40)))
    task = {"name": "csv", "data": "rows.csv", "target": "y", "classes": [0, 1], "features": ["a", "b"]}
    run = fedloom.run(write_job(job.parent, JOB, task=task | {"model": "nets.py:for_tables"}))
    assert [name for name, _ in run.model.named_parameters()] == ["1.weight"]
    assert torch.equal(run.model[0].sums[0], torch.full((2,), 40.0, dtype=torch.float64))
    cli("export", run.out, job.parent / "exported")
    assert not (job.parent / "exported/description.json").exists()  # it would describe the built-in network


def test_a_federation_ships_it_and_never_counts_it_as_built_in(job):
    program = load_program(job)
    offer = make_offer(program.job)
    assert offer.files == {"nets.py": NETS} and not offer.built_in and not is_built_in(program.task.cls)

    for model in ("nets.py:linear", "torch.nn:Identity"):
        lie = replace(offer, files={}, settings=offer.settings | {"task": {"name": "digits", "model": model}})
        with pytest.raises(fedloom.InputError, match="neither built into the site's fedloom nor among"):
            Offer.read(lie.content)


def test_it_goes_to_hosts_that_share_no_disk(job, tmp_path):
    found = load_job(job)
    there = tmp_path / "there"
    shipment = ship(job, found, program_of(found), str(there / "code"))
    for name, content in shipment.files.items():
        (there / "code").mkdir(parents=True, exist_ok=True)
        (there / "code" / name).write_bytes(content)
    (there / "code/job.yaml").rename(there / "job.yaml")
    assert load_program(there / "job.yaml", shipment.overrides).task.source == there / "code/nets.py"


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("nets.py", "write nets.py:NAME"),
        ("nets.py:linaer", "Did you mean 'linear'"),
        ("nets.py:wide", "a parameter 'width', which needs a default"),
    ],
)
def test_a_mistake_is_named(job, model, said):
    with pytest.raises(fedloom.InputError, match=said):
        fedloom.run(write_job(job.parent, JOB, task={"model": model}))
