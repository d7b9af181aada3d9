"""This process: signal handlers for one block, interrupting the main thread, dying with the parent, and its heap."""

import atexit
import ctypes
import gc
import math
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

_PR_SET_PDEATHSIG = 1
# The options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def die_with_parent(parent: int, number: signal.Signals = signal.SIGKILL) -> None:
    """Have Linux send this process a signal when the thread that started it ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
        if os.getppid() != parent:  # the parent has ended already
            os._exit(1)


STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
#: Launchers and terminals may deliver one signal twice. One that follows another this soon is an echo.
ECHO_SECONDS = 2.0
#: By then, a finalizer that a signal has cut short is over.
_REMIND_SECONDS = 0.2
_stopping_since = -math.inf


def note_stop() -> None:
    """Say that this process has just taken a stop signal."""
    global _stopping_since
    _stopping_since = time.monotonic()


def unless_echo(handler: Callable[[signal.Signals], None]) -> Callable[[signal.Signals], None]:
    """Wrap a handler that raises, so that an echo does not break into the clean-up that the first signal began."""

    def handle(number: signal.Signals) -> None:
        if time.monotonic() - _stopping_since >= ECHO_SECONDS:
            note_stop()
            handler(number)

    return handle


class _Handler:
    """What a handler raises inside a finalizer, Python only prints. This one raises it again a moment later."""

    def __init__(self, handle: Callable[[signal.Signals], None]) -> None:
        self._handle = handle
        self._number = 0
        self._raised: BaseException | None = None
        self._reminder: threading.Timer | None = None
        self._usual_hook = sys.unraisablehook

    def __call__(self, number: int, frame: object) -> None:
        if self._reminder and self._raised:
            self._stop_reminder()
            raise self._raised
        try:
            self._handle(signal.Signals(number))
        except BaseException as error:
            self._number = number
            self._raised = error
            raise

    def note_unraisable(self, report: "sys.UnraisableHookArgs") -> None:
        if self._raised is None or report.exc_value is not self._raised:
            self._usual_hook(report)
            return
        self._reminder = threading.Timer(_REMIND_SECONDS, _signal_main_thread, [self._number])
        self._reminder.start()

    def close(self) -> None:
        self._stop_reminder()
        self._raised = None  # its traceback may hold a model

    def _stop_reminder(self) -> None:
        reminder = self._reminder
        self._reminder = None
        if reminder:
            reminder.cancel()
            reminder.join()


def _signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[signal.Signals], None]) -> Iterator[None]:
    """Handle the signals for one block. Python takes signals only on the main thread, so elsewhere it does nothing."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            own = _Handler(handler)
            undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
            sys.unraisablehook = own.note_unraisable
            for number in signals:
                old = signal.signal(number, own)  # None if it was set outside Python
                undo.callback(signal.signal, number, signal.SIG_DFL if old is None else old)
            undo.callback(own.close)
        yield


def freeze_objects() -> None:
    """Call it before a fork. Otherwise the child's first full garbage collection copies all of torch's pages."""
    gc.freeze()
    atexit.unregister(gc.unfreeze)
    atexit.register(gc.unfreeze)  # or triton reports its frozen objects as leaks


def share_one_heap() -> None:
    """Have threads that start from now on reuse each other's freed memory. glibc would give each a heap of its own."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def reuse_large_blocks() -> None:
    """Keep freed blocks of up to 128 MiB for the next step's gradients. glibc would return them to the kernel, and
    faulting their pages in again takes as long as the product that fills them."""
    if platform.libc_ver()[0] == "glibc" and ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 << 20):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def return_freed_memory() -> None:
    """Give the kernel the pages of freed blocks, which glibc keeps if they lie between blocks in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


#: What `call_in_main_thread` has sent and the main thread has yet to call. By default SIGURG does nothing.
_interruptions: list[Callable[[], None]] = []


def _interrupt(_: signal.Signals) -> None:
    while _interruptions:
        _interruptions.pop()()


def interruptible() -> AbstractContextManager[None]:
    """Inside, other threads can use `call_in_main_thread`."""
    _interruptions.clear()
    return handling([signal.SIGURG], _interrupt)


def call_in_main_thread(call: Callable[[], None]) -> None:
    """Have the main thread make a call that may raise, even while it sleeps or waits."""
    _interruptions.append(call)
    _signal_main_thread(signal.SIGURG)
