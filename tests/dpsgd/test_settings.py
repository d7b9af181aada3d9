"""The settings that the noise's key and the ledger depend on. Stored ledgers replay only while these texts hold."""

import json

import pytest

from fedloom.config.job import Job
from fedloom.config.jobfile import flatten, load_job
from fedloom.config.training import ClientSettings
from fedloom.dpsgd.settings import LEFT_OUT, task_settings, terms_of, training_settings
from fedloom.launch.load import load_program

PRIVACY = {"unit": "example", "clip": 1.0, "noise": 1.0, "delta": 1e-5}
JOB = {"task": "digits", "rounds": 2, "privacy": PRIVACY}
NO_TERMS = "44136fa355b3678a"


@pytest.mark.parametrize(
    ("changes", "client", "terms"),
    [
        ({}, {}, NO_TERMS),
        ({"rounds": 9, "eval.every": 1, "cluster.workers": 5, "server.aggregate": "secure"}, {}, NO_TERMS),
        ({"client.state_at": "site"}, {"epochs": 1}, NO_TERMS),
        (
            {
                "client.optimizer.lr": 0.3,
                "client.steps": 2,
                "seed": 3,
                "server.optimizer": "adam",
                "compression": "topk",
            },
            {"optimizer": {"lr": 0.3}, "steps": 2},
            "1fa3895d39f6c0be",
        ),
    ],
)
def test_the_texts_are_those_of_stored_ledgers(changes, client, terms):
    job = load_job(JOB, changes).job
    assert training_settings(job) == json.dumps([client, PRIVACY, ["fedavg", {}]], sort_keys=True)
    assert terms_of(job) == terms


def test_a_changed_default_changes_no_stored_runs_noise():
    class LaterClient(ClientSettings):
        batch_size: int = 64

    class LaterJob(Job):
        client: LaterClient = LaterClient()
        seed: int = 1

    stored = load_job(JOB).job
    resumed, new = LaterJob.model_validate(stored.plain()), LaterJob.model_validate(JOB)
    assert (training_settings(resumed), terms_of(resumed)) == (training_settings(stored), terms_of(stored))
    assert training_settings(new) != training_settings(stored)
    assert terms_of(new) != terms_of(stored)


def test_each_optional_key_of_a_section_that_is_off_by_default_has_an_entry():
    given = {
        "client.switch": {"round": 2, "optimizer": {"lr": 1}},
        "server.weighting": "uniform",
        "compression": "int8",
    }
    found = load_job(JOB, given)
    sections = ("client.switch.", "server.weighting.", "compression.")
    filled_in = {key for key in flatten(found.job.plain()) if key.startswith(sections)} - found.given
    assert filled_in and filled_in <= LEFT_OUT.keys()


def test_a_key_that_csv_has_gained_leaves_a_stored_ledgers_replays_and_splits_alone():
    program = load_program({"task": {"name": "csv", "data": "a.csv", "target": "y", "features": ["x"]}, "rounds": 1})
    stored = "categories class_weights classes columns decimal encoding features hidden metrics missing name partition"
    stored += " standardize target target_scale validation"
    assert sorted(task_settings(program.job, program.task.portable())) == stored.split()
