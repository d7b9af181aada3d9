"""`on_offer` in site.yaml: a command that tells the site's operator of a new offer, or of one that waits again.

The command gets the job's row as JSON on its standard input. No shell reads it, and no argument comes from the offer.
"""

import json
import logging
import queue
import subprocess
import threading
import time
from collections import deque
from contextlib import suppress

from fedloom.federation.jobs import JobStatus, SiteJob
from fedloom.federation.policy import SiteSettings
from fedloom.system.files import write_file

TIMEOUT_SECONDS = 30
#: So that a master cannot flood the operator. Further offers are told once there is room, if they are still made.
MAX_IN_AN_HOUR = 60
_HOUR = 3600.0

log = logging.getLogger("fedloom")


class OfferHook:
    """It runs one command at a time, on a thread of its own, so that a slow one holds up no job."""

    def __init__(self) -> None:
        self._waiting = queue.SimpleQueue[tuple[tuple[str, ...], SiteJob, bytes]]()
        self._times = deque[float](maxlen=MAX_IN_AN_HOUR)
        threading.Thread(target=self._keep_running, name="fedloom-hook", daemon=True).start()

    def tell(self, job: SiteJob, status: JobStatus, settings: SiteSettings) -> None:
        """Call it as often as the job's status is known. What it has told outlasts a restart."""
        if not settings.on_offer:
            return
        told = None
        with suppress(FileNotFoundError):
            told = job.told.read_bytes()
        now = b"waits" if status.state == "pending" else b"decided"
        if told == now:
            return
        if told is None or now == b"waits":
            if len(self._times) == MAX_IN_AN_HOUR and time.monotonic() - self._times[0] < _HOUR:
                return
            self._times.append(time.monotonic())
            row = job.row(settings).plain() | {"site": job.site.name}
            self._waiting.put((settings.on_offer, job, json.dumps(row).encode() + b"\n"))
        write_file(job.told, [now])

    def _keep_running(self) -> None:
        while True:
            command, job, row = self._waiting.get()
            try:
                subprocess.run(
                    command,
                    input=row,
                    cwd=job.site.folder,
                    stdout=subprocess.DEVNULL,
                    timeout=TIMEOUT_SECONDS,
                    check=True,
                )
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                # The whole command may hold a secret, such as a chat's address.
                log.warning("site.yaml: on_offer has failed for the job %s: %s", job.id, _cause(error))


def _cause(error: Exception) -> str:
    if isinstance(error, subprocess.CalledProcessError):
        return f"it exited with {error.returncode}"
    if isinstance(error, subprocess.TimeoutExpired):
        return f"it took over {TIMEOUT_SECONDS} s"
    return str(error)
