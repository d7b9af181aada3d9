"""Keeping worker processes alive: each is a child, which is started again when it dies."""

import logging
import math
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

from fedloom.errors import FedloomError
from fedloom.system.child import Child, Parent, stop_children, wait_for_any
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import freeze_objects, handling

#: Runs a worker, given its index and a function to call once it has joined. True if the job finished.
RunWorker = Callable[[int, Callable[[], None]], bool]

#: A terminal or Slurm sends these to every process of a job. They ask the master to stop, so workers ignore them.
MASTERS_SIGNALS = (signal.SIGINT, signal.SIGUSR1)

_MAX_STARTS_WITHOUT_JOINING = 5
_GRACE_SECONDS = 2.0
_JOINED = b"joined"
_FINISHED = b"finished"

log = logging.getLogger("fedloom")


def _be_worker(supervisor: Parent, run_worker: RunWorker, index: int) -> None:
    # The exit code cannot say that the job has finished, since the user's code can exit with 0 too.
    if run_worker(index, lambda: supervisor.send(_JOINED)):
        supervisor.send(_FINISHED)


@dataclass
class _WorkerProcess:
    index: int
    child: Child
    #: How often this worker has been started since it last joined the master.
    starts_without_joining: int
    finished: bool = False
    #: When it is killed, unless it has joined again by then.
    kill_at: float = math.inf

    def read_messages(self) -> None:
        while message := self.child.receive(timeout=0):
            if message == _JOINED:
                self.starts_without_joining = 0
                self.kill_at = math.inf
            elif message == _FINISHED:
                self.finished = True


class Supervisor:
    def __init__(self, run_worker: RunWorker) -> None:
        """This process must not have used CUDA, gRPC or several torch threads: none survives a fork."""
        self._run_worker = run_worker
        self._workers: list[_WorkerProcess] = []
        self._exits = ExitWatch()

    def run(self, indices: Sequence[int], stop_on: Sequence[signal.Signals], master: Parent | None = None) -> bool:
        """True once every worker has seen the job finish. False after a signal in `stop_on`, or when `master` ends.

        `master` sends the process ids of the workers that it has lost. One that does not join again soon is frozen
        or stuck, and is killed.
        """
        for number in MASTERS_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # The handler raises nothing, since an exception could land anywhere: in the clean-up, or in a finalizer.
        stop_requests, request_stop = multiprocessing.Pipe(duplex=False)
        with stop_requests, request_stop, handling(stop_on, lambda _: request_stop.send_bytes(b"")):
            try:
                for index in indices:
                    self._start(index, earlier_starts=0)
                return self._watch(stop_requests, master)
            finally:
                stop_children([worker.child for worker in self._workers], _GRACE_SECONDS)

    def _start(self, index: int, earlier_starts: int) -> None:
        freeze_objects()
        child = Child(_be_worker, self._run_worker, index, fork=sys.platform == "linux", ignore=MASTERS_SIGNALS)
        self._workers.append(_WorkerProcess(index, child, earlier_starts + 1))

    def _watch(self, stop_requests: Connection, master: Parent | None) -> bool:
        sources = [stop_requests] if master is None else [stop_requests, master.connection]
        while self._workers:
            ready = wait_for_any([worker.child for worker in self._workers], sources)
            if stop_requests.poll():
                return False
            if master is not None and master.connection in ready:
                lost_pid = master.receive()
                if lost_pid is None:
                    return False
                self._schedule_kill(int(lost_pid))
            for worker in list(self._workers):
                self._check(worker)
        return True

    def _schedule_kill(self, pid: int) -> None:
        for worker in self._workers:
            if worker.child.pid == pid:
                worker.kill_at = time.monotonic() + _GRACE_SECONDS

    def _check(self, worker: _WorkerProcess) -> None:
        code = worker.child.poll()
        worker.read_messages()
        if code is not None:
            self._handle_exit(worker, code)
        elif time.monotonic() >= worker.kill_at:
            worker.child.send_signal(signal.SIGKILL)

    def _handle_exit(self, worker: _WorkerProcess, code: int) -> None:
        self._workers.remove(worker)
        worker.child.close()
        if worker.finished:
            return
        if worker.child.error:
            raise worker.child.error
        how = self._exits.describe(code)
        if worker.starts_without_joining >= _MAX_STARTS_WITHOUT_JOINING:
            raise FedloomError(
                f"worker {worker.index} {how} before it could join, {_MAX_STARTS_WITHOUT_JOINING} times in a row. "
                "It may lack the memory for its model or data. Look for a crash with cluster.workers=0."
            )
        log.warning("worker %d %s, and starts again", worker.index, how)
        self._start(worker.index, worker.starts_without_joining)
