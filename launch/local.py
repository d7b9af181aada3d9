"""`fedloom run` on one host: the master in this process, and its workers under a supervisor process.

The supervisor starts a dead worker again, and this process starts a dead supervisor again.
"""

import logging
import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedloom.config.components import by_worker
from fedloom.errors import FedloomError
from fedloom.launch.load import load_program
from fedloom.launch.master import Summary, run_master
from fedloom.launch.supervisor import MASTERS_SIGNALS, Supervisor
from fedloom.launch.worker import Placement, run_worker, trusting_its_master
from fedloom.master.base import AnyMaster
from fedloom.master.service import Service
from fedloom.program import Program
from fedloom.report.logs import show_messages
from fedloom.system.child import Child, Parent
from fedloom.system.forks import may_fork
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import freeze_objects
from fedloom.transport.token_keys import new_token, strengthened

_MAX_RESTARTS_IN_ONE_ROUND = 20
_STOP_SECONDS = 10.0
_FINISHED = b"finished"

log = logging.getLogger("fedloom")


def _work(job: dict[str, Any], address: str, token: str, index: int, on_join: Callable[[], None]) -> bool:
    show_messages(logging.WARNING)
    program = trusting_its_master(load_program(job, {"cluster.proxy": None}))
    program = replace(program, same_data=not by_worker(program.job))
    placement = Placement(index, index, str(index), local=True, launched=True)
    return run_worker(program, placement, lambda: (address, token), on_join)


def _supervise(master: Parent, job: dict[str, Any], token: str) -> None:
    """The supervisor process. It starts before the master listens, so the address comes as its first message."""
    address = master.receive()
    if address is None:
        return
    supervisor = Supervisor(partial(_work, job, address.decode(), token))
    if supervisor.run(range(job["cluster"]["workers"]), [signal.SIGTERM], master):
        master.send(_FINISHED)


def has_gpu_driver() -> bool:
    return any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))


class LocalWorkers:
    """The master's side of the supervisor."""

    def __init__(self, program: Program, token: str, fresh: bool) -> None:
        """`fresh` says that this process has done nothing but load the program. A fork then saves importing
        torch again. With a GPU it is not worth the risk, since importing a task may have started CUDA."""
        self._job = program.job.plain()
        self._token = token
        self._stopping = False
        #: Held to send to the supervisor, and to replace it.
        self._lock = threading.Lock()
        self._watcher: threading.Thread | None = None
        self._exits = ExitWatch()
        self._supervisor = self._start_supervisor(fork=fresh and may_fork() and not has_gpu_driver())

    def _start_supervisor(self, fork: bool) -> Child:
        if fork:
            freeze_objects()
        # If the master is killed, SIGTERM lets the supervisor stop its workers in good order.
        return Child(
            _supervise, self._job, self._token, fork=fork, ignore=MASTERS_SIGNALS, orphan_signal=signal.SIGTERM
        )

    def start(self, service: Service, master: AnyMaster) -> None:
        address = service.address.encode()
        with self._lock:
            self._supervisor.send(address)
        self._watcher = threading.Thread(target=self._watch, args=(master, address), name="fedloom-local", daemon=True)
        self._watcher.start()

    def tell_lost(self, pid: int) -> None:
        with self._lock:
            self._supervisor.send(str(pid).encode())

    def _watch(self, master: AnyMaster, address: bytes) -> None:
        restarts = 0
        round_of_last_restart = None
        while True:
            supervisor = self._supervisor
            finished = supervisor.receive() == _FINISHED
            code = supervisor.wait()
            assert code is not None
            if supervisor.error:
                master.cancel.set(supervisor.error)
            if finished or self._stopping or master.cancel.error:
                return

            round = master.status()["round"]
            restarts = restarts + 1 if round == round_of_last_restart else 0
            round_of_last_restart = round
            if restarts >= _MAX_RESTARTS_IN_ONE_ROUND:
                master.cancel.set(
                    FedloomError("the process that starts the workers keeps dying; see its messages above")
                )
                return
            with self._lock:
                if self._stopping:
                    return
                log.warning("the process that starts the workers %s, and starts again", self._exits.describe(code))
                supervisor.close()
                self._supervisor = self._start_supervisor(fork=False)  # by now this process has threads
                self._supervisor.send(address)

    def stop(self) -> None:
        with self._lock:
            self._stopping = True
        try:
            self._supervisor.send_signal(signal.SIGTERM)
            if self._watcher:
                self._watcher.join(_STOP_SECONDS)
        finally:
            self._supervisor.kill()  # in case it is frozen. Its workers die with it.
        if self._watcher:
            self._watcher.join()
        with self._lock:
            self._supervisor.close()


def run_locally(program: Program, overwrite: bool, token: str = "", fresh: bool = False) -> Summary:
    token = strengthened(token) if token else new_token()  # so that no worker pays for the slow hash
    workers = LocalWorkers(program, token, fresh)
    try:
        return run_master(
            program,
            "127.0.0.1:0",
            token,
            overwrite,
            launched=True,
            on_listening=workers.start,
            linger=False,
            on_lost=workers.tell_lost,
            may_exit=fresh,
        )
    finally:
        workers.stop()
