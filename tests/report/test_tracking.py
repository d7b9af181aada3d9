import importlib.util
import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest

import fedloom
from fedloom.report import tracking
from support.jobs import FRAGILE, PLAIN, bits, lines, merged, write_job

OWN = """
import json, random, sys
from pathlib import Path
import fedloom, torch

class Diary(fedloom.Tracker):
    def __init__(self, file: Path):
        self.file = file
    def note(self, *what):
        random.random(), torch.rand(1)
        with self.file.open("a") as file:
            print(json.dumps(what), file=file)
    def start(self, folder, settings, history):
        self.note("start", folder.name, settings, list(history))
    def log(self, round, metrics):
        self.note("log", round, metrics)
    def close(self):
        self.note("close")

class Failing(Diary):
    def __init__(self, file: Path, at: str):
        super().__init__(file)
        self.at = at
    def note(self, *what):
        if what[0] == self.at:
            sys.exit("no luck")
"""

RELEASED = threading.Event()


class Hanging(fedloom.Tracker):
    def log(self, round, metrics):
        RELEASED.wait()


def own(folder, name, **keys):
    (folder / "own.py").write_text(OWN)
    return {"name": f"own.py:{name}", "file": f"{name}.jsonl", **keys}


def diary(folder):
    return [json.loads(line) for line in (folder / "Diary.jsonl").read_text().splitlines()]


def test_a_tracker_gets_settings_and_rounds_and_changes_no_bit(tmp_path, train):
    job = merged(FRAGILE, {"rounds": 2, "cluster": {"workers": 0, "proxy": "me:secret@localhost:1"}})
    path = write_job(tmp_path, job, log={"trackers": own(tmp_path, "Diary")})
    fedloom.run(path, ["rounds=1"])
    result = fedloom.run(path)
    calls = diary(tmp_path)
    assert [call[:2] for call in calls] == [
        *(["start", "run"], ["log", 0], ["log", 1], ["close"]),
        *(["start", "run"], ["log", 2], ["close"]),
    ]
    assert (calls[0][3], calls[4][3]) == ([], [0, 1])
    assert calls[0][2]["client.optimizer.lr"] == 0.01 and "secret" not in str(calls)
    assert calls[5][2]["test/loss"] == result.history[2]["test"]["loss"]
    assert calls[5][2]["bytes_up"] == result.history[2]["bytes_up"]
    assert bits(result.out) == bits(train(job).out)


@pytest.mark.parametrize("at", ["start", "log", "close"])
def test_a_failing_tracker_warns_once_and_stops_nothing(tmp_path, caplog, at):
    trackers = [own(tmp_path, "Failing", at=at), own(tmp_path, "Diary")]
    assert fedloom.run(write_job(tmp_path, PLAIN, log={"trackers": trackers})).summary["rounds"] == 2
    assert caplog.text.count("the tracker Failing failed, and training goes on: SystemExit('no luck')") == 1
    assert len(diary(tmp_path)) == 5


def test_a_hanging_tracker_stops_nothing(train, caplog, monkeypatch):
    monkeypatch.setattr(tracking, "_CLOSE_SECONDS", 0.1)
    monkeypatch.setitem(sys.modules, "hanging", sys.modules[__name__])
    RELEASED.clear()
    try:
        assert train(PLAIN, log={"trackers": "hanging:Hanging"}).summary["rounds"] == 2
    finally:
        RELEASED.set()
    assert "the tracker Hanging has not finished" in caplog.text


