"""`fedloom site serve`: it polls the master, and keeps a child process on the job that the site has approved.

It imports no torch and nothing of any job, so no job can end it.
"""

import logging
import math
import os
import queue
import re
import secrets
import signal
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from fedloom.config.job import ClusterSettings
from fedloom.config.jobfile import load_job
from fedloom.errors import FedloomError, InputError, Interrupted
from fedloom.federation import calls, folders, identity
from fedloom.federation.calls import Poll, PollReply, Software
from fedloom.federation.jobs import JobStatus, SiteJob
from fedloom.federation.policy import PolicyRefusal, SiteSettings
from fedloom.federation.site import NO_ROOM, SiteFolder
from fedloom.report.logs import keep_messages
from fedloom.system.child import Child, stop_children
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import STOP_SIGNALS, handling, unless_echo
from fedloom.transport.control import open_grpc

OWN_KEYS = ("cluster.device", "cluster.parallel", "cluster.ranks", "cluster.proxy", "cluster.heartbeat_timeout")
_POLL_SECONDS = 1.0
_GRACE_SECONDS = 5.0
_DAY = 86400.0
#: While a job's process keeps ending, the pause before each start doubles, from the first to the second.
_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
#: The master hears of a job's process that has died so often in a row, each time soon after its start.
_MAX_DEATHS = 3
_MAX_REMEMBERED_MESSAGES = 100

log = logging.getLogger("fedloom")


def own_cluster(site: SiteFolder, overrides: list[str]) -> ClusterSettings:
    found = load_job({"task": "none", "rounds": 0}, overrides)
    if others := [key for key in found.overridden if key not in OWN_KEYS]:
        raise InputError(f"the master decides {others[0]}. A site can set only {', '.join(OWN_KEYS)}.")
    return found.job.cluster.model_copy(update={"tls": site.tls, "site_dir": site.folder / "state"})


