"""Starting a child process, exchanging messages with it, and ending it.

A parent and its child share a private pair of sockets. The child trusts its parent, so a fresh interpreter gets its
call as a pickle. A child may run a job's code, so `Child` reads only bytes from it.
"""

import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, Protocol, Self, TypeVar

from fedloom.errors import FedloomError, pack_error, unpack_error
from fedloom.system.processes import STOP_SIGNALS, die_with_parent

T = TypeVar("T")

#: Begins each message from a child. Anything else is an error from `pack_error`, which begins with its exit code.
_MESSAGE = b"\0"
#: A process that the child has forked keeps a dead child's socket open, so the exit code is polled too.
_POLL_SECONDS = 0.5
#: Once a child has closed its socket or has been killed, its exit code is about to follow.
_EXIT_POLL_SECONDS = 0.002


class Parent:
    """A child's end of the connection to its parent."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: bytes) -> None:
        """Does nothing if the parent has ended."""
        with suppress(OSError):
            self.connection.send_bytes(_MESSAGE + message)

    def receive(self) -> bytes | None:
        """Wait for the next message. None if the parent has ended."""
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            return None


@dataclass(frozen=True)
class _Setup:
    """What a child does to its own process before it calls its function. `Child` explains the fields."""

    ignore: tuple[signal.Signals, ...]
    orphan_signal: signal.Signals
    isolated: bool
    import_path: list[str]

    def apply(self, parent_pid: int) -> None:
        die_with_parent(parent_pid, self.orphan_signal)
        if self.isolated:
            os.setsid()
        else:
            sys.path[:] = self.import_path
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN if number in self.ignore else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _call(connection: Connection, function: Callable[..., object] | str, arguments: Sequence[Any]) -> None:
    """Run the child's function, and send its error to the parent."""
    try:
        resolved = pkgutil.resolve_name(function) if isinstance(function, str) else function
        resolved(Parent(connection), *arguments)
    except FedloomError as error:
        with suppress(OSError):
            connection.send_bytes(pack_error(error))
        sys.exit(error.exit_code)


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A child that starts in the block gets no stop signal until it has replaced the handlers that it inherits."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class Process(Protocol):
    """The part of `subprocess.Popen` that `Child` needs."""

    pid: int

    def poll(self) -> int | None: ...


class _ForkedProcess:
    def __init__(self, run: Callable[[], None]) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=run)
        with _stop_signals_blocked():
            self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid

    def poll(self) -> int | None:
        if self._process.exitcode is None:
            try:
                os.kill(self.pid, 0)
            except ProcessLookupError:  # where SIGCHLD is ignored, the system keeps no exit code
                return self._process.exitcode or 0
        return self._process.exitcode


def start_interpreter(connection: Connection, stderr: int | None) -> Process:
    """Start a fresh Python that calls `run_as_interpreter`. With -P, it imports nothing from the current folder."""
    program = f"import {__name__} as c; c.run_as_interpreter(c.Connection({connection.fileno()}), {os.getpid()})"
    command = [sys.executable, "-P", "-c", program]
    with _stop_signals_blocked():
        return subprocess.Popen(command, pass_fds=[connection.fileno()], stdin=subprocess.DEVNULL, stderr=stderr)


def run_as_interpreter(connection: Connection, parent_pid: int) -> None:
    """The main function of a fresh interpreter."""
    os.set_inheritable(connection.fileno(), False)
    try:
        setup, pickled_call = connection.recv()
    except (EOFError, OSError):  # the parent has ended already
        sys.exit(FedloomError.exit_code)
    setup.apply(parent_pid)
    # Unpickling imports the function's module. That needs the import path, and a signal may end it: it takes seconds.
    function, arguments = pickle.loads(pickled_call)
    _call(connection, function, arguments)