@pytest.mark.parametrize(
    ("name", "module"),
    [("tensorboard", "tensorboard"), ("comet", "comet_ml"), ("wandb", "wandb"), ("mlflow", "mlflow")],
)
def test_a_missing_extra_is_named_before_the_run_starts(tmp_path, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(fedloom.InputError, match=rf"pip install '\.\[{name}\]'"):
        fedloom.run(write_job(tmp_path, PLAIN, log={"trackers": name}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("tracker", "said"),
    [
        ("tensorbord", "Did you mean 'tensorboard'"),
        ({"name": "comet", "api_key": "x"}, "unknown key"),
        ({"name": "mlflow", "uri": "postgresql://me:secret@localhost/db"}, "holds a password"),
    ],
)
def test_a_misspelt_tracker_or_a_secret_is_refused(train, tracker, said):
    with pytest.raises(fedloom.InputError, match=said):
        train(PLAIN, log={"trackers": [tracker]})


def test_tensorboard_has_each_round_once_after_a_resume_from_an_earlier_checkpoint(tmp_path):
    accumulating = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from tensorboard.plugins.hparams import metadata

    def read():
        return accumulating.EventAccumulator(str(run / "tensorboard")).Reload()

    job, run = write_job(tmp_path, PLAIN, checkpoint={"every": 1}, eval={"every": 1}), tmp_path / "run"
    fedloom.run(job, ["rounds=1"])
    fedloom.run(job, ["rounds=3", "log.trackers=tensorboard"])
    shutil.rmtree(max((run / "checkpoints").glob("round-*")))
    fedloom.run(job, ["rounds=4", "log.trackers=tensorboard"])
    curve = read().Scalars("test/loss")
    assert [point.step for point in curve] == [0, 1, 2, 3, 4]
    assert [point.value for point in curve] == pytest.approx([line["test"]["loss"] for line in lines(run)])

    fedloom.run(job, ["rounds=1", "log.trackers=tensorboard", "client.batch_size=7"], overwrite=True)
    assert [point.step for point in read().Scalars("test/loss")] == [0, 1]
    session = read().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(session).hparams["client.batch_size"].number_value == 7


COMET_RUNS = """
import pathlib, shutil, fedloom
for rounds in (1, 3):
    fedloom.run("job.yaml", {"rounds": rounds})
    for archive in pathlib.Path("run/comet").glob("*.zip"):
        shutil.move(archive, f"{rounds}.zip")
fedloom.run("job.yaml", overwrite=True)
"""


def run_off_the_network(program, folder, module):
    """Gives what it has printed."""
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep the tracker off the network")
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("COMET_", "WANDB_", "MLFLOW_"))
    }
    done = subprocess.run(
        [*isolated, sys.executable, "-c", program],
        cwd=folder,
        env=environment | {"HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "warning: the tracker" not in done.stderr, done.stderr
    return done.stdout


def test_comet_offline_continues_one_experiment(tmp_path):
    write_job(tmp_path, PLAIN, eval={"every": 1}, log={"trackers": {"name": "comet", "offline": True, "project": "p"}})
    run_off_the_network(COMET_RUNS, tmp_path, "comet_ml")

    def read(path):
        with zipfile.ZipFile(path) as archive:
            messages = [json.loads(line) for line in archive.read("messages.json").splitlines()]
            return json.loads(archive.read("experiment.json")), [message["payload"] for message in messages]

    def steps(messages):
        return [m["metric"]["step"] for m in messages if m.get("metric", {}).get("metricName") == "test/loss"]

    (first, began), (second, went_on) = read(tmp_path / "1.zip"), read(tmp_path / "3.zip")
    anew, again = read(*(tmp_path / "run/comet").glob("*.zip"))
    assert (steps(began), steps(went_on), steps(again)) == ([0, 1], [2, 3], [0, 1, 2])
    assert first["offline_id"] == second["offline_id"] != anew["offline_id"]
    assert (first["resume_strategy"], second["resume_strategy"], first["project_name"]) == ("create", "get", "p")
    parameters = {
        m["param"]["paramName"]: m["param"]["paramValue"] for m in began if "paramValue" in m.get("param", ())
    }
    assert parameters["client.optimizer.lr"] == 0.1
    assert not any(key in message for message in began for key in ("stdout", "code", "git_meta", "installed_packages"))


#: A run, its resume from an earlier checkpoint than its last round's, and a new run in the same folder.
THREE_STARTS = """
import json, shutil, fedloom
fedloom.run("job.yaml", {"rounds": 2})
shutil.rmtree("run/checkpoints/round-000002")
fedloom.run("job.yaml", {"rounds": 4})
shutil.copytree("run", "resumed", symlinks=True)
fedloom.run("job.yaml", {"rounds": 1}, overwrite=True)
"""
READ_MLFLOW = """
import os, mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([client.get_experiment_by_name("e").experiment_id], order_by=["start_time ASC"])
curves = [sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, "test/loss")) for run in runs]
first = runs[0].data.params, runs[0].data.tags, runs[0].info.status
print(json.dumps([curves, *first, os.environ["MLFLOW_DISABLE_TELEMETRY"]]))
"""


def test_mlflow_has_each_round_once_in_one_run(tmp_path):
    tracker = {"name": "mlflow", "experiment": "e"}
    write_job(tmp_path, PLAIN, eval={"every": 1}, checkpoint={"every": 1}, log={"trackers": tracker})
    output = run_off_the_network(THREE_STARTS + READ_MLFLOW, tmp_path, "mlflow")
    (resumed, anew), parameters, tags, status, silenced = json.loads(output.splitlines()[-1])
    assert resumed == [[line["round"], line["test"]["loss"]] for line in lines(tmp_path / "resumed")]
    assert anew == resumed[:2] and len(resumed) == 5
    assert (parameters["client.optimizer.lr"], parameters["rounds"], tags["rounds"]) == ("0.1", "2", "4")
    assert (status, silenced) == ("FINISHED", "true")


def wandb_records(path):
    """After 7 bytes of its own, the file is a LevelDB log. A short one has whole records, each with 7 before it."""
    from wandb.proto.wandb_internal_pb2 import Record

    rest = path.read_bytes()[7:]
    while rest:
        end = 7 + int.from_bytes(rest[4:6], "little")
        yield Record.FromString(rest[7:end])
        rest = rest[end:]


def test_wandb_offline_continues_one_run(tmp_path):
    tracker = {"name": "wandb", "project": "p", "offline": True}
    write_job(tmp_path, PLAIN, eval={"every": 1}, checkpoint={"every": 1}, log={"trackers": tracker})
    run_off_the_network(THREE_STARTS, tmp_path, "wandb")
    files = sorted(tmp_path.glob("run/wandb/offline-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    starts = [list(wandb_records(path)) for path in files]

    def curve(records):
        rows = [record.history for record in records if record.HasField("history")]
        items = ((row.step.num, item) for row in rows for item in row.item)
        return [(step, float(item.value_json)) for step, item in items if "test/loss" in (item.key, *item.nested_key)]

    losses = [(line["round"], line["test"]["loss"]) for line in lines(tmp_path / "resumed")]
    assert list(map(curve, starts)) == [losses[:3], losses[3:], losses[:2]]
    first, second, anew = (next(record.run for record in records if record.HasField("run")) for records in starts)
    assert first.run_id == second.run_id != anew.run_id and first.project == "p"
    assert not (first.host or first.git.commit)
    assert {item.key: item.value_json for record in starts[1] for item in record.config.update}["rounds"] == "4"
    assert not {"stats", "output_raw", "files"} & {record.WhichOneof("record_type") for record in starts[0]}
