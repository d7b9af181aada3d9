"""How any thread, or a signal, ends a run early."""

import math
import queue

from fedloom.errors import FedloomError, StoppedError

#: Python runs a signal's handler only when the main thread wakes, and another thread may take the signal.
_LONGEST_WAIT_SECONDS = 0.5


class Cancel:
    """The loop does all its waiting here, so that it always hears of it. It takes no lock, for signals' sake."""

    def __init__(self) -> None:
        self.error: FedloomError | None = None
        self._stop: StoppedError | None = None
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self, error: FedloomError) -> None:
        """The first error is the one that counts."""
        self.error = self.error or error
        if isinstance(error, StoppedError):
            self._stop = error
        self.wake()

    def check(self) -> None:
        if self.error:
            raise self.error

    def check_stop(self) -> None:
        """Raise only for a request to stop. An evaluation goes on even if the next round fails meanwhile."""
        if self._stop:
            raise self._stop

    def wake(self) -> None:
        if self._wake_ups.empty():
            self._wake_ups.put(None)

    def wait(self, seconds: float = math.inf) -> bool:
        """Wait for the next `wake`, but only for a moment. Gives whether one came."""
        self.check()
        try:
            self._wake_ups.get(timeout=max(0.0, min(seconds, _LONGEST_WAIT_SECONDS)))
        except queue.Empty:
            return False
        return True
