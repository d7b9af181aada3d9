"""examples/script, where a script that knows nothing of fedloom trains each client."""

import runpy
import sys

import pytest
import torch

import fedloom
from fedloom.launch.rehearsal import rehearse
from fedloom.model.seeding import derive
from support.jobs import bits, weights
from support.pages import ROOT

EXAMPLE = ROOT / "examples/script"


@pytest.fixture
def call(monkeypatch):
    def call(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE / script), run_name="__main__")

    return call


@pytest.fixture
def run(tmp_path, call, warm_children):
    """One round of two clients, the second with 100 rows."""
    call("make_data.py", tmp_path)
    for name in ("south", "west"):
        (tmp_path / f"clients/{name}.csv").unlink()
    north = tmp_path / "clients/north.csv"
    north.write_text("\n".join(north.read_text().splitlines()[:100]))
    data = {"task.data": f"{tmp_path}/clients", "task.test": f"{tmp_path}/test.csv"}
    common = data | {"rounds": 1, "cluster.workers": 0, "cluster.device": "cpu"}
    return lambda out, **keys: fedloom.run(EXAMPLE / "job.yaml", common | {"out": str(tmp_path / out)} | keys)


def test_a_round_is_the_mean_of_the_scripts_checkpoints_on_any_workers(run, call, tmp_path):
    here, apart = run("here"), run("apart", **{"cluster.workers": 2})
    assert bits(here.out) == bits(apart.out)
    assert here.history[0]["test"]["accuracy"] < 0.3 and here.history[1]["test"]["accuracy"] > 0.45

    torch.save({"model": weights(run("start", rounds=0).out)}, tmp_path / "start.pt")
    trained = {}
    for client in ("east", "north"):
        seed = derive(0, "train", 1, client) & 0xFFFFFFFF
        options = [f"--resume={tmp_path}/start.pt", f"--save={tmp_path}/end.pt", "--epochs=5", "--lr=0.3"]
        call("train.py", tmp_path / f"clients/{client}.csv", *options, f"--seed={seed}")
        trained[client] = torch.load(tmp_path / "end.pt", weights_only=True)["model"]
    mean = {name: (360 * east + 100 * trained["north"][name]) / 460 for name, east in trained["east"].items()}
    torch.testing.assert_close(weights(here.out), mean)


@pytest.mark.parametrize(
    ("main", "words"),
    [("sys.exit(3)", "odd.py failed with the code 3"), ("save(Marker())", "holds more than tensors")],
    ids=["failure", "pickle"],
)
def test_a_script_that_fails_or_saves_code_stops_the_run(run, tmp_path, main, words):
    (tmp_path / "odd.py").write_text(f"""
import os, pickle, runpy, sys

class Marker:
    def __reduce__(self):
        return os.mkdir, ("{tmp_path}/unpickled",)

def save(value):
    with open(sys.argv[3].removeprefix("--save="), "wb") as file:
        pickle.dump(value, file, protocol=2)

if __name__ == "__main__":
    {main}
else:
    globals().update(runpy.run_path("{EXAMPLE}/train.py"))
""")
    with pytest.raises(fedloom.FedloomError, match=words):
        run("run", **{"task.script": str(tmp_path / "odd.py")})
    assert not (tmp_path / "unpickled").exists()


def test_the_script_goes_with_the_offer(warm_children):
    said = "\n".join(rehearse(EXAMPLE / "job.yaml", ["task.data=site:digits", "task.test=null"], {}))
    assert "with 2 files: 'task.py', 'train.py'" in said and "it builds" in said
