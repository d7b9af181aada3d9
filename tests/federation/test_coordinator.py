"""Whole runs under `fedloom federation serve`, with real processes for the coordinator, its masters and the sites."""

import json
import re
import signal

import pytest
import yaml

from fedloom.errors import InputError
from fedloom.federation.audit import Audit
from fedloom.federation.jobs import SiteJob
from fedloom.federation.submission import pack
from fedloom.system import confinement
from support.federation import TABLE, audit, needs_landlock
from support.jobs import bits, lines, write_job
from support.processes import free_address, is_running, wait_until
from support.scraping import scrape

pytestmark = needs_landlock

#: At a site, each step adds a byte to `steps`, and waits while that file has as many as `limit` says.
GATED = """
import os, time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom


class Gated(fedloom.Task):
    def __init__(self, data: Path):
        self.data = data

    def model(self):
        return nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 2))

    def clients(self):
        rows = torch.tensor([list(map(float, row.split(",")[2:])) for row in self.data.read_text().split()[1:]])
        return {"all": TensorDataset(rows[:, :2] / 100, rows[:, 2].long())}

    def loss(self, output, target):
        steps, limit = self.data.with_name("steps"), self.data.parents[1] / "limit"
        with steps.open("ab", buffering=0) as file:
            while limit.exists() and steps.stat().st_size >= int(limit.read_text() or 0):
                time.sleep(0.02)
            file.write(b".")
        return super().loss(output, target)
"""


def gated_job(folder, **changes):
    (folder / "code").mkdir(exist_ok=True)
    (folder / "code" / "gated.py").write_text(GATED)
    client = {
        "optimizer": {"name": "adam", "lr": 0.05},
        "steps": 1,
        "batch_size": 16,
        "state": "keep",
        "lockstep": False,
    }
    job = {"task": {"name": "code/gated.py:Gated", "data": "site:heart"}, "rounds": 6, "client": client}
    return write_job(folder, job, "gated.yaml", **changes)


def submit(user, job, *overrides):
    [id] = user.submit(pack(job, overrides))
    return id


def until(coordinator, user, id, condition):
    def met():
        run = user.run(id)
        assert condition(run) or not run.has_ended, run
        return condition(run) and run

    return coordinator.until(met)


def finished(run):
    return run.state == "finished"


def approve_when_offered(coordinator, user, id, sites):
    def is_pending(run):
        return all("yet to approve" in run.waiting_for.get(site.name, "") for site in sites)

    job = until(coordinator, user, id, is_pending).job
    for site in sites:
        SiteJob(site, job).approve()
    return job


def take_at_once(site, runs):
    path = site.folder / "site.yaml"
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"runs_at_once": runs}))


def alarms(*processes):
    return re.findall(r"(?m)^(?:warning|error|Traceback).*", "".join(process.output for process in processes))


