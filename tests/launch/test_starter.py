import json
import re

import jsonschema
import pytest
import torch
from PIL import Image

import fedloom
from fedloom.config import yamlfile
from fedloom.launch.check import check_job
from fedloom.launch.starter import write_starter
from fedloom.model.devices import torch_settings_restored
from support.jobs import lines


def test_the_printed_commands_work_from_an_empty_folder(cli, tmp_path):
    told = cli("init", "--template", "table")
    run, report = (command.split() for command in re.findall(r"^  fedloom (.*)", told, re.MULTILINE))
    assert "Results are in" in cli(*run, "rounds=8")
    assert lines(tmp_path / "runs/table")[-1]["validation"]["accuracy"] > 0.75
    assert cli("status", "runs/table").startswith("finished: 8 of 8 rounds done")
    cli(*report)
    assert "site-3" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("template", "least"), [("images", 0.7), ("language", 0.4)])
def test_a_template_learns_and_fits_its_schema(tmp_path, template, least):
    write_starter(tmp_path, template)
    jsonschema.validate(yamlfile.read(tmp_path / "job.yaml"), json.loads((tmp_path / "job.schema.json").read_text()))
    history = fedloom.run(tmp_path / "job.yaml", ["rounds=6", "eval.every=6", "cluster.workers=0"]).history
    assert history[0]["test"]["accuracy"] < least < history[-1]["test"]["accuracy"]


def _own_data(folder):
    for place in ("clients/a/0", "clients/a/3", "test/3"):
        (folder / "images" / place).mkdir(parents=True)
        Image.new("L", (30, 20)).save(folder / "images" / place / "x.png")
    (folder / "table").mkdir()
    (folder / "table/a.csv").write_text("outcome,age,dose,weight\n" + "1,0.5,1,2\n" * 5, encoding="utf-8-sig")
    (folder / "language/clients").mkdir(parents=True)
    for name in ("clients/a.txt", "test.txt"):
        (folder / "language" / name).write_text("a" * 100)


@pytest.mark.parametrize(("template", "examples"), [("images", 2), ("table", 4), ("language", 3)])
def test_a_template_reads_the_data_that_its_job_describes(tmp_path, template, examples):
    _own_data(tmp_path)
    write_starter(tmp_path, template)
    with torch_settings_restored():
        said = "\n".join(check_job(tmp_path / "job.yaml", [f"task.data={tmp_path / template}"]))
    assert f"1, with {examples} to {examples} examples" in said


def test_an_image_client_that_lacks_classes_keeps_the_labels_of_the_rest(tmp_path):
    _own_data(tmp_path)
    write_starter(tmp_path, "images")
    namespace = {}
    exec((tmp_path / "task.py").read_text(), namespace)
    data = namespace["Images"](tmp_path / "images").clients()["a"]
    assert [(image.shape, label) for image, label in data] == [(torch.Size([3, 16, 16]), label) for label in (0, 3)]


def test_nothing_is_written_beside_a_file_of_the_user(tmp_path):
    (tmp_path / "job.yaml").write_text("mine")
    with pytest.raises(fedloom.InputError, match=r"job\.yaml exists"):
        write_starter(tmp_path, "images")
    with pytest.raises(fedloom.InputError, match="cannot write"):
        write_starter(tmp_path / "job.yaml", "images")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"job.yaml": "mine"}
