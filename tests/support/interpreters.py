"""Stands in for `start_interpreter`, whose new Python would take seconds to import torch."""

import os
from multiprocessing.connection import Connection
from types import SimpleNamespace

from fedloom.system.child import run_as_interpreter
from support.processes import _forks, _settle


def _run(connection, folder, environment, out, err):
    _settle(folder, environment, out.fileno(), err.fileno())
    out.close()
    err.close()
    run_as_interpreter(connection, os.getppid())


def start_warm(connection, stderr):
    """The process is a child of the fork server, and not of the caller."""
    with Connection(os.dup(1)) as out, Connection(os.dup(2 if stderr is None else stderr)) as err:
        process = _forks.Process(target=_run, args=(connection, os.getcwd(), dict(os.environ), out, err))
        process.start()
    return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode)
