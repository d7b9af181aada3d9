"""Handlers that raise."""

import signal
import sys
import threading
import weakref

import pytest

from fedloom.system.processes import handling


class Stop(BaseException):
    pass


def stop(number):
    raise Stop


def test_what_a_handler_raises_inside_a_finalizer_is_not_lost(monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: printed.append(report.exc_type))
    before = signal.getsignal(signal.SIGUSR1), sys.unraisablehook
    with pytest.raises(Stop), handling([signal.SIGUSR1], stop):
        weakref.finalize(threading.Event(), int, "another error")
        weakref.finalize(threading.Event(), signal.raise_signal, signal.SIGUSR1)
        threading.Event().wait(60)
    assert printed == [ValueError]
    assert (signal.getsignal(signal.SIGUSR1), sys.unraisablehook) == before
