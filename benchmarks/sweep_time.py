"""How much longer a sweep of twelve tiny jobs takes than one such job, as whole commands that take turns.

python benchmarks/sweep_time.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = [Path(__file__).resolve().parents[1] / "examples" / "digits.yaml", "rounds=5", "cluster.workers=0"]
COMMANDS = {"one job": ["run", *JOB], "twelve": ["sweep", *JOB, "client.optimizer.lr=0.05,0.1,0.2,0.4", "seed=0,1,2"]}


def seconds(arguments):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "fedloom", *arguments, f"out={folder}"], check=True, capture_output=True)
        return time.perf_counter() - began


if __name__ == "__main__":
    turns = [[seconds(command) for command in COMMANDS.values()] for _ in range(5)]
    one, twelve = map(statistics.median, zip(*turns, strict=True))
    print(f"one job: {one:.1f} s; twelve: {twelve:.1f} s, which is {twelve / one:.2f} times as long")
