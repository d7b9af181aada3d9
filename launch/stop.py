"""How a master answers signals: it acknowledges the first and stops at a safe point, and obeys the second at once."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fedloom.errors import Interrupted, StoppedError
from fedloom.master.cancel import Cancel
from fedloom.system.processes import ECHO_SECONDS, STOP_SIGNALS, call_in_main_thread, handling, interruptible, note_stop

#: How long the main thread may take to unwind, before the process exits under it.
_UNWIND_SECONDS = 3.0
_POLL_SECONDS = 0.1

log = logging.getLogger("fedloom")
# Otherwise a signal to a forked loader process would count as one to the master.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextmanager
def stoppable(cancel: Cancel, saving: Callable[[], bool], may_exit: bool) -> Iterator[None]:
    """`saving` tells whether the master is writing its last checkpoint. `may_exit` is false in a user's program.

    Python runs a handler only between its own instructions. So a thread listens too, which hears a signal while the
    main one is held in native code.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    ended = threading.Event()

    def interrupt() -> None:
        if not ended.is_set():
            raise Interrupted(StoppedError.exit_code)

    def stop_at_once(first_signal_at: float) -> None:
        echo_seconds = first_signal_at + ECHO_SECONDS - time.monotonic()
        if echo_seconds > 0:  # this may be an echo of the first signal, which must not cut a checkpoint short
            ended.wait(echo_seconds)
            while saving() and not ended.wait(_POLL_SECONDS):
                pass
        if ended.is_set():
            return
        log.error("stopping at once. The run can resume from its last checkpoint.")
        call_in_main_thread(interrupt)
        if not ended.wait(_UNWIND_SECONDS) and may_exit:
            os._exit(StoppedError.exit_code)

    def listen() -> None:
        first_signal_at = None
        with open(reading, "rb", buffering=0) as numbers:
            while byte := numbers.read(1):
                number = byte[0]
                if first_signal_at is None:
                    if number in STOP_SIGNALS:
                        first_signal_at = time.monotonic()
                        name = signal.Signals(number).name
                        log.info("got %s, so stopping at the next safe point. Send it again to stop at once.", name)
                elif number in (signal.SIGINT, signal.SIGTERM):
                    stop_at_once(first_signal_at)

    def stop(number: signal.Signals) -> None:
        note_stop()
        cancel.set(StoppedError(f"stopped by {number.name}. Run the job again to resume."))

    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    listener = threading.Thread(target=listen, name="fedloom-signals", daemon=True)
    listener.start()
    with ExitStack() as cleanup:
        cleanup.callback(os.close, writing)
        previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        cleanup.callback(signal.set_wakeup_fd, previous)
        cleanup.enter_context(handling(STOP_SIGNALS, stop))
        cleanup.enter_context(interruptible())
        cleanup.callback(ended.set)
        yield
