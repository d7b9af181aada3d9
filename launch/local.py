"""`fedloom run` on one host: the master in this process, and its workers under a supervisor process."""

import contextlib
import json
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedloom.config.components import by_worker
from fedloom.errors import FedloomError, pack_error, unpack_error
from fedloom.launch.load import load_program
from fedloom.launch.master import Summary, run_master
from fedloom.launch.supervisor import Supervisor
from fedloom.launch.worker import Placement, run_worker, trusting_its_master
from fedloom.master.master import Master
from fedloom.master.service import Service
from fedloom.program import Program
from fedloom.report.logs import show_messages
from fedloom.system.forks import may_fork
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import STOP_SIGNALS, freeze_objects
from fedloom.transport.token_keys import new_token, strengthened

_MAX_RESPAWNS = 20  # without a round in between
_STOP_SECONDS = 10.0

log = logging.getLogger("fedloom")


def _work(brief: dict[str, Any], index: int, on_join: Callable[[], None]) -> bool:
    sys.path[:] = brief["path"]
    show_messages(logging.WARNING)
    program = trusting_its_master(load_program(brief["job"], {"cluster.proxy": None}))
    program = replace(program, same_data=not by_worker(program.job))
    placement = Placement(index, index, str(index), local=True)
    return run_worker(program, placement, lambda: (brief["address"], brief["token"]), on_join)


def _supervise(master: Connection) -> None:
    """The supervisor process. It ends with its workers when the master's end of the pipe closes."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
    with contextlib.suppress(EOFError, OSError, json.JSONDecodeError):
        while not isinstance(brief := json.loads(master.recv_bytes()), dict):
            pass  # the process id of a worker that died with the supervisor before this one
        try:
            finished = Supervisor(partial(_work, brief)).run(range(brief["job"]["cluster"]["workers"]), master)
            master.send_bytes(b"0" if finished else b"")
        except FedloomError as error:
            master.send_bytes(pack_error(error))


def has_gpu_driver() -> bool:
    return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))


class LocalWorkers:
    def __init__(self, program: Program, token: str, fresh: bool) -> None:
        """`fresh` says that this process has done nothing but load the program. A fork then saves importing
        torch again. With a GPU it is not worth the risk, since importing a task may have started CUDA."""
        self._brief = {"job": program.job.plain(), "token": token, "path": sys.path}
        self._stopping, self._lock = False, threading.Lock()
        self._watcher: threading.Thread | None = None
        self._exits = ExitWatch()
        self._spawn(fork=fresh and may_fork() and not has_gpu_driver())

    def _spawn(self, fork: bool) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._wait: Callable[[], int]
        if not fork:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
            self._wait, self._kill = process.wait, process.kill
        elif pid := _flush_and_fork():
            self._wait, self._kill = partial(_exit_code, pid), partial(os.kill, pid, signal.SIGKILL)
        else:
            try:
                self._pipe.close()
                _supervise(theirs)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        theirs.close()

    def start(self, service: Service, master: Master) -> None:
        self._brief["address"] = service.address
        self._watcher = threading.Thread(target=self._watch, args=(master,), name="fedloom-local", daemon=True)
        self._watcher.start()

    def tell_lost(self, pid: int) -> None:
        self._tell(str(pid))

    def _tell(self, text: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._pipe.send_bytes(text.encode())

    def _watch(self, master: Master) -> None:
        respawns, round = 0, None
        while respawns < _MAX_RESPAWNS:
            self._tell(json.dumps(self._brief))
            verdict = b""
            with contextlib.suppress(EOFError, OSError):
                verdict = self._pipe.recv_bytes()
            code = self._wait()
            if verdict not in (b"", b"0"):
                master.halt.set(unpack_error(verdict))
            with self._lock:
                self._pipe.close()
                if verdict or self._stopping or master.halt.error:
                    return
                log.warning("the process that starts the workers %s, and starts again", self._exits.describe(code))
                self._spawn(fork=False)
            earlier, round = round, master.status()["round"]
            respawns = respawns + 1 if round == earlier else 0
        master.halt.set(FedloomError("the process that starts the workers keeps dying; see its messages above"))

    def stop(self) -> None:
        self._stopping = True
        self._tell("")  # an empty order means the same as a closed pipe
        if self._watcher is None:
            self._pipe.close()
            self._wait()
            return
        self._watcher.join(_STOP_SECONDS)
        if self._watcher.is_alive():  # the supervisor is frozen; its workers die with it
            with contextlib.suppress(ProcessLookupError):
                self._kill()
            self._watcher.join()


def _exit_code(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _flush_and_fork() -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    freeze_objects()
    return os.fork()


def run_locally(program: Program, overwrite: bool, token: str = "", fresh: bool = False) -> Summary:
    token = strengthened(token) if token else new_token()  # so that no worker pays for the slow hash
    workers = LocalWorkers(program, token, fresh)
    try:
        return run_master(
            program,
            "127.0.0.1:0",
            token,
            overwrite,
            True,
            workers.start,
            linger=False,
            on_lost=workers.tell_lost,
            may_exit=fresh,
        )
    finally:
        workers.stop()


if __name__ == "__main__":
    from fedloom.launch import local  # by its real name, which a spawned worker can import

    local._supervise(Connection(int(sys.argv[1])))
