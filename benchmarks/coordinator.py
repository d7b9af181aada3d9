"""What `fedloom federation serve` costs, and a consortium's trial of it in containers.

    python benchmarks/coordinator.py idle [--sites 50] [--runs 1000] [--seconds 60]
    python benchmarks/coordinator.py start [--turns 3]
    python benchmarks/coordinator.py trial [--image fedloom]

Needs the `dev` extra. The trial also needs root, Docker, `nsenter` and `nft`, and exits with 1 on a changed bit.
"""

import argparse
import contextlib
import logging
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import yaml
from tiny_federation import FEDLOOM, TASK, write_patients

from fedloom.federation import identity
from fedloom.federation.audit import Audit
from fedloom.federation.coordinator_folder import Federation
from fedloom.federation.jobs import SiteJob
from fedloom.federation.service.store import Store, StoredRun
from fedloom.federation.site import SiteFolder
from fedloom.federation.submission import pack
from fedloom.federation.user import Unreachable, UserFolder
from fedloom.launch.site import _SiteServer
from fedloom.launch.ui.server import make_app

JOB = {"task": TASK, "rounds": 1, "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 16}}
IMPORTS = "from fedloom.system.start import import_torch; import_torch(); import fedloom.launch.served_master"
SUBNET = "10.213.7"
NO_WAY_IN = (
    "table inet wall { chain in { type filter hook input priority 0; policy drop; ct state established accept; }; }"
)
#: Each is submitted by both researchers, but for the last two. A batch of 4 needs a person's approval at each site.
TRIAL = [
    [],
    ["sites=[va, zurich]", "algorithm={name: fedprox, mu: 0.1}"],
    ["sites=[cleveland, hungary]", "server.optimizer={name: sgd, momentum: 0.9}"],
    ["sites=[va, cleveland]", "seed=1"],
    ["sites=[zurich, hungary]", "seed=2"],
    ["sites=[va, zurich]", "client.batch_size=4"],
]


def until(condition, patience=600, pause=0.02):
    deadline = time.monotonic() + patience
    while True:
        with contextlib.suppress(Unreachable):
            if value := condition():
                return value
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(pause)


def enrol(folder, sites, users, address=None):
    if address is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
    federation = Federation.create(folder / "fed", address)
    members = [SiteFolder.create(folder / name, name) for name in sites]
    for number, site in enumerate(members):
        write_patients(site.folder / "heart.csv", 60 + number)
        (site.folder / "site.yaml").write_text("data: {heart: heart.csv}\npolicy: {approve: builtin}\n")
    members += [UserFolder.create(folder / name, name) for name in users]
    for member in members:
        federation.add(member.folder / "request.pem", folder / "invite")
        member.join(folder / "invite")
    return members[: len(sites)], members[len(sites) :]


@contextlib.contextmanager
def running(*arguments):
    """Its log is shown only if it fails."""
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*FEDLOOM, *arguments], stderr=log) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()
            if process.wait():
                log.seek(0)
                print(log.read(), file=sys.stderr)


