"""Whole runs: a master, and sites that stay."""

import json
import signal
from datetime import timedelta

import psutil
import torch
from safetensors.torch import load_file

from fedloom.federation.jobs import jobs_of
from support.federation import TABLE, audit, configure, states, write_table
from support.jobs import bits, lines, weights, write_job
from support.processes import is_running, wait_until

TASK = """
import torch
from torch import nn
from torch.utils.data import TensorDataset
from pathlib import Path

import fedloom
from parts.pause import pause


class Patients(fedloom.Task):
    def __init__(self, data: Path):
        self.data = data

    def model(self):
        return nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 2))

    def clients(self):
        rows = torch.tensor([list(map(float, row.split(",")[2:])) for row in self.data.read_text().split()[1:]])
        return {"all": TensorDataset(rows[:, :2] / 100, rows[:, 2].long())}

    def loss(self, output, target):
        pause()
        return super().loss(output, target)
"""
PAUSE = """
import os, time
from pathlib import Path

if "SITE" in os.environ:
    Path(os.environ["SITE"], "imported").touch()


def pause():
    hold, metrics = Path("hold"), Path("run/metrics.jsonl")
    while metrics.exists() and metrics.read_text().count("\\n") > int(hold.read_text() or 0):
        Path(os.environ["SITE"], "held").touch()
        time.sleep(0.02)
"""


def test_an_approved_job_keeps_its_bits_through_kills_of_either_side(consortium, cli, tmp_path):
    (tmp_path / "code" / "parts").mkdir(parents=True)
    (tmp_path / "code" / "task.py").write_text(TASK)
    (tmp_path / "code" / "parts" / "pause.py").write_text(PAUSE)
    client = {"optimizer": {"name": "adam", "lr": 0.05}, "steps": 2, "batch_size": 8, "state": "keep", "local": "2.*"}
    job = {"task": {"name": "code/task.py:Patients", "data": "site:heart"}, "rounds": 8, "client": client}
    job = write_job(tmp_path, job, checkpoint={"every": 3})
    sites = [consortium.site("va", 33), consortium.site("zurich", 50)]

    def serve(site):
        return cli.start("site", "serve", site.folder, env={"SITE": str(site.folder)})

    def held_after(rounds):
        (tmp_path / "hold").write_text(str(rounds))
        master.until(lambda: len(lines(tmp_path / "run")) > rounds)
        (sites[0].folder / "held").unlink(missing_ok=True)
        master.until((sites[0].folder / "held").exists)

    servers, master = [serve(site) for site in sites], cli.start("master", job, "--federation", "fed", "out=calm")
    for site in sites:
        master.until(f"the site {site.name} has yet to approve")
    [row] = json.loads(cli("site", "jobs", "va", "--json"))
    assert (row["state"], row["data"]) == ("pending", ["heart"])
    assert "def pause():" in cli("site", "show", "va", row["id"])
    cli("site", "approve", "va", row["id"])
    master.until("worker va joined")
    master.until(lambda: f"yet to approve the job {row['id']}: zurich\n" in cli("status", "calm"))
    assert [(site.folder / "imported").exists() for site in sites] == [True, False]
    assert not list(sites[1].folder.rglob("*.py")) and not servers[1].descendants()
    cli("site", "approve", "zurich", row["id"])
    master.wait(0)
    assert [states(site) for site in sites] == [["done"], ["done"]]

    # Each site has the shared layer, its own head and its own metrics. Both ends agree on what was sent.
    shared, models = weights(tmp_path / "calm"), [weights(site.folder / "runs" / row["id"]) for site in sites]
    assert all(model.keys() == shared.keys() and torch.equal(model["0.weight"], shared["0.weight"]) for model in models)
    assert len({model["2.weight"][0, 0].item() for model in (shared, *models)}) == 3
    last = load_file(next((tmp_path / "va" / "state").rglob("8-*.safetensors")))
    assert torch.equal(models[0]["2.weight"], last["local/2.weight"])
    own = lines(tmp_path / "va" / "runs" / row["id"])
    assert [(line["round"], line["clients"]) for line in own if "train" in line] == [
        (n, ["va/all"]) for n in range(1, 9)
    ]
    sent, received = (
        [
            (line["round"], line["bytes"], line["sha256"])
            for line in audit(folder, "upload")
            if line.get("site", "va") == "va"
        ]
        for folder in (tmp_path / "va", tmp_path / "fed")
    )
    assert sent == received and [round for round, _, _ in sent] == list(range(1, 9))
    for folder in ("fed", "va"):
        assert {"offered", "approved", "joined", "model"} <= {line["event"] for line in audit(tmp_path / folder)}

    # The next run needs no new approval. A job's process dies, then a site, and then the master.
    (tmp_path / "hold").write_text("2")
    master = cli.start("master", job, "--federation", "fed")
    held_after(2)
    servers[0].descendants()[0].kill()
    held_after(4)
    [child] = servers[1].descendants()
    servers[1].kill()
    wait_until(lambda: not is_running(child))
    servers[1] = serve(sites[1])
    held_after(5)
    master.kill()
    (tmp_path / "hold").write_text("99")
    assert "after round 3" in cli("master", job, "--federation", "fed", "stop.last=2")
    assert bits(tmp_path / "run") == bits(tmp_path / "calm")
    for site in sites:
        first, second = (site.folder / "runs" / name for name in (f"{row['id']}.1", row["id"]))
        assert bits(first) == bits(second) and lines(first) == lines(second)

    # A site that lacks the model gets it when the finished job is run again.
    (second / "model.safetensors").unlink()
    cli("master", job, "--federation", "fed")
    assert bits(first) == bits(second)

    # A changed job is another job.
    (tmp_path / "code" / "parts" / "pause.py").write_text(f"{PAUSE}\n# more")
    master = cli.start("master", job, "--federation", "fed", "out=changed")
    master.until("the site va has yet to approve")
    assert states(sites[0]) == ["done", "pending"] and not servers[0].descendants()
    servers[0].signal(signal.SIGTERM)
    servers[0].wait(0)


