"""Each stored file is damaged in turn. Each reader gets what the whole run gives, or hears the file's name."""

import os
import shutil
from pathlib import Path

import pytest

import fedloom
from fedloom.model.build import read_model
from fedloom.report import status_file
from fedloom.report.page import write_report
from fedloom.report.run import RunReader
from fedloom.system.state_folder import state_folder
from support.jobs import PLAIN, bits, merged

BASE = merged(PLAIN, {"rounds": 3, "eval": {"every": 1}, "checkpoint": {"every": 3, "keep": 1}})
JOBS = {
    "buffered": merged(
        BASE,
        {
            "client": {"steps": 1},
            "asynchronous": {"buffer": 2, "concurrency": 3},
            "simulate": {"seconds": {"median": 1.0, "sigma": 0.5}},
        },
    ),
    "private": BASE | {"privacy": {"clip": 0.1, "noise": 1.0, "delta": 1e-5}},
}


def changed(content):
    """Another digit near the middle, since that keeps a text readable."""
    order = sorted(range(len(content)), key=lambda at: abs(at - len(content) // 2))
    at = next((at for at in order if content[at] in b"2345"), order[0])
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


DAMAGE = {
    "cut": lambda content: content[: content.rfind(b"\n", 0, -1) + 1 or len(content) // 2],
    "emptied": lambda content: b"",
    "changed": changed,
}


def resume(job, out):
    run = fedloom.run(job | {"out": out, "rounds": 4})
    best = out / "best.safetensors"
    return bits(out), best.exists() and best.read_bytes(), run.summary, [line.get("test") for line in run.history]


def fork(job, out):
    run = fedloom.run(job | {"out": out.with_name("fork"), "fork": f"{out}@3"})
    return bits(run.out), (run.out / "best.safetensors").read_bytes(), run.summary, run.history


def report(job, out):
    write_report([out], out.with_name("page.html"))
    return out.with_name("page.html").read_text(), status_file.folder_status(RunReader(out))


def models(job, out):
    return [
        {name: value.tolist() for name, value in read_model(path).items()} for path in (out, out / "best.safetensors")
    ]


@pytest.mark.parametrize(("name", "damage"), [("buffered", "changed"), ("private", "cut"), ("private", "emptied")])
def test_no_damaged_file_is_trusted(tmp_path, monkeypatch, caplog, name, damage):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # hundreds of runs, and no crash
    job, work, whole = JOBS[name], tmp_path / "work", tmp_path / "whole"
    monkeypatch.setenv("FEDLOOM_STATE", str(work / "state"))
    out = fedloom.run(job | {"out": work / "run"}).out
    shutil.copytree(work, whole)
    files = [path for path in work.rglob("*") if path.is_file() and path.name not in ("job.yaml", ".lock", "lock")]
    assert len(files) > 15 and (name != "private" or any(path.is_relative_to(state_folder()) for path in files))

    def read(reader, file=None):
        shutil.rmtree(work)
        shutil.copytree(whole, work)
        if file:
            file.write_bytes(DAMAGE[damage](file.read_bytes()))
        caplog.clear()
        try:
            return reader(job, out), caplog.text
        except fedloom.FedloomError as error:
            return None, str(error)

    for reader in (resume, fork, report, models):
        expected, said = read(reader)
        assert expected, said
        for file in files:
            found, said = read(reader, file)
            assert found == expected or str(file) in said, (reader.__name__, file, said)
            # Only a resume goes on, with a warning, without what decides no model.
            assert found in (expected, None) or (reader is resume and found[0] == expected[0]), (reader.__name__, file)


def test_a_damaged_status_is_not_shown(train, caplog):
    run = RunReader(train(PLAIN).out)
    status_file.publish(run.folder, {"phase": "training", "round": 2})
    path = Path(run.folder, ".status.json")
    path.write_text(path.read_text().replace('"round": 2', '"round": 7'))
    assert status_file.folder_status(run)["round"] == 2
    assert f"{path} is damaged" in caplog.text
