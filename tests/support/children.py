"""What the children in the tests of `Child` do. Nothing here imports torch, so they start quickly."""

import os
import signal

from fedloom.system.child import Child


def echo(parent, prefix):
    while (message := parent.receive()) is not None:
        parent.send(prefix + message)


def fail(parent, error):
    parent.send(b"")
    raise error


def idle(parent):
    parent.send(b"ready")
    signal.pause()


def have_a_child(parent, fork):
    child = Child(idle, fork=fork)
    child.receive()
    parent.send(str(child.pid).encode())
    signal.pause()


def leave_a_process_behind(parent):
    if pid := os.fork():
        parent.send(str(pid).encode())
        os._exit(3)
    signal.pause()