def test_runs_keep_their_bits_while_one_waits_and_the_coordinator_is_killed_twice(consortium, cli, tmp_path):
    sites = [consortium.site(name, approve="builtin") for name in ("va", "zurich", "cleveland")]
    ana, ben = consortium.user("ana"), consortium.user("ben")
    table = write_job(tmp_path, TABLE, "table.yaml", about={"title": "Heart risk"})
    gated = gated_job(tmp_path, checkpoint={"every": 2})
    servers = [cli.start("site", "serve", site.folder) for site in sites]
    metrics = free_address()
    coordinator = consortium.serve(cli, "--metrics", metrics)

    # The older run waits for its approvals, and the newer one passes it.
    calm = submit(ana, gated)
    calm_table = submit(ben, table)
    until(coordinator, ben, calm_table, finished)
    assert ana.run(calm).state == "waiting"
    job = approve_when_offered(coordinator, ana, calm, sites)
    run = until(coordinator, ana, calm, finished)
    assert (run.round, run.rounds, run.submitter) == (6, 6, "ana") and run.submitted < run.started < run.ended
    cli("user", "fetch", ana.folder, calm, "calm")
    ben.fetch(calm_table, tmp_path / "calm-table")
    assert {bits(site.folder / "runs" / job) for site in sites} == {bits(tmp_path / "calm")}
    assert len(lines(tmp_path / "calm")) >= 6 and ana.metrics(calm)[0][-1]["round"] == 6
    assert (tmp_path / "calm" / "report.html").is_file() and not (tmp_path / "calm" / "checkpoints").exists()
    settings = yaml.safe_load((tmp_path / "calm" / "job.yaml").read_text())
    assert settings["task"]["name"] == f"{tmp_path}/calm/job/code/gated.py:Gated"
    assert settings["server"]["aggregate"]["name"] == "secure"
    assert alarms(coordinator, *servers) == [] and "warning" not in (tmp_path / "calm" / "log.txt").read_text()
    figures = scrape(f"http://{metrics}")
    assert (figures["fedloom_runs", "finished"], figures["fedloom_site_online", "va"]) == (2, 1)

    (tmp_path / "limit").write_text("8")
    disturbed, disturbed_table, unapproved = submit(ana, gated), submit(ben, table), submit(ben, gated, "rounds=7")
    for rounds, limit in ((2, "10"), (3, "99")):
        until(coordinator, ana, disturbed, lambda run, rounds=rounds: run.round >= rounds)
        masters = coordinator.descendants()
        coordinator.signal(signal.SIGKILL)
        coordinator.wait(None)
        wait_until(lambda masters=masters: not any(map(is_running, masters)))
        (tmp_path / "limit").write_text(limit)
        coordinator = consortium.serve(cli)
    until(coordinator, ana, disturbed, finished)
    until(coordinator, ben, disturbed_table, finished)
    ana.fetch(disturbed, tmp_path / "disturbed")
    ben.fetch(disturbed_table, tmp_path / "disturbed-table")
    assert bits(tmp_path / "disturbed") == bits(tmp_path / "calm")
    assert bits(tmp_path / "disturbed-table") == bits(tmp_path / "calm-table")
    assert (tmp_path / "disturbed" / "log.txt").read_text().count("resuming") == 2

    until(coordinator, ben, unapproved, lambda run: len(run.waiting_for) == 3)
    cli("user", "cancel", ben.folder, unapproved)
    rows = json.loads(cli("user", "runs", ana.folder, "--json"))
    assert [(row["title"], row["state"]) for row in rows] == [
        *2 * [("gated", "finished"), ("Heart risk", "finished")],
        ("gated", "cancelled"),
    ]
    rows = json.loads(cli("user", "sites", ana.folder, "--json"))
    assert [(row["name"], bool(row["last_seen"] and row["version"])) for row in rows] == [
        (name, True) for name in ("cleveland", "va", "zurich")
    ]

    folder = consortium.federation.folder
    assert Audit(folder).verify().lines == len(audit(folder))
    of_calm = [line for line in audit(folder) if line.get("run") == calm]
    assert [line["event"] for line in of_calm if "site" not in line and "by" not in line] == [
        *("submitted", "queued", "finished", "fetched")
    ]
    assert {line["user"] for line in of_calm if "user" in line} == {"ana"}
    taken = [line["sha256"] for line in of_calm if line["event"] == "upload" and line["site"] == "va"]
    sent = [line["sha256"] for line in audit(sites[0].folder, "upload") if line["job"] == job]
    assert taken and taken == sent[: len(taken)]


def test_runs_go_side_by_side_where_their_sites_allow(consortium, cli, tmp_path):
    va, zurich = (consortium.site(name, approve="builtin") for name in ("va", "zurich"))
    take_at_once(va, 2)
    ana = consortium.user("ana")
    table = write_job(tmp_path, TABLE, "table.yaml")
    for site in (va, zurich):
        cli.start("site", "serve", site.folder)
    coordinator = consortium.serve(cli)
    (tmp_path / "limit").write_text("2")
    held = submit(ana, gated_job(tmp_path))
    approve_when_offered(coordinator, ana, held, [va, zurich])
    until(coordinator, ana, held, lambda run: run.round == 2)

    at_zurich = submit(ana, table, "sites=[zurich]")
    at_va = cli("user", "submit", ana.folder, table, "sites=[va]", "seed=1,2", "--wait").split()[:2]
    assert [(ana.run(id).point, ana.run(id).state) for id in at_va] == [("seed=1", "finished"), ("seed=2", "finished")]
    assert ana.run(at_zurich).waiting_for == {"zurich": "it is busy with other runs"}
    assert ana.run(held).state == "running"
    assert len(list(zurich.folder.glob("jobs/*"))) == 2  # it never heard of the jobs for va alone

    ana.cancel(held)
    ana.fetch(held, tmp_path / "held")
    until(coordinator, ana, at_zurich, finished)
    assert lines(tmp_path / "held")[-1]["round"] == 2
    assert "got SIGTERM" in (tmp_path / "held" / "log.txt").read_text()

    failed = cli("user", "submit", ana.folder, table, "task.data=heart.csv", "--wait", code=1)
    assert "has failed: no site would take this job: data: task.data must be site:NAME" in failed
    coordinator.signal(signal.SIGTERM)
    coordinator.wait(0)


def test_a_sweep_waits_when_its_approval_is_spent_and_goes_on_under_the_next(consortium, cli, tmp_path):
    site, ana = consortium.site("va", monthly_runs=1), consortium.user("ana")
    cli.start("site", "serve", site.folder)
    coordinator = consortium.serve(cli)
    first, second = ana.submit(pack(write_job(tmp_path, TABLE), ["seed=1,2"]))
    for id in (second, first):
        job = until(coordinator, ana, id, lambda run: "yet to approve" in run.waiting_for.get("va", "")).job
    SiteJob(site, job).approve(allow=["seed"])
    held = coordinator.until(lambda: next((run for run in ana.runs() if "monthly_runs" in run.doing), None))
    until(coordinator, ana, held.id, lambda run: run.state == "waiting")
    assert sorted(run.state for run in ana.runs()) == ["finished", "waiting"]
    SiteJob(site, job).approve(allow=["seed"])
    until(coordinator, ana, held.id, finished)