def seconds_of(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def idle(folder, options):
    """The sites are the real serving loop, each on a thread of this process."""
    sites, [user] = enrol(folder, [f"site{number}" for number in range(options.sites)], ["ana"])
    past = {"title": "Heart risk", "submitter": "ana", "submitted": identity.now(), "submission": "", "file": ""}
    Store(folder / "fed").save(*(StoredRun(id=str(id + 1), state="finished", **past) for id in range(options.runs)))
    with running("federation", "serve", folder / "fed") as coordinator:
        for site in sites:
            threading.Thread(target=_SiteServer(site, []).run, daemon=True).start()
        until(lambda: all(site.online for site in user.sites()), patience=60, pause=1)
        time.sleep(2)
        share = coordinator.cpu_percent(options.seconds)
        assert all(site.online for site in user.sites())
        calls = {"50 runs": user.runs, "all runs": lambda: list(user.all_runs()), "the sites": user.sites}
        pages = make_app(user.folder, "token").test_client()
        for page in ("/", "/sites", "/runs/1"):
            assert pages.get(f"{page}?token=token", follow_redirects=True).status_code == 200
            calls[f"the page {page}"] = partial(pages.get, f"{page}?token=token", follow_redirects=True)
        for name, call in calls.items():
            print(f"{name}: {1000 * statistics.median(seconds_of(call) for _ in range(5)):.0f} ms")
        print(f"idle: {share:.1f}% of a core, and {coordinator.memory_info().rss / 1e6:.0f} MB")


def start(folder, options):
    """From the command that submits an approved job, to its state `running` and to the end of its first round."""
    [site], [user] = enrol(folder, ["va"], ["ana"])
    (folder / "job.yaml").write_text(yaml.safe_dump(JOB))
    figures = {"imports": [], "running": [], "first round": []}
    with running("federation", "serve", folder / "fed"), running("site", "serve", site.folder):
        until(lambda: user.sites()[0].online)
        for turn in range(1, options.turns + 1):
            imports = [sys.executable, "-c", f"{IMPORTS}; import os; os._exit(0)"]
            figures["imports"].append(seconds_of(lambda imports=imports: subprocess.run(imports, check=True)))
            began = time.time()
            submit = [*FEDLOOM, "user", "submit", user.folder, folder / "job.yaml"]
            subprocess.run(submit, check=True, stdout=subprocess.DEVNULL)
            metrics = folder / "fed" / "runs" / str(turn) / "work" / "run" / "metrics.jsonl"
            until(lambda metrics=metrics: metrics.exists() and '"round": 1' in metrics.read_text())
            figures["first round"].append(time.time() - began)
            run = until(lambda id=str(turn): (run := user.run(id)).has_ended and run, pause=0.2)
            assert run.state == "finished", run.error
            figures["running"].append(run.started.timestamp() - began)
            print({name: round(seconds[-1], 2) for name, seconds in figures.items()}, flush=True)
    print(", ".join(f"{name}: {statistics.median(seconds):.2f} s" for name, seconds in figures.items()))


def docker(*arguments):
    return subprocess.check_output(["docker", *map(str, arguments)], stdin=subprocess.DEVNULL, text=True).strip()


def answers(address):
    with contextlib.suppress(OSError), socket.create_connection(address, timeout=2):
        return True
    return False


def start_containers(cleanup, folder, sites, image):
    """Each sees only its own folder. Gives the coordinator's."""
    network = docker("network", "create", "--internal", f"--subnet={SUBNET}.0/24", f"fedloom-{secrets.token_hex(4)}")
    cleanup.callback(docker, "network", "rm", network)

    def container(number, own, *arguments):
        for path in (own, *own.rglob("*")):
            os.chown(path, 10001, 10001)
        options = [f"--network={network}", f"--ip={SUBNET}.{number}", f"--volume={own}:/own", "--cap-drop=ALL"]
        name = docker("run", "--detach", *options, image, *arguments, "/own", "--metrics=0.0.0.0:9090")
        cleanup.callback(docker, "rm", "--force", "--volumes", name)
        return name

    coordinator = container(10, folder / "fed", "federation", "serve")
    for number, site in enumerate(sites, 11):
        pid = docker("inspect", "--format={{.State.Pid}}", container(number, site.folder, "site", "serve"))
        port = (f"{SUBNET}.{number}", 9090)
        until(lambda port=port: answers(port), pause=0.3)
        subprocess.run(["nsenter", "--net", "--target", pid, "nft", NO_WAY_IN], check=True)
        assert not answers(port)
    return coordinator


def ended(user, ids):
    runs = [run for run in user.runs(100) if run.id in ids]
    assert not [run.error for run in runs if run.state == "failed"], runs
    return all(run.has_ended for run in runs)


def model_of(user, id, folder):
    user.fetch(id, folder / id)
    return (folder / id / "model.safetensors").read_bytes()


def kill_in_mid_run(coordinator, user, spared):
    """Gives the runs that it has struck. It waits for one that is not among `spared`."""

    def under_way():
        return {run.id: run.round for run in user.runs() if run.state == "running" and 5 <= run.round < run.rounds - 50}

    struck = until(lambda: (found := under_way()).keys() - spared and found, pause=0.1)
    docker("kill", coordinator)
    docker("start", coordinator)
    print(f"killed the coordinator, with these runs at these rounds: {struck}", flush=True)
    return struck.keys()


def trial(folder, options):
    sites, users = enrol(folder, ["va", "zurich", "cleveland", "hungary"], ["ana", "ben"], f"{SUBNET}.10:50051")
    ana, ben = users
    job = folder / "job.yaml"
    job.write_text(yaml.safe_dump(JOB | {"rounds": 100, "checkpoint": {"every": 4}}))
    with contextlib.ExitStack() as cleanup:
        coordinator = start_containers(cleanup, folder, sites, options.image)
        until(lambda: all(site.online for site in ana.sites()), pause=0.5)
        began = time.monotonic()
        plan = [(ben, 5), (ana, 4), *((user, setting) for setting in range(4) for user in users)]
        runs = {user.submit(pack(job, TRIAL[setting]))[0]: (user, setting) for user, setting in plan}
        held, *others = runs
        kill_in_mid_run(coordinator, ana, kill_in_mid_run(coordinator, ana, set()))
        until(lambda: ended(ana, others), pause=1)
        waiting = ben.run(held)
        assert waiting.state == "waiting" and waiting.waiting_for.keys() == {"va", "zurich"}, waiting
        print(f"nine runs have finished after {time.monotonic() - began:.0f} s, and one {waiting.doing}", flush=True)
        for site in sites[:2]:
            SiteJob(site, waiting.job).approve()
            for path in site.folder.rglob("*"):  # this process is root
                with contextlib.suppress(FileNotFoundError):
                    shutil.chown(path, 10001, 10001)
        until(lambda: ended(ana, runs), pause=1)
        print(f"all ten have finished after {time.monotonic() - began:.0f} s", flush=True)

        undisturbed = [ben.submit(pack(job, overrides))[0] for overrides in TRIAL]
        until(lambda: ended(ben, undisturbed), pause=1)
        wanted = [model_of(ben, id, folder) for id in undisturbed]
        assert len(set(wanted)) == len(TRIAL)
        verdicts = Counter(model_of(user, id, folder) == wanted[setting] for id, (user, setting) in runs.items())
        resumed = [id for id in runs if "resuming" in (folder / id / "log.txt").read_text()]
        log = subprocess.run(["docker", "logs", coordinator], capture_output=True, text=True).stderr
    print(f"the runs {resumed} were resumed, and the audit has {Audit(folder / 'fed').verify().lines:,} lines")
    print("the coordinator's warnings:", [line for line in log.splitlines() if "warning:" in line or "error:" in line])
    print(f"{verdicts[True]} of {len(runs)} runs have their undisturbed bits")
    sys.exit(bool(verdicts[False]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["idle", "start", "trial"])
    parser.add_argument("--sites", type=int, default=50)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--image", default="fedloom", help="built from docker/Dockerfile")
    options = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory(prefix="fedloom-coordinator-", ignore_cleanup_errors=True) as folder:
        {"idle": idle, "start": start, "trial": trial}[options.what](Path(folder), options)


if __name__ == "__main__":
    main()
