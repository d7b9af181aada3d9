"""How any thread, or a signal, ends a run early."""

import contextlib
import queue

from fedloom.errors import FedloomError, StoppedError

#: Python runs a signal's handler only when the main thread wakes, and another thread may take the signal.
_NAP_SECONDS = 0.5


class Halt:
    """The driver does all its waiting here, so that it always hears of a halt. Takes no lock, for signals' sake."""

    def __init__(self) -> None:
        self.error: FedloomError | None = None
        self._stop: StoppedError | None = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self, error: FedloomError) -> None:
        self.error = self.error or error
        if isinstance(error, StoppedError):
            self._stop = error
        self.wake()

    def check(self) -> None:
        if self.error:
            raise self.error

    def check_stop(self) -> None:
        """For work that must end whatever happens in the next round meanwhile."""
        if self._stop:
            raise self._stop

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def wait(self) -> bool:
        """Until the next `wake`, and then true, or for a moment."""
        self.check()
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=_NAP_SECONDS)
            return True
        return False
