"""Several hosts and a real Slurm on one machine, from the scripts in the folder that FEDLOOM_LAB names.

The hosts are `head` and `node1` to `node3`. Each has its own network and name, and they share the disk.
A node resolves its own name to 127.0.1.1, as Debian does.

    master = cli.start("master", job, "--listen", "0.0.0.0:5000", prefix=lab.on("head"))
    worker = cli.start("worker", job, "--master", "head:5000", prefix=lab.on("node1", hide=[run_folder]))
    lab.hosts("cut", "node1")
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import PATIENCE, HostPrefix, Process

NODES = ("node1", "node2", "node3")

_HIDE = 'mkdir -p "$1" && mount -n -t tmpfs -o ro hidden "$1" && shift && exec "$@"'


class Command(Process):
    """Any command, with the methods of a `fedloom` process."""

    def __init__(self, command, folder, log, env=None):
        # The shell drops the last word, where `Process` puts the path of `fedloom`.
        super().__init__([], folder, log, env, prefix=["bash", "-c", 'exec "${@:1:$#-1}"', "bash", *command])


class Lab:
    def __init__(self, scripts, folder):
        self._scripts, self._folder, self._started = Path(scripts), Path(folder), []
        # Each pytest process has its own lab. A user's own commands find `fedloom` and `torchrun` on the path.
        self._variables = [
            f"LAB_NAME=pytest{os.getpid()}",
            f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        ]

    def _script(self, name, *arguments):
        return ["env", *self._variables, str(self._scripts / name), *map(str, arguments)]

    def _output(self, command):
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, timeout=4 * PATIENCE)
        assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def hosts(self, *arguments):
        """Run `hosts cut node2`, `heal`, `shape`, `kill`, `addr`, `pids` or `run`, and give its output."""
        return self._output(self._script("hosts", *arguments))

    def on(self, host, hide=()):
        """The words before a command that runs on `host`, and sees the folders in `hide` empty and read-only."""
        hiding = [word for folder in hide for word in ("bash", "-c", _HIDE, "hide", str(folder))]
        return HostPrefix(self._script("hosts", "run", host, *hiding))

    def start_slurm(self):
        """Also brings back nodes that were lost."""
        self._output(self._script("slurm", "up"))

    @property
    def login(self):
        """The words before a command that runs where sbatch and srun work."""
        return self._script("slurm", "run")

    def slurm(self, *command):
        """Run sbatch, squeue, scontrol or the like, and give its output."""
        return self._output([*self.login, *map(str, command)])

    def start(self, *command, folder=None, env=None):
        """Start any command, such as `lab.start(*lab.on("node1"), "torchrun", ...)`."""
        log = self._folder / f"lab-{len(self._started)}.log"
        self._started.append(Command(command, folder or self._folder, log, env))
        return self._started[-1]

    def close(self):
        self.hosts("down")
        for process in self._started:
            process.kill()


@pytest.fixture
def lab(tmp_path):
    """A new lab. A test that uses it gets the mark `lab`."""
    if not os.environ.get("FEDLOOM_LAB"):
        pytest.skip("set FEDLOOM_LAB to the folder with the `hosts` and `slurm` scripts")
    made = Lab(Path(os.environ["FEDLOOM_LAB"]).resolve(), tmp_path)
    try:
        made.hosts("up", len(NODES), "--loopback-names")
        yield made
    finally:
        made.close()
