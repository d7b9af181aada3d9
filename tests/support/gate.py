"""Holding a run still in the middle of a round, so that a test can strike at a known moment."""

import os
from pathlib import Path

from support.jobs import FRAGILE, merged

DEVICE_TASKS = Path(__file__).with_name("device_tasks.py")
#: Lets the task files import each other in any process.
IMPORTABLE = {"PYTHONPATH": os.pathsep.join(filter(None, [str(DEVICE_TASKS.parents[1]), os.environ.get("PYTHONPATH")]))}


class Gate:
    def __init__(self, folder):
        """For a run in `folder`/run. `job` gives the same bits as FRAGILE."""
        self._folder, self._metrics = Path(folder) / "gate", Path(folder) / "run" / "metrics.jsonl"
        self._folder.mkdir()
        task = {"name": f"{DEVICE_TASKS}:Held", "gate": str(self._folder)}
        # While a master evaluates, the next round runs, and could end before the line that closes the gate.
        self.job = merged(FRAGILE, {"task": task, "eval": {"where": "workers"}})

    def hold_after(self, rounds):
        (self._folder / "next").write_text(f"{rounds} {self._metrics}")
        (self._folder / "next").replace(self._folder / "hold")

    def open(self):
        (self._folder / "hold").unlink()

    def held(self, count=1):
        """The host of each process that has been held, by its id, once there are `count`."""
        found = {int(pid): host for pid, host in (path.name.split("@") for path in self._folder.glob("*@*"))}
        return found if len(found) >= count else None

    def forget(self):
        """A process that is still held soon shows up again."""
        for path in self._folder.glob("*@*"):
            path.unlink()
