"""The manual's commands, jobs and code. Those for torchrun, Slurm and Docker also run in their own tests."""

import json
import re
import runpy
import shlex
import shutil
import subprocess

import jsonschema
import pytest
import torch
import typer

import fedloom
from fedloom import tasks
from fedloom.config import yamlfile
from fedloom.config.grid import command_line_layer, is_sweep_file, load_plan
from fedloom.config.jobfile import load_job
from fedloom.launch.cli import app
from fedloom.launch.load import load_program
from fedloom.launch.starter import job_schema, write_starter
from fedloom.launch.sweep.check import load_point
from fedloom.tasks.digits import Digits
from support.jobs import PLAIN, lines, merged, write_job
from support.pages import ROOT, blocks_on, commands_on
from support.processes import free_address
from support.tasks import Plain

PAGES = sorted(path.name for path in ROOT.glob("docs/*.md"))
#: By their whole names, such as "run" and "site serve".
COMMANDS = {
    f"{name} {word}".strip(): command
    for name, top in typer.main.get_command(app).commands.items()
    for word, command in getattr(top, "commands", {"": top}).items()
}
SCHEMA = job_schema()
#: Stands for the reader's own job.yaml, and for the keys that a fragment leaves out.
ANY_JOB = {"task": "mnist", "rounds": 100}

# With no PATH, bash expands a block's words and can start nothing.
RECORDER = r"""
fedloom() { printf '%s\t' fedloom "$@" >> calls; echo >> calls; }
torchrun() { fedloom "$@"; }
srun() { fedloom "$@"; }
docker() { [[ " $* " != *" fedloom "* ]] || fedloom "$@"; }
PATH=/nonexistent
"""


@pytest.fixture
def calls_in(tmp_path):
    """The arguments that a block of shell commands gives to fedloom, call by call."""

    def calls_in(block):
        (tmp_path / "calls").write_text("")
        subprocess.run(["bash", "-c", RECORDER + block], cwd=tmp_path, capture_output=True, check=False)
        calls = (tmp_path / "calls").read_text().splitlines()
        return [call.rpartition("fedloom\t")[2].removeprefix("--\t").split("\t")[:-1] for call in calls]

    return calls_in


def split_command(words):
    """The command's name, and the words after it."""
    length = 1 if words[0] in COMMANDS else 2
    return " ".join(words[:length]), words[length:]


def quoted_on(page):
    text = re.sub(r"(?ms)^```.*?^```", "", (ROOT / "docs" / page).read_text())
    return re.findall(r"`([^`]+)`", text)


def on_every_page(*languages):
    found = [(page, block) for page in PAGES for language in languages for block in blocks_on(page, language)]
    return [pytest.param(block, id=page) for page, block in found if "yaml" in languages or "fedloom " in block]


@pytest.mark.parametrize("block", on_every_page("bash", "sh"))
def test_a_block_of_commands_parses_and_its_overrides_fit(block, calls_in):
    calls = calls_in(block)
    assert len(calls) >= len(re.findall(r"\bfedloom [-a-z]", re.sub("#.*", "", block)))
    for name, arguments in map(split_command, calls):
        given = COMMANDS[name].make_context(name, arguments).params
        if name == "sweep":
            if str(given["job"]).startswith(("examples/", "benchmarks/", "reproductions/")):
                load_point(load_plan(ROOT / given["job"], command_line_layer(given["overrides"] or ())).points[-1])
        elif job := given.get("job"):
            load_program(ROOT / job if str(job).startswith("examples/") else ANY_JOB, given["overrides"] or ())


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_in_the_text_exist(page):
    for quoted in quoted_on(page):
        if re.match(r"fedloom\s+[a-z]", quoted):
            flags = {
                flag for parameter in COMMANDS[split_command(quoted.split()[1:])[0]].params for flag in parameter.opts
            }
            assert set(re.findall(r"--[a-z-]+", quoted)) <= flags, quoted


def test_the_api_page_names_all_that_is_public():
    quoted = " ".join(quoted_on("api.md"))
    public = [f"fedloom.{name}" for name in fedloom.__all__] + [f"fedloom {name}" for name in COMMANDS]
    for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("launch/templates/*/*.py"), *ROOT.glob("docs/*.md")]:
        for module, names in re.findall(r"(?m)^from (fedloom\S*) import (.*)", path.read_text()):
            public += [f"{module}.{name}" for name in names.split(", ")]
    assert [name for name in public if name not in quoted] == []