class _SiteServer:
    def __init__(self, site: SiteFolder, overrides: list[str]) -> None:
        self._site = site
        self._overrides = overrides
        self._cluster = own_cluster(site, overrides)
        #: What the next poll tells the master, and the replies to earlier ones.
        self._poll = Poll()
        self._answers = queue.SimpleQueue[PollReply | FedloomError]()
        #: By these, the master and this site each notice that the other has been started again.
        self._process_id = secrets.token_hex(8)
        self._master_id = ""
        #: Why no job can run here, in the words that the master may know. Empty if nothing is wrong.
        self._failure = ""

        self._job: SiteJob | None = None
        self._status: JobStatus | None = None
        self._settings: SiteSettings | None = None

        self._child: Child | None = None
        self._exits = ExitWatch()
        self._deaths = 0
        self._started_at = 0.0
        self._pause = 0.0
        self._next_start = 0.0

        self._logged: set[str] = set()
        self._warn_at = -math.inf
        address = site.address
        site.key()  # raises if it is damaged
        self._warn_of_expiry()
        open_grpc(address, self._cluster).close()  # refuses a bad proxy

    def run(self) -> NoReturn:
        # On a thread, so that a master which is slow to answer cannot keep a job going that has been refused.
        threading.Thread(target=self._keep_polling, name="fedloom-polls", daemon=True).start()
        try:
            while True:
                answer = None
                with suppress(queue.Empty):
                    answer = self._answers.get(timeout=_POLL_SECONDS)
                try:
                    self._step(answer)
                    self._failure = ""
                except Exception as error:  # such as a mistake in site.yaml, or a full disk
                    self._failure = self._public_reason(error)
                    self._stop_child()
                    self._log_once(logging.ERROR, f"no job runs until this is mended: {error}")
        finally:
            self._stop_child()

    def _public_reason(self, error: Exception) -> str:
        """What the master may know of an error."""
        if isinstance(error, PolicyRefusal):
            return str(error)
        if self._site.blames_disk(str(error)):
            return f"it {NO_ROOM}"
        return "it has trouble with its own files. Its site.log tells what."

    def _keep_polling(self) -> None:
        while True:
            poll = self._poll.model_copy(update={"process": self._process_id, "trouble": self._failure})
            try:
                self._answers.put(calls.poll(self._site.address, self._cluster, poll))
            except (FedloomError, OSError) as error:
                self._answers.put(error if isinstance(error, FedloomError) else FedloomError(str(error)))
            time.sleep(_POLL_SECONDS)

    def _log_once(self, level: int, text: str) -> bool:
        """Log a message unless it differs from an earlier one only in its numbers. True if it was logged."""
        key = re.sub(r"\d+", "", text)
        if key in self._logged or len(self._logged) >= _MAX_REMEMBERED_MESSAGES:
            return False
        self._logged.add(key)
        log.log(level, "%s", text)
        return True

    def _warn_of_expiry(self) -> None:
        if time.monotonic() >= self._warn_at:
            warning = identity.expiry_warning(self._site.name, self._site.certificate.not_valid_after_utc)
            self._warn_at = time.monotonic() + _DAY
            if warning:
                log.warning("%s", warning)

    def _step(self, answer: PollReply | FedloomError | None) -> None:
        site = self._site
        site.check_room()
        if self._failure:  # or it would seem mended between two attempts to write
            site.check_writable()
        self._warn_of_expiry()
        reply = self._read(answer)
        if self._job is None:
            return
        job = self._job
        settings = site.settings()
        status = job.status(settings)
        self._record_status(job, status)
        reason = status.reason[: calls.MAX_REASON]
        self._poll = Poll(job=job.id, state=status.state, reason=reason, model=job.received, start=self._master_id)
        has_final_model = reply is not None and reply.model != "" and reply.model == job.received
        wanted = status.state in ("approved", "done") and not has_final_model
        if not wanted or settings != self._settings:
            self._stop_child()
            self._settings = settings
            self._end_pause()
        self._handle_exit(job)
        if wanted and reply and self._child is None and time.monotonic() >= self._next_start:
            self._start_child(job)

    def _read(self, answer: PollReply | FedloomError | None) -> PollReply | None:
        """Act on the answer to a poll. Gives the reply, if it is from a master that this site can work with."""
        if answer is None:
            return None
        if isinstance(answer, PollReply):
            problem = calls.mismatch(self._site.name, Software(), answer.version)
            if problem:
                answer = calls.Rejected(problem)
        if isinstance(answer, calls.Rejected):
            self._stop_child()
            if self._log_once(logging.ERROR, str(answer)):
                self._site.audit.note("refused", by="the master", reason=str(answer))
        elif isinstance(answer, FedloomError):
            self._log_once(logging.INFO, f"waiting: {answer}")
        if not isinstance(answer, PollReply):
            self._master_id = ""
            return None
        if answer.offer is not None:
            job = SiteJob.receive(self._site, answer.offer.encode())
            if self._job is None or job.id != self._job.id:
                self._stop_child()
                self._job = job
                self._status = None
        if self._job:
            self._job.note_why_plain(answer.why_plain)
        if answer.start != self._master_id:  # a new master, or one that is back
            self._master_id = answer.start
            self._end_pause()
            self._logged.clear()
            if self._job:
                self._job.record_failure(None)  # that master hears only of new failures
        return answer

    def _record_status(self, job: SiteJob, status: JobStatus) -> None:
        before = self._status
        self._status = status
        if before and (status == before or status.state == before.state == "approved"):
            return
        if status.state == "pending":
            log.warning("the job %s waits for approval. Read it with `fedloom site show`.", job.id)
            if status.reason:
                log.warning("%s", status.reason)
                job.audit.note("held", reason=status.reason)
        elif status.state == "refused":
            log.warning("the job %s is refused: %s", job.id, status.reason)
            job.audit.note("refused", reason=status.reason)
        else:
            log.info("the job %s is %s", job.id, status.state)
            if not job.decided and (before is None or before.state in ("pending", "refused")):
                job.audit.note("approved", by="policy.approve")

    def _end_pause(self) -> None:
        self._pause = 0.0
        self._next_start = 0.0

    def _start_child(self, job: SiteJob) -> None:
        self._site.check_writable()  # or the child could not even say why it fails
        # Given by name, since importing that module would import torch.
        self._child = Child("fedloom.launch.site_job:main", self._site.folder, job.id, self._overrides, isolated=True)
        self._started_at = time.monotonic()

    def _handle_exit(self, job: SiteJob) -> None:
        if self._child is None:
            return
        code = self._child.poll()
        if code is None:
            return
        lasted = time.monotonic() - self._started_at > _LONGEST_PAUSE
        self._deaths = self._deaths + 1 if code and not lasted else 0
        if self._child.error:
            log.error("%s", self._child.error)
        if code:
            ending = self._exits.describe(code)
            log.warning("the job's process %s, and will be started again", ending)
            if self._deaths >= _MAX_DEATHS:
                cause = "runs out of memory" if "memory" in ending else "crashes"
                job.record_failure(f"its process at the site {self._site.name} {cause} again and again")
        if lasted or not self._pause:
            self._pause = _SHORTEST_PAUSE
        else:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._next_start = time.monotonic() + self._pause
        self._stop_child()

    def _stop_child(self) -> None:
        if self._child:
            stop_children([self._child], _GRACE_SECONDS)
            self._child = None


def serve(folder: Path, overrides: list[str]) -> NoReturn:
    @unless_echo
    def stop(number: signal.Signals) -> NoReturn:
        log.info("stopped by %s", number.name)
        raise Interrupted(0)

    site = SiteFolder(folder)
    settings = site.settings()
    os.umask(0o077)  # also for the job's process
    site.make_private()
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(folders.locked(site.folder / ".lock", wait=False))
        except BlockingIOError:
            raise InputError(f"another `fedloom site serve` is using {folder}. Stop that one first.") from None
        keep_messages(site.log)
        server = _SiteServer(site, overrides)
        cleanup.enter_context(handling(STOP_SIGNALS, stop))
        log.info("serving as the site %s, for the master at %s", site.name, site.address)
        for name in settings.missing(site.folder):
            log.warning("site.yaml: data.%s is %s, which cannot be found from %s", name, settings.data[name], folder)
        server.run()