class Child:
    """A process that calls `function(parent, *arguments)`, where `parent` is a `Parent`.

    A `FedloomError` that the function raises becomes `error`, and gives the process its exit code. Any other exception
    is a crash, whose traceback goes to standard error. Only one thread may receive or wait, but others may send and
    signal. As a context manager, it kills the process at the end of the block.
    """

    def __init__(
        self,
        function: Callable[..., object] | str,
        *arguments: Any,
        fork: bool = False,
        ignore: Sequence[signal.Signals] = (),
        orphan_signal: signal.Signals = signal.SIGKILL,
        isolated: bool = False,
        stderr: int | None = None,
    ) -> None:
        """Start the process.

        `function` may be given as "module:name", so that this process need not import it.

        `fork` saves the child its imports, but CUDA, gRPC and torch's threads do not survive a fork. Without it the
        child is a fresh interpreter, so the call must pickle, and `stderr` may give it a descriptor for its errors.

        The stop signals in `ignore` do nothing to the child. The others end it, until it sets handlers of its own.
        On Linux, it gets `orphan_signal` when the thread that started it ends, even if this process is killed.

        An `isolated` child has a session of its own, so it gets no Ctrl-C, and `kill` also ends what it has started.
        It does not take over this process's `sys.path`, which may hold the current folder.
        """
        self.error: FedloomError | None = None
        self._isolated = isolated
        self._messages: deque[bytes] = deque()
        self._connected = True
        setup = _Setup(tuple(ignore), orphan_signal, isolated, list(sys.path))
        self.connection, childs_end = multiprocessing.Pipe()
        self._process: Process
        if fork:
            assert stderr is None
            parent_pid = os.getpid()

            def run() -> None:
                self.connection.close()
                setup.apply(parent_pid)
                _call(childs_end, function, arguments)

            with childs_end:
                self._process = _ForkedProcess(run)
        else:
            pickled_call = pickle.dumps((function, arguments))
            with childs_end:
                self._process = start_interpreter(childs_end, stderr)
            self.send(pickle.dumps((setup, pickled_call)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def send(self, message: bytes) -> None:
        """Does nothing if the child has ended."""
        with suppress(OSError):
            self.connection.send_bytes(message)

    def _read_connection(self) -> None:
        """Take in all that the child has sent, without waiting for more."""
        try:
            while self._connected and self.connection.poll():
                received = self.connection.recv_bytes()
                if received.startswith(_MESSAGE):
                    self._messages.append(received.removeprefix(_MESSAGE))
                elif received:
                    self.error = unpack_error(received)
        except (EOFError, OSError):
            self._connected = False

    def poll(self) -> int | None:
        """The exit code, or minus the signal that killed the child. None while it runs.

        Once there is a code, `error` is final and all of the child's messages can be received without waiting.
        """
        code = self._process.poll()
        self._read_connection()
        return code

    def _wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        """Also returns when the child has ended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.poll() is None and not condition():
            seconds = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
            if seconds <= 0:
                return
            wait_for_any([self], timeout=seconds)

    def receive(self, timeout: float | None = None) -> bytes | None:
        """The next message. None if the child has ended, or has sent none in time."""
        self._wait_until(lambda: bool(self._messages), timeout)
        return self._messages.popleft() if self._messages else None

    def wait(self, timeout: float | None = None) -> int | None:
        """Wait for the child to end, and give what `poll` gives."""
        self._wait_until(lambda: False, timeout)
        return self.poll()

    def send_signal(self, number: signal.Signals) -> None:
        """Does nothing if the child has ended."""
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> int:
        """Kill the child unless it has ended, wait until it is gone, and give its exit code."""
        self.send_signal(signal.SIGKILL)
        if self._isolated:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group that has only zombies
                os.killpg(self.pid, signal.SIGKILL)
        while (code := self._process.poll()) is None:
            time.sleep(_EXIT_POLL_SECONDS)
        return code

    def close(self) -> None:
        self.kill()
        self.connection.close()


def wait_for_any(children: Sequence[Child], others: Sequence[Any] = (), timeout: float = _POLL_SECONDS) -> list[Any]:
    """Sleep until a child may have sent something or ended, or one of `others` can be read. Gives those others.

    It may return early, so call it in a loop that polls the children.
    """
    connections = [child.connection for child in children if child._connected]
    longest = _POLL_SECONDS if len(connections) == len(children) else _EXIT_POLL_SECONDS
    ready = wait([*connections, *others], min(timeout, longest))
    return [other for other in others if other in ready]


def stop_children(children: Sequence[Child], grace_seconds: float) -> None:
    """Ask the children to stop with SIGTERM, and kill those that are still there after the grace period."""
    deadline = time.monotonic() + grace_seconds
    try:
        for child in children:
            child.send_signal(signal.SIGTERM)
        for child in children:
            child.wait(deadline - time.monotonic())
    finally:
        for child in children:
            child.close()


def _send_result(function: Callable[[], object], parent: Parent) -> None:
    parent.send(pickle.dumps(function()))


class ChildCall(Child, Generic[T]):
    """A child that computes one value. The value is unpickled, so the child must be as trusted as this process."""

    def __init__(self, function: Callable[[], T], fork: bool) -> None:
        super().__init__(partial(_send_result, function), fork=fork)

    def result(self, timeout: float | None = None) -> T | None:
        """None if the child has failed, or has not finished in time."""
        pickled = self.receive(timeout)
        return None if pickled is None else pickle.loads(pickled)