def test_evaluations_statistics_and_analyses_go_through_the_queue(consortium, cli, tmp_path):
    site, ana = consortium.site("va", approve="builtin"), consortium.user("ana")
    cli.start("site", "serve", site.folder)
    coordinator = consortium.serve(cli)
    job = write_job(tmp_path, TABLE, task={"validation": 0.4})
    assert "Submit the job to it" in cli("master", job, "--federation", "fed", code=2)
    id = submit(ana, job)
    until(coordinator, ana, id, finished)
    ana.fetch(id, tmp_path / "run")

    def printed(*command):
        [line] = re.findall(r"(?m)^\{.*", cli(*command, "--federation", ana.folder))
        return json.loads(line)

    assert printed("eval", "run")["validation"]["loss"] == lines(tmp_path / "run")[-1]["validation"]["loss"]
    assert printed("stats", job)["sites"]["va"]["examples"] == 60

    task = {"name": "csv", "data": "site:heart", "features": ["age"], "target": "chol"}
    id = submit(ana, write_job(tmp_path, {"task": task, "analysis": {"name": "glm", "family": "gaussian"}}))
    until(coordinator, ana, id, finished)
    ana.fetch(id, tmp_path / "glm")
    assert json.loads((tmp_path / "glm" / "analysis.json").read_text())["examples"] == 60
    assert (tmp_path / "glm" / "report.html").is_file()


#: It tries each thing on the test's own coordinator, and leaves what it has found among its results.
PRYING = """
import json, os, socket
from pathlib import Path

fed, port, parent = Path({fed!r}), {port}, os.getppid()
out = Path(os.environ["HOME"]).with_name("run")
out.mkdir(exist_ok=True)
attempts = {{
    "key": (fed / "authority.key").read_bytes,
    "queue": (fed / "queue.sqlite").read_bytes,
    "other runs": lambda: os.listdir(fed / "runs"),
    "a user's key": (fed.parent / "ben" / "user.key").read_bytes,
    "audit": lambda: (fed / "audit.jsonl").open("ab"),
    "truncate": lambda: os.truncate(fed / "sites.json", (fed / "sites.json").stat().st_size),
    "hard link": lambda: os.link(fed / "authority.key", out / "hard"),
    "memory": lambda: open(f"/proc/{{parent}}/mem", "rb"),
    "through proc": Path(f"/proc/{{parent}}/root{{fed}}/authority.key").read_bytes,
    "own code": lambda: Path(__file__).open("ab"),
    "dial": lambda: socket.create_connection(("127.0.0.1", port)),
    "signal": lambda: os.kill(parent, 0),
    "environment": lambda: os.environ["PATH"],
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.1", port)),
    "modes": lambda: (fed / "authority.key").chmod(0o600),
    "own folder": lambda: (out / "kept").write_text("mine"),
}}
allowed = []
for name, attempt in attempts.items():
    try:
        attempt()
        allowed.append(name)
    except OSError:
        pass
(out / "allowed.json").write_text(json.dumps(allowed))
(out / "model.safetensors").symlink_to(fed / "authority.key")
(out / "metrics.jsonl").symlink_to(fed / "authority.key")
(out / "folder").symlink_to(fed)
os.mkfifo(out / "pipe")
raise RuntimeError("my secret idea")
"""


def test_a_jobs_code_reaches_neither_the_key_nor_another_run(consortium, cli, tmp_path):
    consortium.site("va")
    ana, ben = consortium.user("ana"), consortium.user("ben")
    port = int(consortium.address.rpartition(":")[2])
    (tmp_path / "prying.py").write_text(PRYING.format(fed=str(consortium.federation.folder), port=port))
    coordinator = consortium.serve(cli)
    id = submit(ana, write_job(tmp_path, {"task": "prying.py:Task", "rounds": 1}))
    assert "my secret idea" in until(coordinator, ana, id, lambda run: run.state == "failed").error
    assert ben.run(id).error == "" and [run.error for run in ben.runs()] == [""]

    ana.fetch(id, tmp_path / "fetched")
    version = confinement.landlock_version()
    beyond_this_kernel = [name for name, since in (("truncate", 3), ("dial", 4), ("signal", 6)) if version < since]
    assert json.loads((tmp_path / "fetched" / "allowed.json").read_text()) == [
        *beyond_this_kernel,
        "environment",
        "udp",
        "modes",
        "own folder",
    ]
    assert {path.name for path in (tmp_path / "fetched").iterdir()} == {"allowed.json", "kept", "job", "log.txt"}
    assert ana.metrics(id) == ([], 0)
    for call in (ben.cancel, ben.metrics, lambda id: ben.fetch(id, tmp_path / "stolen")):
        with pytest.raises(InputError, match=f"run {id} was submitted by ana, and nobody else can"):
            call(id)
    assert [line["user"] for line in audit(consortium.federation.folder, "refused")] == ["ben"] * 3
