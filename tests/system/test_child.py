import os
import signal
import subprocess

import psutil
import pytest

from fedloom.errors import FedloomError, InputError, StoppedError
from fedloom.system.child import Child, ChildCall, stop_children
from support.children import echo, fail, have_a_child, idle, leave_a_process_behind
from support.processes import is_running, wait_until

either_way = pytest.mark.parametrize("fork", [True, False], ids=["forked", "fresh"])


@either_way
def test_messages_go_both_ways(fork):
    with Child(echo, b"got ", fork=fork) as child:
        assert child.receive(timeout=0) is None
        child.send(b"this")
        assert child.receive() == b"got this"
    assert child.poll() == -signal.SIGKILL
    child.send(b"too late")


@either_way
@pytest.mark.parametrize("kind", [FedloomError, InputError, StoppedError])
def test_an_error_comes_back_with_its_kind_however_long_it_is(fork, kind):
    with Child(fail, kind("é" * 500_000), fork=fork) as child:
        assert child.wait() == kind.exit_code
        assert type(child.error) is kind and str(child.error) == "é" * 500_000
        assert [child.receive(), child.receive()] == [b"", None]


def test_any_other_exception_is_a_crash(tmp_path):
    with (tmp_path / "log").open("wb") as log, Child(fail, KeyError("odd"), stderr=log.fileno()) as child:
        assert child.wait() == 1 and child.error is None
    assert "KeyError: 'odd'" in (tmp_path / "log").read_text()


@either_way
def test_a_signal_at_the_start_reaches_neither_an_inherited_handler_nor_a_child_that_ignores_it(fork):
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        willing = Child(idle, fork=fork)
        willing.send_signal(signal.SIGTERM)
        deaf = Child(idle, fork=fork, ignore=[signal.SIGTERM])
        deaf.send_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert willing.wait() == -signal.SIGTERM
    assert deaf.receive() == b"ready"
    stop_children([willing, deaf], grace_seconds=0.05)
    assert deaf.poll() == -signal.SIGKILL


@either_way
def test_a_child_dies_with_a_parent_that_is_killed(fork):
    with Child(have_a_child, fork, fork=True) as child:
        grandchild = psutil.Process(int(child.receive()))
        assert is_running(grandchild)
    wait_until(lambda: not is_running(grandchild))


def test_an_isolated_child_is_killed_with_what_it_has_started():
    with Child(leave_a_process_behind, fork=True, isolated=True) as child:
        leftover = psutil.Process(int(child.receive()))
        assert child.wait() == 3  # although the leftover holds its socket open
        assert is_running(leftover)
    wait_until(lambda: not is_running(leftover))


def test_only_a_child_that_is_not_isolated_takes_over_the_import_path(monkeypatch, tmp_path):
    (tmp_path / "only_here.py").write_text("def main(parent): parent.send(b'found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    with (
        Child("only_here:main") as plain,
        Child("only_here:main", isolated=True, stderr=subprocess.DEVNULL) as isolated,
    ):
        assert plain.receive() == b"found"
        assert isolated.receive() is None and isolated.wait() == 1


def test_a_parent_that_ignores_sigchld_still_sees_its_child_end():
    previous = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with ChildCall(os.getppid, fork=True) as child:
            assert child.result() == os.getpid()
            assert child.wait() == 0
    finally:
        signal.signal(signal.SIGCHLD, previous)
