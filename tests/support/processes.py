"""Real `fedloom` processes for tests.

They are forked from a server that has imported torch, which saves seconds each. That includes those on a lab host.
With any other `prefix`, such as a launcher, or with `cold=True`, the installed command itself runs.
"""

import ctypes
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest

from fedloom.launch.local import has_gpu_driver
from support import spare

PATIENCE = 180  # seconds; only a hang takes this long

#: What many commands import. Each module here makes every fork a little slower.
_COMMON_MODULES = [
    "fedloom.launch.cli",
    "fedloom.launch.commands",
    "fedloom.launch.api",
    "fedloom.launch.federation",
    "fedloom.launch.site_job",
    "fedloom.launch.sweep.run",
    "fedloom.algorithms.baselines",
    "torch._dynamo",
    "dp_accounting",
    "grpc._channel",
    "grpc._server",
]
_LANGUAGE_MODULES = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    "peft",
    "fedloom.tasks.llm.sft",
    "fedloom.tasks.llm.dpo",
    "fedloom.worker.trainers.sharded.team",
    "fedloom.worker.trainers.sharded.trainer",
]
if not has_gpu_driver():  # importing bitsandbytes may start CUDA, which does not survive a fork
    _LANGUAGE_MODULES.append("peft.tuners.lora.bnb")


class _WarmServer(forkserver.ForkServer):
    """A fork server that has imported `modules`. It starts with its first fork."""

    def __init__(self, modules):
        super().__init__()
        self.set_forkserver_preload([*modules, __name__, "support.interpreters", "support.frozen"])
        self._has_started = False

    def ensure_running(self):
        with pytest.MonkeyPatch.context() as patch:
            if not self._has_started:  # some releases of Python do not give the server this process's `sys.path`
                patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
            super().ensure_running()
        self._has_started = True


def language_server_with(*modules):
    return _WarmServer([*_COMMON_MODULES, *_LANGUAGE_MODULES, *modules])


_forks = multiprocessing.get_context("forkserver")
forkserver.connect_to_new_process = _WarmServer(_COMMON_MODULES).connect_to_new_process
#: For the fixture `warm_transformers`.
language_server = language_server_with()


def unsynced(descriptor):
    """Stands in for `os.fsync`, which matters only when the power fails. Commands that start cold call the real one."""
    os.fstat(descriptor)  # a bad descriptor is still an error


def _settle(folder, environment, out, err):
    os.fsync = unsynced
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(out, 1)
    os.dup2(err, 2)


class HostPrefix(list):
    """The words before a command that give it other namespaces and variables, and do nothing else."""


def enter_host(host, environment):
    """Move this process to where the words `host` would run a command. Gives the variables that it would have there."""
    command = [*host, "sh", "-c", "env -0; exec cat >/dev/null"]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        variables = os.fsdecode(holder.stdout.read()).split("\0")[:-1]
        assert variables, f"{command} failed"
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{holder.pid}/ns/{kind}", "rb") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
    return dict(variable.split("=", 1) for variable in variables)


def _main(arguments, folder, environment, log, host):
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    if host:
        environment = enter_host(host, environment)
    _settle(folder, environment, descriptor, descriptor)
    if arguments[:2] in (["site", "serve"], ["federation", "serve"]) and sys.platform == "linux":
        spare.keep_spare()
    sys.argv = ["fedloom", *arguments]
    from fedloom.launch.cli import main

    main()


def wait_until(condition, what="a condition", patience=PATIENCE, pause=0.04):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(pause)
    return value


def unstamped(log):
    """A log without the time that begins each message."""
    return re.sub(r"(?m)^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[-+]\d\d:\d\d ", "", log)


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Process:
    """One command, in a session of its own, with both output streams in `output`."""

    def __init__(self, arguments, folder, log, env=None, prefix=(), cold=False):
        self._log = Path(log)
        self._log.touch()
        arguments = [str(argument) for argument in arguments]
        environment = {key: value for key, value in (os.environ | (env or {})).items() if value is not None}
        if cold or (prefix and not isinstance(prefix, HostPrefix)):
            command = [*map(str, prefix), str(Path(sys.executable).with_name("fedloom")), *arguments]
            with self._log.open("ab") as file:
                child = subprocess.Popen(
                    command, cwd=folder, env=environment, stdout=file, stderr=file, start_new_session=True
                )
            self.poll = child.poll
        else:
            child = _forks.Process(target=_main, args=(arguments, str(folder), environment, str(log), prefix))
            child.start()
            self.poll = lambda: child.exitcode
        self.pid = child.pid

    @property
    def raw_output(self):
        return self._log.read_text(errors="replace")

    @property
    def output(self):
        return unstamped(self.raw_output)

    def wait(self, code=0):
        """Wait for the exit, and check its code. Gives the output."""
        wait_until(lambda: self.poll() is not None, lambda: f"an exit:\n{self.output}")
        assert code is None or self.poll() == code, f"exit code {self.poll()}, not {code}:\n{self.output}"
        return self.output

    def until(self, condition):
        """Wait for a condition, or for a text in the output, while the process lives."""
        check = (lambda: condition in self.output) if isinstance(condition, str) else condition
        wait_until(lambda: self.poll() is not None or check(), lambda: f"{condition}:\n{self.output}")
        value = check()
        assert value, f"it exited with {self.poll()} before {condition}:\n{self.output}"
        return value

    def signal(self, number):
        os.kill(self.pid, number)

    def descendants(self):
        return [found for found in psutil.Process(self.pid).children(recursive=True) if not spare.is_spare(found.pid)]

    def kill(self):
        if self.poll() is None:
            try:
                os.killpg(self.pid, signal.SIGKILL)
            except ProcessLookupError:  # it has no session yet
                self.signal(signal.SIGKILL)
            self.wait(None)


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Launcher:
    """What the `cli` fixture gives. Ends every process that it started."""

    def __init__(self, folder):
        self.folder, self.started = Path(folder), []

    def start(self, *arguments, **options):
        log = self.folder / f"process-{len(self.started)}.log"
        self.started.append(Process(arguments, options.pop("folder", self.folder), log, **options))
        return self.started[-1]

    def __call__(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).wait(code)

    def close(self):
        for process in self.started:
            process.kill()