def test_sites_come_grow_and_go_while_a_run_goes_on(consortium, cli, tmp_path):
    va, run = consortium.site("va", approve="builtin"), tmp_path / "run"
    consortium.invite(va, life=timedelta(days=10))
    job = write_job(tmp_path, TABLE, rounds=1_000_000, cluster={"workers": 1}, eval={"every": 0})

    def reaches(examples):
        """The first of the next rounds that has so many."""
        seen = len(lines(run))
        return master.until(lambda: next((line for line in lines(run)[seen:] if line["examples"] == examples), None))

    first, master = cli.start("site", "serve", va.folder), cli.start("master", job, "--federation", "fed")
    reaches(60)
    for process in (first, master):
        assert "the certificate of the site va expires on" in process.output
    assert "Stop that one first" in cli("site", "serve", va.folder, code=2)

    # A site that was added later has a note in a numeric cell.
    zurich = consortium.site("zurich", approve="builtin", min_examples=100, require=["secure_aggregation"])
    (zurich.folder / "heart.csv").write_text("age,chol,ill\n50,200,0\n61,see MRN7734 Jane Doe,1\n")
    second = cli.start("site", "serve", zurich.folder)
    master.until("the site zurich refuses the job: policy.require")
    configure(zurich, approve="builtin")
    master.until("the site zurich cannot run the job: InputError at the site zurich")
    reference = audit(zurich.folder, "error")[0]["reference"]
    [entry] = [line for line in zurich.log.read_text().splitlines() if f"{reference}:" in line]
    assert "MRN7734" in entry and reference in master.output
    write_table(zurich.folder / "next.csv", 25)
    (zurich.folder / "next.csv").replace(zurich.folder / "heart.csv")
    reaches(85)

    # The removed site leaves, and the other keeps its process through that and through its own renewal.
    [child] = first.descendants()
    consortium.invite(va)
    cli("federation", "remove", "fed", "zurich")
    reaches(60)
    second.until("the site zurich has been removed from the federation")
    assert first.descendants() == [child] and master.output.count("worker va joined") == 1

    # The only site's data grows.
    write_table(va.folder / "heart.csv", 70)
    psutil.Process(child.pid).terminate()
    line = reaches(70)
    assert (line["new_clients"], line["retired_clients"]) == (1, 1)
    master.until(lambda: audit(tmp_path / "fed", "entered")[-1]["round"] == line["round"])

    consortium.invite(zurich)
    reaches(95)
    cli("site", "refuse", "va", jobs_of(va)[0].id)
    master.until("the site va refuses the job: the site's operator has refused it")
    wait_until(lambda: not first.descendants())
    master.signal(signal.SIGTERM)
    master.wait(75)

    files = [path for folder in (run, tmp_path / "fed") for path in folder.rglob("*") if path.is_file()]
    seen = master.output.encode() + b"".join(path.read_bytes() for path in files)
    assert not [secret for secret in (b"MRN7734", b"Jane", b"heart.csv", bytes(zurich.folder)) if secret in seen]
    events = [line["event"] for line in audit(tmp_path / "fed") if line.get("site") == "zurich"]
    assert {"added", "refused", "error", "joined", "entered", "removed"} <= set(events)
