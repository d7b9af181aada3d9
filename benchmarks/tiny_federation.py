"""A federation of three sites on this host, for tiny_jobs.py. It uses fedloom's commands alone."""

import json
import random
import socket
import subprocess
import sys

FEDLOOM = [sys.executable, "-P", "-m", "fedloom"]
SITES = {"north": 90, "south": 60, "west": 75}
TASK = {
    "name": "csv",
    "data": "site:heart",
    "features": ["age", "chol"],
    "target": "ill",
    "classes": [0, 1],
    "validation": 0.25,
    "partition": {"name": "iid", "clients": 1},
}


def command(*arguments):
    subprocess.run([*FEDLOOM, *map(str, arguments)], check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


def write_patients(path, count):
    draw = random.Random(count)
    rows = ["age,chol,ill"]
    for _ in range(count):
        age = draw.gauss(55, 9)
        rows.append(f"{age:.1f},{draw.gauss(240, 40):.0f},{int(draw.gauss(age, 5) > 55)}")
    path.write_text("\n".join(rows) + "\n")


def enrol(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command("federation", "init", folder / "fed", "--address", f"127.0.0.1:{port}")
    for name, patients in SITES.items():
        site = folder / name
        command("site", "init", site, "--name", name)
        write_patients(site / "heart.csv", patients)
        (site / "site.yaml").write_text("data: {heart: heart.csv}\npolicy: {approve: builtin}\n")
        command("federation", "add", folder / "fed", site / "request.pem", "--out", folder / f"{name}.invite")
        command("site", "join", site, folder / f"{name}.invite")


def run_master(job, folder):
    """Gives the master's exit code. A `folder` that exists has the federation and the sites of an earlier call."""
    if not folder.exists():
        folder.mkdir()
        enrol(folder)
    (folder / "job.json").write_text(json.dumps(job))
    sites = [subprocess.Popen([*FEDLOOM, "site", "serve", folder / name]) for name in SITES]
    try:
        master = [*FEDLOOM, "master", folder / "job.json", "--federation", folder / "fed"]
        return subprocess.run(master, timeout=600).returncode
    finally:
        for site in sites:
            site.terminate()
        for site in sites:
            site.wait()
