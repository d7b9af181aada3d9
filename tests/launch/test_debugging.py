"""A post-mortem lands in the user's frame."""

import os
import subprocess
import sys
import traceback

import pytest
import torch

import fedloom
from support.jobs import PLAIN, write_job
from support.tasks import Plain


def fail(where, now):
    if where == now:
        mine = f"in {now}"
        torch.nn.functional.mse_loss(torch.zeros(2), mine)  # which raises inside torch


class Faulty(Plain):
    def __init__(self, where: str):
        super().__init__()
        self.where = where
        fail(where, "constructor")

    def clients(self):
        fail(self.where, "clients")
        return super().clients()

    def forward(self, model, batch):
        fail(self.where, "training" if model.training else "evaluation")
        if self.where == "refusal" and model.training:
            mine = "in refusal"
            raise fedloom.InputError(mine)
        return super().forward(model, batch)


class FaultyUpdate(fedloom.Algorithm):
    def update(self, server, updates):
        fail("update", "update")


@pytest.mark.parametrize("where", ["constructor", "clients", "training", "evaluation", "update", "refusal"])
def test_the_last_frame_is_the_users_with_its_variables(train, where):
    with pytest.raises(fedloom.FedloomError) as caught:
        train(PLAIN | {"task": {"name": Faulty, "where": where}, "algorithm": FaultyUpdate})
    *_, (frame, _) = traceback.walk_tb(caught.tb)
    assert frame.f_locals["mine"] == f"in {where}"


def test_pdb_stops_there_too(tmp_path):
    job = write_job(tmp_path, PLAIN, task={"name": f"{__file__}:Faulty", "where": "training"})
    command = [sys.executable, "-m", "pdb", "-m", "fedloom", "run", job]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    done = subprocess.run(command, input="c\np mine\nq\nq\n", capture_output=True, text=True, env=environment)
    assert "(Pdb) 'in training'" in done.stdout, done.stdout + done.stderr
