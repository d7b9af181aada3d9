"""Containers for tests. They share no disk and no address, and nothing leaves their networks."""

import json
import os
import secrets
import shutil
import subprocess
from pathlib import Path

import yaml

from support.jobs import write_job
from support.pages import ROOT
from support.processes import wait_until

#: In seconds. A container starts slowly on a busy machine, so only a hang takes this long.
PATIENCE = 300
BUILD_PATIENCE = 1800
#: Between two looks at a container. Each look starts `docker`, which takes CPU time from the containers.
_PAUSE = 0.4
#: A job for `write_held_job`, with dropout, random augmentation, and Adam on both sides.
HELD = {
    "task": "held.py:Wide",
    "algorithm": "held.py:Held",
    "rounds": 6,
    "client": {"optimizer": {"name": "adam", "lr": 0.01}, "batch_size": 4},
    "server": {"optimizer": {"name": "adam", "lr": 0.01}},
    # While a master evaluates, the next round runs.
    "eval": {"every": 0},
    "checkpoint": {"every": 1},
    "cluster": {"workers": 2},
}
_OF_COMPOSE_FILES = ("COMPOSE_", "DATA", "FEDERATION", "FEDLOOM_TOKEN", "JOB", "OVERRIDES", "PORT", "RUN", "SITE")
#: Waits a while for lines in a page of the container's own server. Starting this for each look would cost much more.
_AWAIT_LINES = """
import contextlib, http.client, sys, time
port, path, *wanted = sys.argv[1:]
for _ in range(100):
    with contextlib.suppress(OSError):
        server = http.client.HTTPConnection("127.0.0.1", int(port))
        server.request("GET", path)
        if set(wanted) <= set(server.getresponse().read().decode().splitlines()):
            print("found")
            break
    time.sleep(0.1)
"""


def run(*command, code=0, timeout=PATIENCE, **options):
    """Gives both output streams. With `code=None`, any exit code will do."""
    done = subprocess.run(
        [str(word) for word in command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
        **options,
    )
    assert code in (None, done.returncode), f"{command} exited with {done.returncode}:\n{done.stdout[-8000:]}"
    return done.stdout


def docker(*arguments, **options):
    return run("docker", *arguments, **options)


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def let_anyone_read(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def write_held_job(folder, **changes):
    folder.mkdir()
    for name in ("held.py", "tasks.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    job = write_job(folder, HELD, **changes)
    let_anyone_read(folder)
    return job


def allow_rounds(folder, rounds):
    """Move the gate of `held.Held`, which is the file `gate` in `folder`."""
    draft = folder / "draft"
    draft.write_text(str(rounds))
    draft.chmod(0o644)
    draft.replace(folder / "gate")


class Container:
    def __init__(self, name):
        self.name = name

    def inspect(self):
        return json.loads(docker("inspect", "--type", "container", self.name))[0]

    @property
    def output(self):
        return docker("logs", self.name)

    def execute(self, *command, **options):
        return docker("exec", self.name, *command, **options)

    def wait(self, code=0):
        """Wait for the exit, and check its code. Gives the output."""
        found = int(docker("wait", self.name))
        assert found == code, f"{self.name} exited with {found}, not {code}:\n{self.output}"
        return self.output

    def until(self, condition, what):
        def met():
            assert self.inspect()["State"]["Status"] != "exited", f"{self.name} ended before {what}:\n{self.output}"
            return condition()

        return wait_until(met, lambda: f"{what}:\n{self.output}", PATIENCE, _PAUSE)

    def until_page(self, port, path, *lines):
        command = ["python3", "-S", "-c", _AWAIT_LINES, port, path, *lines]
        self.until(lambda: self.execute(*command, code=None).strip() == "found", f"{lines} in {path}")

    def until_figures(self, **figures):
        """For a master, with `--metrics` on port 9090."""
        self.until_page(9090, "/metrics", *(f"fedloom_{name} {value:.1f}" for name, value in figures.items()))

    def restarts_after(self, *command):
        """Run a command that ends the container, and wait until the engine has started it again."""
        restarts = self.inspect()["RestartCount"]
        self.execute(*command, code=None)  # it may die with the container
        wait_until(lambda: self.inspect()["RestartCount"] > restarts, f"a restart of {self.name}", PATIENCE, _PAUSE)

    def crash(self):
        """`docker kill` would count as a stop, after which no restart policy acts."""
        self.restarts_after("sh", "-c", "kill -KILL -1")

    def copy(self, path, target):
        docker("cp", f"{self.name}:{path}", target)
        return target


class Project:
    """A compose project, and further containers that go with it, in a copy of docker/."""

    def __init__(self, folder, image):
        self.name = f"fedloom-test-{secrets.token_hex(4)}"
        self.folder = folder / "docker"
        self._label = f"com.docker.compose.project={self.name}"
        #: A tag of its own, since a test may build under it.
        self.image = self.name
        if image:
            docker("tag", image, self.image)
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith(_OF_COMPOSE_FILES)}
        self.environment |= {"COMPOSE_PROJECT_NAME": self.name, "FEDLOOM_IMAGE": self.image}

        self.folder.mkdir()
        for path in (ROOT / "docker").glob("*.yaml"):
            shutil.copy(path, self.folder)
        build = self.folder / "image.yaml"
        build.write_text(build.read_text().replace("context: ..", f"context: {json.dumps(str(ROOT))}"))
        for name in ("compose.yaml", "compose.site.yaml", "compose.coordinator.yaml"):
            with (self.folder / name).open("a") as file:
                yaml.safe_dump({"networks": {"default": {"internal": True}}}, file)

    def shell(self, commands, **options):
        return run("bash", "-ec", commands, cwd=self.folder, env=self.environment, **options)

    def compose(self, *arguments, **options):
        return docker("compose", *arguments, cwd=self.folder, env=self.environment, **options)

    def services(self, *files):
        """As compose sees them."""
        return json.loads(self.compose(*(f"--file={file}" for file in files), "config", "--format=json"))["services"]

    def container(self, service, number=1):
        return Container(f"{self.name}-{service}-{number}")

    def network(self):
        docker("network", "create", "--internal", "--label", self._label, f"{self.name}_own")
        return f"{self.name}_own"

    def volume(self, name):
        return docker("volume", "create", "--label", self._label, f"{self.name}_{name}").strip()

    def start(self, *arguments, options=(), network="none"):
        """A container of the image. `options` are those of `docker run`."""
        name = f"{self.name}-{secrets.token_hex(4)}"
        ours = ["--detach", "--name", name, "--label", self._label, "--network", network]
        docker("run", *ours, *options, self.image, *arguments)
        return Container(name)

    def close(self):
        """Remove all that carries the project's label."""
        for listing, removal in (
            (["container", "ls", "--all"], ["container", "rm", "--force", "--volumes"]),
            (["network", "ls"], ["network", "rm"]),
            (["volume", "ls"], ["volume", "rm"]),
        ):
            if found := docker(*listing, "--quiet", "--filter", f"label={self._label}").split():
                docker(*removal, *found)
        docker("image", "rm", self.image, code=None)
