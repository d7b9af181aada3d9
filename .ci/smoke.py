"""Use each of fedloom's dependencies once, in the current folder, which should be empty. `.ci/lowest` runs this.

python .ci/smoke.py [CHECK...]
"""

import contextlib
import io
import json
import math
import os
import pty
import subprocess
import sys
import traceback
import zipfile
from importlib import metadata
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benchmarks"))

import numpy as np
import tiny_jobs
import torch
from safetensors.torch import load_file

import fedloom
from fedloom.launch.cli import app
from fedloom.model.tensors import DTYPES

FEDLOOM = Path(sys.executable).with_name("fedloom")
JOBS = tiny_jobs.jobs(Path("inputs").resolve())


def command(*arguments):
    done = subprocess.run([FEDLOOM, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done.stdout


def command_here(*arguments):
    """As `command`, without the seconds that importing torch and transformers takes."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        app(list(arguments), standalone_mode=False)
    return output.getvalue()


def train(name, task, **keys):
    job = {"task": task, "rounds": 2, "cluster": {"workers": 0}, "out": name}
    result = fedloom.run(job | keys)
    last = result.history[-1]
    assert math.isfinite((last.get("train") or last["test"])["loss"])  # client-level privacy records no training
    return result


def check_help():
    # Before 0.22, typer-slim wrote over typer's files, so another version than the one under test would run.
    assert metadata.packages_distributions()["typer"] == ["typer"]
    names = [found.name or found.callback.__name__ for found in app.registered_commands]
    assert all(name in command("--help") for name in names)
    for name in names:
        assert f"fedloom {name}" in command(name, "--help")


def check_commands():
    command("init", "project")
    command("run", "project/job.yaml", "rounds=1", "cluster.workers=2", "out=run")
    # On a terminal, for the live display.
    resume = [str(FEDLOOM), "run", "project/job.yaml", "rounds=3", "cluster.transport=grpc", "out=run"]
    assert pty.spawn(["env", "TERM=xterm", *resume]) == 0
    assert json.loads(command("status", "run", "--json"))["round"] == 3
    command("report", "run")
    assert "<svg" in Path("report.html").read_text()
    assert "loss" in command_here("eval", "run")
    command_here("export", "run", "exported")
    assert load_file("exported/model.safetensors").keys() == load_file("run/model.safetensors").keys()
    assert "#SBATCH" in command("slurm", "project/job.yaml", "--nodes", "2")


def check_refusal():
    done = subprocess.run([FEDLOOM, "run"], capture_output=True, text=True)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    try:
        train("refused", "digits", client={"epochz": 1})
    except fedloom.InputError as error:
        assert "Did you mean 'epochs'?" in str(error)
    else:
        raise AssertionError("an unknown key was accepted")


def check_certs():
    command("certs", "certs", "--host", "127.0.0.1")
    tls = {"ca": "certs/ca.pem", "cert": "certs/master.pem", "key": "certs/master.key"}
    train("tls", f"{tiny_jobs.HERE}:Points", cluster={"workers": 1, "transport": "grpc", "tls": tls})


def check_dtypes():
    from safetensors.torch import load, save

    from fedloom.model.tensors import checksums, safetensors_pieces

    tensors = {name: torch.arange(3).to(dtype) for name, dtype in DTYPES.items()}
    written = b"".join(safetensors_pieces(tensors))
    Path("every.safetensors").write_bytes(written)
    for read in (load(written), load_file("every.safetensors"), load(save(tensors))):
        assert {name: tensor.dtype for name, tensor in read.items()} == DTYPES
        assert checksums(read) == checksums(tensors)


def check_algorithms():
    for name in ("scaffold-kept-adam", "median-int8", "fedkseed", "sharded"):
        tiny_jobs.run(JOBS[name], "stop", Path(name).resolve())
        tiny_jobs.run(JOBS[name], "resume", Path(name).resolve())


def check_privacy():
    privacy = {"clip": 1.0, "epsilon": 5, "delta": 1e-5}
    assert 4 < train("private", f"{tiny_jobs.HERE}:Points", privacy=privacy).history[-1]["epsilon"] <= 5


def check_language_models():
    tiny_jobs.write_inputs(Path("inputs"))
    data = str(Path("inputs/sft.jsonl").resolve())
    sft = JOBS["lora-sft"]["task"] | {"data": data, "holdout": "a", "max_new_tokens": 2}
    train("sft", sft)
    train("dpo", JOBS["dpo"]["task"], init="sft")
    assert "rouge_l" in command_here("eval", "sft")
    command_here("export", "dpo", "adapter")
    command_here("export", "dpo", "merged", "--merge")
    assert any("lora_B" in name for name in load_file("adapter/adapter_model.safetensors"))
    base, merged = load_file("inputs/llama/model.safetensors"), load_file("merged/model.safetensors")
    assert {name.split(".")[-2][-4:] for name in base if not torch.equal(base[name], merged[name])} == {"proj"}


def check_trackers():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for rounds in (1, 2):
        train("tracked", "digits", rounds=rounds, log={"trackers": ["tensorboard", {"name": "comet", "offline": True}]})
    assert [event.step for event in EventAccumulator("tracked/tensorboard").Reload().Scalars("train/loss")] == [1, 2]
    assert len(list(Path("tracked/comet").glob("*.zip"))) == 2


def check_data_formats():
    import h5py
    from PIL import Image

    Path("femnist").mkdir()
    with h5py.File("femnist/fed_emnist_train.h5", "w") as file:  # large enough to be cached
        file["examples/a/pixels"], file["examples/a/label"] = np.ones((100, 28, 28), "f4"), np.arange(100) % 10
    train("hdf5", {"name": "femnist", "data": "femnist"})
    assert list(Path("cache").rglob("*.npy"))
    for label in ("dark", "light"):
        Path("pictures/train/a", label).mkdir(parents=True)
        Image.new("RGB", (20, 20), "gray").save(f"pictures/train/a/{label}/1.png")
    train("images", {"name": "image-folder", "data": "pictures", "classes": ["dark", "light"], "size": 16}, rounds=1)


def check_tables():
    import pyarrow as pa
    from pyarrow import csv, parquet

    from fedloom.tasks.tabular import Csv

    Path("tables").mkdir()
    table = pa.table({"a": np.arange(20_000) / 8, "b": ["u", "v"] * 10_000, "y": [0, 1] * 10_000})
    parquet.write_table(table, "tables/north.parquet")
    with pa.CompressedOutputStream("tables/south.csv.zst", "zstd") as file:  # large enough to be read in bulk
        csv.write_csv(table, file)
    cell = "<table:table-cell office:value-type='string' office:string-value='{}'/>"
    rows = "".join(f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>" for row in ("aby", "1u0"))
    with zipfile.ZipFile("tables/west.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        standard = "urn:oasis:names:tc:opendocument:xmlns"
        spaces = " ".join(f"xmlns:{name}='{standard}:{name}:1.0'" for name in ("office", "table"))
        book.writestr("content.xml", f"<table:table {spaces} table:name='one'>{rows}</table:table>")
    Path("tables/east.csv").write_text("a;b;y;ward\n1,5;u;0;Zürich\n", "cp1252")  # ASCII would not reach Beautiful Soup
    clients = Csv(Path("tables"), "y", ["a", "b"], categories={"b": ["u", "v"]}).clients()
    sizes = {name: len(data) for name, data in clients.items()}
    assert sizes == {"east": 1, "north": 20_000, "south": 20_000, "west": 1}


def check_plots():
    from matplotlib.figure import Figure

    Figure().subplots().figure.savefig("plot.svg")


def main():
    os.environ["FEDLOOM_CACHE"] = str(Path("cache").resolve())
    checks = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
    report, failed = os.fdopen(os.dup(1), "w", buffering=1), False
    for name in sys.argv[1:] or checks:
        with open(f"{name}.log", "w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        try:
            checks[name]()
            print(f"ok      {name}", file=report)
        except Exception:
            print(f"FAILED  {name}\n{Path(log.name).read_text()[-1000:]}{traceback.format_exc()[-2000:]}", file=report)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
