import os
import signal

from fedloom.system.forks import call_in_child


def test_it_gives_the_childs_answer():
    assert call_in_child(os.getppid, 60) == os.getpid()


def test_a_child_that_crashes_or_hangs_gives_nothing():
    assert call_in_child(lambda: os.kill(os.getpid(), signal.SIGKILL), 60) is None
    assert call_in_child(signal.pause, 0.1) is None
