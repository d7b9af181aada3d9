"""A master and its workers as separate processes, with faults planned for them: see `support.troubled`."""

import itertools
import json
import os
from pathlib import Path

from support.jobs import FRAGILE, bits, merged, results, write_job
from support.processes import free_address

#: FRAGILE, with every kind of state that a client can have.
STATEFUL = merged(
    FRAGILE,
    {
        "task": {"clients": 8},
        "clients_per_round": 5,
        "algorithm": "scaffold",
        "client": {"state": "keep", "steps": 2},
        "checkpoint": {"every": 1},
        "cluster": {"group_size": 2, "heartbeat_timeout": 2},
    },
)
TROUBLED = f"{Path(__file__).with_name('troubled.py')}:Troubled"


class Rig:
    def __init__(self, cli, job=STATEFUL, troubled=True, **changes):
        """Unless it is `troubled`, the job keeps its own task, and no fault can be planned."""
        self.cli, self.plain = cli, merged(job, changes)
        self.job = write_job(cli.folder, self.plain, task={"name": TROUBLED} if troubled else {})
        self.out, self.address = cli.folder / "run", free_address()
        self._faults, self._names = cli.folder / "faults", itertools.count(100)
        self._faults.mkdir()
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env = {"FAULTS": str(self._faults), "PYTHONPATH": os.pathsep.join(paths)}

    def start(self, command, *arguments, env=None, **options):
        return self.cli.start(command, self.job, *arguments, env=self.env | (env or {}), **options)

    def run(self, *overrides, **options):
        return self.start("run", *overrides, **options)

    def master(self, *overrides, **options):
        return self.start("master", "--listen", self.address, *overrides, **options)

    def worker(self, *overrides, **options):
        return self.start("worker", "--master", self.address, *overrides, **options)

    def plan(self, action, phase, round=0, client=None, repeat=False):
        """The first process to reach `phase` in `round` or later does `action`. Gives the fault's name.

        A pause holds one thread. A master trains, writes checkpoints and writes its status in three.
        """
        name = str(next(self._names))
        draft = self._faults / name
        draft.write_text(json.dumps({"action": action, "round": round, "client": client, "repeat": repeat}))
        draft.rename(f"{draft}.{phase}")
        return name

    def release(self, name):
        """End a pause, or a fault that repeats."""
        (self._faults / f"{name}.released").touch()
        for path in self._faults.glob(f"{name}.*ing"):
            path.unlink()

    def hits(self, name=None):
        path = self._faults / "hits.jsonl"
        found = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [hit for hit in found if name in (None, hit["name"])]

    def assert_undisturbed(self, train, **changes):
        """The run ended with the model and the metrics of the same job, left alone in one process."""
        alone = train(merged(self.plain, changes), cluster={"workers": 0})
        assert bits(self.out) == bits(alone.out)
        for ours, theirs in zip(results(self.out), results(alone.out), strict=True):
            assert ours == theirs, {
                key: (ours.get(key), value) for key, value in theirs.items() if ours.get(key) != value
            }