@pytest.mark.parametrize("page", PAGES)
def test_job_keys_in_the_text_exist(page):
    known = set(re.findall(r"(?m)^\| `([\w.]+)` \|", (ROOT / "docs" / "job.md").read_text()))  # it is generated
    sections = {key.partition(".")[0] for key in known if "." in key} - {"task", "algorithm"}
    # An algorithm's `server` and `client` objects, an optimizer's arguments, and a file.
    others = r"server\.(state|clients|sizes)|client\.(message|model|data|loss|backward|batches)|"
    others += r"server\.(log|step)|log\.NAME|\w+\.optimizer\.\w+|\w+\.(py|json|txt|yaml)"
    keys = {found[0] for quoted in quoted_on(page) if (found := re.match(r"[a-z]+(\.\w+)+", quoted))}
    assert {key for key in keys - known if key.partition(".")[0] in sections and not re.fullmatch(others, key)} == set()


@pytest.mark.parametrize("block", on_every_page("yaml"))
def test_a_job_fragment_is_valid(block):
    job = ANY_JOB | yamlfile.parse(block, "the manual")
    if "analysis" in job:
        del job["rounds"]
    if is_sweep_file(job):
        load_point(load_plan(yamlfile.parse(block, "") | {"job": ROOT / job["job"]}, {}).points[-1])
        return
    jsonschema.validate(job, SCHEMA)
    if load_job(job).job.task.name in tasks.BUILT_IN:
        load_program(job)


def fragments_on(page):
    return [yamlfile.parse(block, page) for block in blocks_on(page, "yaml")]


def test_the_jobs_for_bad_clients_privacy_stragglers_and_stopping_run(train):
    robust, krum = fragments_on("algorithms.md#bad-clients")
    [private] = fragments_on("privacy.md#protect-each-client")
    assert train({"task": "digits", "rounds": 1, "cluster": {"workers": 0}} | krum).history[1]["clients"] == 10
    [patient], [stopping] = fragments_on("failures.md"), fragments_on("tasks.md")
    assert [line["clients"] for line in train(merged(PLAIN, robust | patient)).history[1:]] == [4, 4]
    first, second = (line["epsilon"] for line in train(merged(PLAIN, private)).history[1:])
    assert 0 < first < second
    summary = train(merged(PLAIN, stopping), rounds=100, eval={"every": 1}).summary
    assert summary["reason"] in ("target", "patience") and summary["rounds"] < 100


def test_the_check_prints_what_the_manual_shows(cli, calls_in, tmp_path):
    [block] = blocks_on("monitoring.md", "console")
    command, *shown = block.splitlines()
    write_starter(tmp_path, "images")
    [call] = calls_in(command.removeprefix("$ "))
    assert cli(*call, "cluster.device=cpu").splitlines() == shown


def test_the_sweep_behind_the_picture_gives_three_bands(calls_in, tmp_path, monkeypatch):
    [block] = blocks_on("monitoring.md", "sh")
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "digits.yaml", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    for _, job, *overrides in calls_in(block)[:-1]:
        fedloom.run(job, [*overrides, "rounds=1", "clients_per_round=1", "cluster.workers=0"])
    app(calls_in(block)[-1], standalone_mode=False)  # now that its pattern has folders to match
    page = (tmp_path / "report.html").read_text()
    assert all(f"{name}-* (3 seeds)" in page for name in ("fedavg", "scaffold", "fedadam"))


def on_this_host(block):
    return re.sub(r"\S+:50051", free_address(), block).replace("/its/own", "its-own")


def test_a_sweep_file_and_its_tables_as_the_manual_shows(cli, calls_in, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "methods.yaml").write_text(blocks_on("experiments.md", "yaml")[0])
    _, [sweep], [report], *_ = map(calls_in, blocks_on("experiments.md", "bash"))
    assert "picked by the highest mean validation.accuracy" in cli(*sweep, "rounds=1")
    cli(*report)
    assert "FedAdam & server.optimizer.lr=0.0" in (tmp_path / "table.tex").read_text()
    assert (tmp_path / "curves.pdf").exists() and len((tmp_path / "runs.csv").read_text().splitlines()) == 3


def test_a_master_and_two_sites(cli, calls_in, tmp_path):
    _, block = commands_on("machines.md#a-master-and-its-workers")
    master, worker = calls_in(on_this_host(block))
    (tmp_path / "its-own").mkdir()
    (tmp_path / "its-own" / "north.csv").write_text("x,y\n1,2\n2,4\n")
    write_job(tmp_path, {"task": {"name": "csv", "data": "absent", "features": ["x"], "target": "y"}, "rounds": 1})
    for process in [
        cli.start(*call, env={"FEDLOOM_TOKEN": "a secret of some length"}) for call in (master, worker, worker)
    ]:
        process.wait(0)
    assert lines(tmp_path / "run")[-1]["examples"] == 2


def test_a_token_and_mutual_tls(cli, calls_in, tmp_path):
    export, _ = commands_on("machines.md#a-master-and-its-workers")
    [block] = commands_on("machines.md#networks")
    token = subprocess.check_output(["bash", "-c", f"{export}\necho $FEDLOOM_TOKEN"], text=True).strip()
    assert len(token) == 64
    certs, master, worker = calls_in(on_this_host(block))
    write_job(tmp_path, PLAIN, cluster={"workers": 1})
    cli(*certs)
    for process in [cli.start(*call, env={"FEDLOOM_TOKEN": token}) for call in (master, worker)]:
        process.wait(0)
    assert lines(tmp_path / "run")[-1]["round"] == 2


