"""What encryption adds to a round of a 100 MB model: between two hosts on a link of 1 Gbit/s, and on one host.

    FEDLOOM_LAB=FOLDER python benchmarks/encryption.py [REPEATS]

FOLDER holds the `hosts` script, which makes test hosts in network namespaces. Training takes no time here, so the
figures are the most that encryption can cost. Runs with and without it take turns.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import lab

CONTENDERS = Path(__file__).resolve().parent / "speed" / "contenders"
JOB = [CONTENDERS / "ballast.yaml", "task.clients=1", "cluster.device=cpu", "rounds=6"]


def later_rounds(lines):
    return [line["seconds"] for line in lines if line["round"] > 1]


def between_hosts(out, encrypted):
    return later_rounds(lab.run([*JOB, f"cluster.encrypt={encrypted}"], out, [[]]))


def on_one_host(out, encrypted):
    """Without a token, not even the control stream is encrypted."""
    token = [] if encrypted else ["env", "-u", "FEDLOOM_TOKEN"]
    command = lab.hosts("run", "head", *token, sys.executable, "-m", "fedloom")
    job = [*JOB, "cluster.workers=1", f"out={out}"]
    master = subprocess.Popen([*command, "master", *job, "--listen", "127.0.0.1:5000"])
    worker = subprocess.Popen([*command, "worker", *job, "--master", "127.0.0.1:5000"])
    if master.wait() or worker.wait():
        sys.exit("The master or the worker has failed.")
    return later_rounds(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))


def compare(name, run, repeats):
    seconds = {False: [], True: []}
    for _ in range(repeats):
        for encrypted, rounds in seconds.items():
            with tempfile.TemporaryDirectory() as folder:
                rounds += run(Path(folder, "run"), encrypted)
    clear, sealed = statistics.median(seconds[False]), statistics.median(seconds[True])
    return f"| {name} | {clear:.3f} s | {sealed:.3f} s | {sealed / clear - 1:+.1%} |"


def main(repeats):
    os.environ["PYTHONPATH"] = str(CONTENDERS)
    with lab.up(1):
        subprocess.run(lab.hosts("shape", "node1", "1gbit"), check=True)
        rows = [compare("Two hosts, 1 Gbit/s", between_hosts, repeats), compare("One host", on_one_host, repeats)]
    print("| A round | In the clear | By default | Cost |", "|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main(3)
        case [repeats] if repeats.isdigit() and int(repeats):
            main(int(repeats))
        case _:
            sys.exit(__doc__)
