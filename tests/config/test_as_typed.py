"""Job files with the habits of other languages and tools."""

import json
import re

import pytest

from fedloom import InputError
from fedloom.config.jobfile import load_job
from fedloom.launch.load import load_program
from fedloom.model import optimizers

OWN = """
from typing import Any
import fedloom

class Own(fedloom.Task):
    def __init__(self, flag: bool, bare, extra: dict[str, Any], sizes: dict[str, int], word: str, either: bool | str):
        pass

    model = clients = None
"""


@pytest.fixture
def job(tmp_path):
    def write(text):
        (tmp_path / "job.yaml").write_text(f"rounds: 1\n{text}")
        return tmp_path / "job.yaml"

    return write


def test_no_is_a_column(job, tmp_path):
    (tmp_path / "air.csv").write_text("NO,NO2,Off,on\n1,x,2,Oslo\n")
    keys = "features: [NO, NO2], categories: {NO2: [x]}, missing: {NO: [-1]}, partition: {name: column, column: on}"
    program = load_program(job(f"task: {{name: csv, data: air.csv, {keys}, standardize: no}}"), ["task.target=Off"])
    assert [part.tolist() for part in program.build_task().clients()["Oslo"].tensors] == [[[1, 1]], [2]]
    assert program.job.task.options["standardize"] is False


def test_yes_and_no_are_class_folders_and_not_numbers(job):
    task = load_program(job("task: {name: image-folder, data: scans, classes: [no, yes], augment: yes}")).build_task()
    assert (task.labels, task.augment) == ({"no": 0, "yes": 1}, True)


def test_they_stay_truth_values_wherever_one_fits(job, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    keys = "flag: no, bare: off, extra: {a: no}, sizes: {a: on}, word: no, either: no"
    options = load_program(job(f"task: {{name: own.py:Own, {keys}}}")).task.options
    assert list(options.values()) == [False, False, {"a": False}, {"a": True}, "no", False]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.target": False}, "not False. YAML reads yes, no, on and off as true or false, so put such a word in"),
        (["task.features=(a, b)"], "square brackets, as in [a, b]"),
    ],
)
def test_a_value_of_another_type_gets_its_cure(job, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_program(job("task: {name: csv, data: t.csv, target: y, features: [a]}"), overrides)


@pytest.mark.parametrize(
    "text",
    ["\n  name: adam\n  betas: (0.9, 0.99)", "{name: adam, betas: (0.9, 0.99)}"]
    + [f"{{name: fedadam, betas: {betas}}}" for betas in ("0.9", "[0.9]", "[0.9 0.99]", "[a, b]")],
)
def test_a_pair_of_numbers_is_shown_as_a_list(job, text):
    spec = load_job(job("task: x\nserver:\n optimizer: " + text)).job.server.optimizer
    with pytest.raises(InputError, match=re.escape("square brackets, as in [0.9, 0.99")):
        optimizers.check(spec, "server.optimizer")


def test_json_with_tabs(tmp_path):
    text = json.dumps({"task": {"name": "x", "text": "a<tab>b"}, "rounds": 2}, indent="\t", separators=(",", ":\t"))
    (tmp_path / "job.json").write_text(text.replace("<tab>", "\t"))
    job = load_job(tmp_path / "job.json").job
    assert (job.rounds, job.task.options) == (2, {"text": "a\tb"})


@pytest.mark.parametrize("path", ["$HOME/runs", "runs/job-${SLURM_JOB_ID}", "%USERPROFILE%/runs"])
def test_a_variable_in_a_path_is_refused_unless_it_is_a_name(job, tmp_path, path):
    table = {"name": "csv", "data": "t.csv", "target": "y", "features": ["a"]}
    for key in ("out", "task.data"):
        with pytest.raises(InputError, match="is not expanded in a job"):
            load_program(job(f"task: {json.dumps(table)}"), {key: path})
    (tmp_path / path).mkdir(parents=True)
    assert load_job(job(f"task: x\nout: '{path}/new'")).job.out == tmp_path / path / "new"
