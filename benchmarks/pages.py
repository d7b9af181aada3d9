"""How long `fedloom ui` takes to make its pages, the first time, for 1,000 runs and for a site with 1,000 offers.

coordinator.py times a researcher's pages.
"""

import json
import shutil
import tempfile
import time
from pathlib import Path

from tiny_federation import TASK, enrol

import fedloom
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import make_offer
from fedloom.federation.site import SiteFolder
from fedloom.launch.load import load_program
from fedloom.launch.ui.server import make_app

COUNT = 1000
ROUNDS = 1000


def write_runs(folder):
    """Copies of a short run, with its last line repeated."""
    first = folder / "run-0"
    fedloom.run({"task": "digits", "rounds": 2, "out": first, "cluster": {"workers": 0}})
    shutil.rmtree(first / "checkpoints")
    line = json.loads((first / "metrics.jsonl").read_text().splitlines()[-1])
    (first / "metrics.jsonl").write_text("".join(json.dumps(line | {"round": at}) + "\n" for at in range(ROUNDS + 1)))
    for number in range(1, COUNT):
        shutil.copytree(first, folder / f"run-{number}", copy_function=lambda old, new: Path(new).hardlink_to(old))


def write_offers(site):
    """Half of them are approved. Gives the last one's id."""
    for number in range(COUNT):
        job = {"task": TASK, "rounds": 1 + number, "client": {"state_at": "site"}, "eval": {"where": "workers"}}
        job |= {"cluster": {"transport": "grpc"}}
        offered = SiteJob.receive(site, make_offer(load_program(job).job, {}).content)
        if number % 2 == 0:
            offered.approve()
        else:
            offered.refuse()
        for round in range(10):
            offered.audit.note("release", round=round, kinds={"update": "plain"})
    return offered.id


def time_pages(folder, pages):
    browser = make_app(folder, "t").test_client()
    for name, (path, query) in pages.items():
        began = time.perf_counter()
        answer = browser.get(path, query_string={"token": "t", **query})
        assert answer.status_code == 200, answer.text
        print(f"{name}: {time.perf_counter() - began:.2f} s")


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_runs(folder / "runs")
        five = {"run": [f"run-{number}" for number in range(5)]}
        time_pages(folder / "runs", {"runs": ("/", {}), "five runs": ("/compare", five), "report": ("/report", five)})
        enrol(folder)
        last = write_offers(SiteFolder(folder / "north"))
        pages = {
            "offers": ("/", {}),
            "waiting offers": ("/", {"state": "pending"}),
            "one offer": (f"/offers/{last}", {}),
            "budget": ("/budget", {}),
            "what has left": ("/sent", {}),
        }
        time_pages(folder / "north", pages)


if __name__ == "__main__":
    main()
