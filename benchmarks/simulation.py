"""Schedules of lost, late and restarted parties, through the real dispatcher, reducers and secure protocol.

    python benchmarks/simulation.py [--schedules 10000] [--first 0] [--relay]
    python benchmarks/simulation.py --seed N [--relay]

The second form repeats one schedule and prints its events. tests/simulation/ says what is simulated and what is
checked. With `--relay`, up to 256 workers relay to each other. Needs the `dev` extra. Exits with 1 if any fails.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from simulation.checks import Failure, simulate
from simulation.relay import simulate_relay


def repeat(simulate, seed):
    try:
        world = simulate(seed)
    except Failure as failure:
        print(*failure.trace, sep="\n")
        raise
    print(*world.trace, "It passes.", sep="\n")


def run_many(simulate, seeds):
    events = Counter()
    failures = 0
    began = time.process_time()
    for done, seed in enumerate(seeds, 1):
        try:
            events += simulate(seed).seen
        except Failure as failure:
            failures += 1
            print(failure, flush=True)
        if done % 1000 == 0:
            print(f"{done} schedules so far", flush=True)
    print("\n| Event | Times |\n|---|---|")
    for kind, times in sorted(events.items()):
        print(f"| {kind} | {times:,} |")
    print(f"\n{len(seeds) - failures:,} of {len(seeds):,} schedules pass, in {time.process_time() - began:.0f} CPU s")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first schedule's seed")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--relay", action="store_true")
    given = parser.parse_args()
    chosen = simulate_relay if given.relay else simulate
    if given.seed is None:
        run_many(chosen, range(given.first, given.first + given.schedules))
    else:
        repeat(chosen, given.seed)
