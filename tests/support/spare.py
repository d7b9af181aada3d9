"""Lets a warm command start its fresh interpreters without importing torch again.

A command that has used gRPC cannot fork. So it forks a spare process at its start, and the spare forks for it. Linux
hands each new process to the command, as if that had started it: the command reads its exit code, and it dies with
the command.
"""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from fedloom.system import child
from fedloom.system.processes import STOP_SIGNALS, die_with_parent

#: The spare's name in the list of processes.
_NAME = "test-spare"
_PR_SET_CHILD_SUBREAPER = 36
_OWN_NAME = Path("/proc/self/comm")
#: A coordinator starts each master from a thread of its own.
_one_at_a_time = threading.Lock()


def keep_spare():
    """Replace `start_interpreter` in this process, which must have no threads yet."""
    command, name = os.getpid(), _OWN_NAME.read_text().strip()
    requests, spares_end = Pipe()
    _OWN_NAME.write_text(_NAME)
    if not os.fork():
        try:
            requests.close()
            die_with_parent(command)
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            while True:
                _serve_request(spares_end, command, name)
        finally:
            os._exit(0)
    _OWN_NAME.write_text(name)
    spares_end.close()
    child.start_interpreter = partial(_start, requests)


def is_spare(pid):
    try:
        return Path(f"/proc/{pid}/comm").read_text().strip() == _NAME
    except OSError:
        return False


def _serve_request(requests, command, name):
    umask = requests.recv()
    with Connection(recv_handle(requests)) as connection:
        if middle := os.fork():
            os.waitpid(middle, 0)
            requests.send("adopted")
            return
        if pid := os.fork():
            requests.send(pid)
            os._exit(0)
        requests.close()
        os.umask(umask)
        while os.getppid() != command and Path(f"/proc/{command}").exists():
            time.sleep(0.001)
        _OWN_NAME.write_text(name)
        _be_interpreter(connection, command)


def _be_interpreter(connection, command):
    code = 1
    try:
        child.run_as_interpreter(connection, command)
        code = 0
    except SystemExit as end:
        code = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)


def _start(requests, connection, stderr):
    assert stderr is None
    with _one_at_a_time:
        return _adopt(requests, connection)


def _adopt(requests, connection):
    umask = os.umask(0o077)
    os.umask(umask)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        requests.send(umask)
        send_handle(requests, connection.fileno(), None)
        pid = requests.recv()
        assert requests.recv() == "adopted"
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
    return _Adopted(pid)


class _Adopted:
    def __init__(self, pid):
        self.pid, self._code = pid, None

    def poll(self):
        if self._code is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            if ended:
                self._code = os.waitstatus_to_exitcode(status)
        return self._code
