import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from fedloom.config import yamlfile
from fedloom.config.jobfile import load_job
from fedloom.errors import InputError
from fedloom.launch.starter import job_schema

ROOT = Path(__file__).parents[2]
SCHEMA = job_schema()


def test_the_reference_and_the_schema_are_current():
    done = subprocess.run([sys.executable, ROOT / ".ci/job-reference", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_key_is_described():
    Draft202012Validator.check_schema(SCHEMA)
    sections = {"Job": SCHEMA} | {name: section["anyOf"][0] for name, section in SCHEMA["$defs"].items()}
    keys = {
        f"{name}.{key}": about for name, section in sections.items() for key, about in section["properties"].items()
    }
    assert len(keys) > 70
    assert [key for key, about in keys.items() if not about.get("description")] == []


def test_the_examples_fit_as_written_and_with_all_defaults():
    examples = sorted((ROOT / "examples").glob("*.yaml"))
    assert examples
    for path in examples:
        Draft202012Validator(SCHEMA).validate(yamlfile.read(path))
        Draft202012Validator(SCHEMA).validate(load_job(path).job.plain())


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ("algorithm: {name: fedprox, mu: 0.01}", True),
        ("client: {optimizer: Adam, schedule: cosine}", True),
        ("client:", True),
        ("server: {aggregate: median, weighting: uniform}", True),
        ("log: {trackers: tensorboard}", True),
        ("log: {trackers: [tensorboard, {name: comet, offline: true}]}", True),
        ("clients_per_round: 0.5", True),
        ("clients_per_round: 1.5", False),
        ("clients_per_round: 0", False),
        ("client: {batchsize: 3}", False),
        ("client: {batch_size: 0}", False),
        ("client: sgd", False),
        ("server: {aggregate: mode}", False),
        ("privacy: {noise: 1}", False),
        ("privacy: {clip: adaptive, noise: 1, delta: 0.001}", True),
        ("privacy: {clip: {name: adaptive, quantile: 1}, noise: 1, delta: 0.001}", False),
        ("log: {trackers: [{offline: true}]}", False),
        ("round_count: 3", False),
    ],
)
def test_the_schema_and_the_parser_agree(text, valid):
    job = {"task": "digits", "rounds": 1} | yamlfile.parse(text, "the test")
    assert Draft202012Validator(SCHEMA).is_valid(job) == valid
    if valid:
        load_job(job)
    else:
        with pytest.raises(InputError):
            load_job(job)