def executed(block, **names):
    names |= {"fedloom": fedloom, "torch": torch}
    exec(block, names)
    return names


def test_the_tutorial_and_then_the_guide_to_trained_models(cli, tmp_path, monkeypatch):
    folder, scores = tmp_path, []
    for command in "\n".join(
        commands_on("tutorial.md") + commands_on("experiments.md#use-a-trained-model")
    ).splitlines():
        program, *arguments = shlex.split(command, comments=True)
        if program == "cd":
            folder /= arguments[0]
            continue
        assert program == "fedloom"
        if arguments[0] == "predict":  # it needs a run on a table, which test_predict.py has
            continue
        output = cli(*arguments, folder=folder)
        if arguments[0] == "eval":
            scores.append(json.loads(output.splitlines()[-1])["test"])

    history = lines(folder / "runs" / "images")
    assert [line["round"] for line in history] == list(range(26))
    assert history[0]["test"]["accuracy"] < 0.3 and history[-1]["test"]["accuracy"] > 0.97
    final, again, best = scores
    assert final == again == pytest.approx(history[-1]["test"])
    assert best["accuracy"] == max(line["test"]["accuracy"] for line in history if "test" in line)
    assert "fedprox" in (folder / "report.html").read_text()
    assert (folder / "best" / "model.safetensors").exists()
    assert lines(folder / "runs" / "second")[0]["test"] == history[-1]["test"]

    monkeypatch.chdir(folder)
    [block] = blocks_on("tutorial.md", "python")
    images = runpy.run_path("task.py")["Images"]  # an import would leave a module named `task` to later tests
    model = executed(block.replace("from task import Images", ""), Images=images)["model"]
    inputs, labels = images().test_data().tensors
    assert (model(inputs).argmax(1) == labels).float().mean().item() == pytest.approx(final["accuracy"])


def test_the_two_kinds_of_metric():
    block, *_ = blocks_on("tasks.md", "python")
    names, output = executed(block), torch.tensor([[2.0, -1.0], [1.0, 3.0]])
    assert names["accuracy"](output, torch.tensor([0, 0]), None) == 0.5
    dice = names["Dice"]()
    assert dice.compute(dice.stats(output, torch.tensor([[1, 0], [0, 1]]))) == pytest.approx(0.8)


def test_a_sampler_and_a_loop_of_ones_own(train):
    *_, sampler, loop = blocks_on("tasks.md", "python")
    sampled = type("Sampled", (Plain,), {"make_sampler": executed(sampler)["make_sampler"]})
    looping = type("Looping", (sampled,), {"train_client": executed(loop)["train_client"]})
    own, builtin, shuffled = (train(PLAIN | {"task": task}).history[-1] for task in (looping, sampled, Plain))
    assert own["test"] == builtin["test"] != shuffled["test"]
    assert own["train"]["loss"] == pytest.approx(builtin["train"]["loss"])


def test_ones_own_task_takes_a_partition(train):
    block, _ = blocks_on("datasets.md", "python")
    task = type("Whole", (executed(block, my_dataset=Plain().test_data)["Mine"],), {"model": lambda _: Plain().model()})
    line = train({"task": {"name": task, "partition": {"name": "dirichlet", "clients": 5}}, "rounds": 1}).history[-1]
    assert (line["clients"], line["examples"]) == (5, 50)


def test_ones_own_tracker_and_a_run_from_python(train, tmp_path, monkeypatch, capsys):
    [tracker], [run] = blocks_on("monitoring.md", "python"), blocks_on("api.md", "python")
    (tmp_path / "printer.py").write_text(f"import fedloom\n{tracker}")
    monkeypatch.chdir(tmp_path)
    result = train(PLAIN, log={"trackers": "printer.py:Printer"})
    first, _, last = (line.get("test", {}).get("loss") for line in result.history)
    assert capsys.readouterr().out.splitlines() == [f"{result.out} 0.1", f"0 {first}", "1 None", f"2 {last}", "done"]

    result = executed(run, Digits=type("Digits", (Digits,), {}))["result"]
    assert result.summary["rounds"] == 20 and result.history[-1]["test"]["accuracy"] > 0.5


def test_personal_models_as_the_manual_shows(cli, calls_in, tmp_path):
    [job], (export, _) = fragments_on("algorithms.md#personal-models"), commands_on("algorithms.md#personal-models")
    run = fedloom.run(job | {"rounds": 10, "cluster": {"workers": 0}, "out": tmp_path / "runs" / "job"})
    assert run.history[-1]["personal"]["accuracy"] > 0.6
    cli(*calls_in(export)[0])
    assert (tmp_path / "model-of-3" / "model.safetensors").exists()
