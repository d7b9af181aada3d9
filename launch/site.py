"""`fedloom site serve`: it visits the master, and keeps a child process on the job that the site has approved.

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
from fedloom.federation.policy import Refusal, SiteSettings
from fedloom.federation.site import NO_ROOM, SiteFolder
from fedloom.report.logs import keep_messages
from fedloom.system.child import Child, stop_children
from fedloom.system.limits import ExitWatch
from fedloom.system.processes import STOP_SIGNALS, handling, unless_echo
from fedloom.transport.control import open_grpc

OWN_KEYS = ("cluster.device", "cluster.proxy", "cluster.heartbeat_timeout")
_VISIT_SECONDS, _GRACE_SECONDS, _DAY = 1.0, 5.0, 86400.0
#: A job that keeps ending is started less and less often, down to this pause.
_LONGEST_PAUSE = 60.0
#: The master hears of a job's process that has died so often in a row, each time soon after its start.
_MAX_DEATHS = 3

log = logging.getLogger("fedloom")


def own_cluster(site: SiteFolder, overrides: list[str]) -> ClusterSettings:
    found = load_job({"task": "none", "rounds": 0}, overrides)
    if others := [key for key in found.overridden if key not in OWN_KEYS]:
        raise InputError(f"the master decides {others[0]}. A site can set only {', '.join(OWN_KEYS)}.")
    return found.job.cluster.model_copy(update={"tls": site.tls, "site_dir": site.folder / "state"})


class _Server:
    def __init__(self, site: SiteFolder, overrides: list[str]) -> None:
        self._site, self._overrides, self._cluster = site, overrides, own_cluster(site, overrides)
        self._saying, self._answers = Poll(), queue.SimpleQueue[PollReply | FedloomError]()
        self._job: SiteJob | None = None
        self._status: JobStatus | None = None
        self._settings: SiteSettings | None = None
        self._child: Child | None = None
        self._start, self._said = "", set[str]()
        self._pause = self._started_at = self._next_start = 0.0
        self._warn_at = -math.inf
        self._process, self._trouble = secrets.token_hex(8), ""
        self._exits, self._deaths = ExitWatch(), 0
        address = site.address
        site.key()  # raises if it is damaged
        self._warn_of_expiry()
        open_grpc(address, self._cluster).close()  # refuses a bad proxy

    def run(self) -> NoReturn:
        # On a thread, so that a master which is slow to answer cannot keep a job going that has been refused.
        threading.Thread(target=self._keep_visiting, name="fedloom-visits", daemon=True).start()
        try:
            while True:
                answer = None
                with suppress(queue.Empty):
                    answer = self._answers.get(timeout=_VISIT_SECONDS)
                try:
                    self._step(answer)
                    self._trouble = ""
                except Exception as error:  # such as a mistake in site.yaml, or a full disk
                    self._trouble = self._words_for(error)
                    self._stop_child()
                    self._say_once(logging.ERROR, f"no job runs until this is mended: {error}")
        finally:
            self._stop_child()

    def _words_for(self, error: Exception) -> str:
        """What the master may know of it."""
        if isinstance(error, Refusal):
            return str(error)
        if self._site.blames_disk(str(error)):
            return f"it {NO_ROOM}"
        return "it has trouble with its own files. Its site.log tells what."

    def _keep_visiting(self) -> None:
        while True:
            saying = self._saying.model_copy(update={"process": self._process, "trouble": self._trouble})
            try:
                self._answers.put(calls.poll(self._site.address, self._cluster, saying))
            except (FedloomError, OSError) as error:
                self._answers.put(error if isinstance(error, FedloomError) else FedloomError(str(error)))
            time.sleep(_VISIT_SECONDS)

    def _say_once(self, level: int, text: str) -> bool:
        if new := (key := re.sub(r"\d+", "", text)) not in self._said and len(self._said) < 100:
            self._said.add(key)
            log.log(level, "%s", text)
        return new

    def _warn_of_expiry(self) -> None:
        if time.monotonic() >= self._warn_at:
            warning = identity.expiry_warning(self._site.name, self._site.certificate.not_valid_after_utc)
            self._warn_at = time.monotonic() + _DAY
            if warning:
                log.warning("%s", warning)

    def _step(self, answer: PollReply | FedloomError | None) -> None:
        site = self._site
        site.check_room()
        if self._trouble:  # or it would seem mended between two attempts to write
            site.check_writable()
        self._warn_of_expiry()
        reply = self._read(answer)
        if self._job is None:
            return
        job, settings = self._job, site.settings()
        status = job.status(settings)
        self._note(job, status)
        reason = status.reason[: calls.MAX_REASON]
        self._saying = Poll(job=job.id, state=status.state, reason=reason, model=job.received, start=self._start)
        over = reply is not None and reply.model == job.received != ""
        wanted = status.state in ("approved", "done") and not over
        if not wanted or settings != self._settings:
            self._stop_child()
            self._settings, self._pause, self._next_start = settings, 0.0, 0.0
        self._reap(job)
        if wanted and reply and self._child is None and time.monotonic() >= self._next_start:
            self._start_child(job)

    def _read(self, answer: PollReply | FedloomError | None) -> PollReply | None:
        """Take in what a visit has brought. Gives the notice of a master that this site can work with."""
        if isinstance(answer, PollReply) and (problem := calls.mismatch(self._site.name, Software(), answer.version)):
            answer = calls.Rejected(problem)
        if isinstance(answer, calls.Rejected):
            self._stop_child()
            if self._say_once(logging.ERROR, str(answer)):
                self._site.audit.note("refused", by="the master", reason=str(answer))
        elif isinstance(answer, FedloomError):
            self._say_once(logging.INFO, f"waiting: {answer}")
        if not isinstance(answer, PollReply):
            self._start = self._start if answer is None else ""
            return None
        if answer.offer is not None:
            job = SiteJob.receive(self._site, answer.offer.encode())
            if self._job is None or job.id != self._job.id:
                self._stop_child()
                self._job, self._status = job, None
        if answer.start != self._start:  # a new master, or one that is back
            self._start, self._pause, self._next_start = answer.start, 0.0, 0.0
            self._said.clear()
            if self._job:
                self._job.record_failure(None)  # it hears only of new failures
        return answer

    def _note(self, job: SiteJob, status: JobStatus) -> None:
        before, self._status = self._status, status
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

    def _start_child(self, job: SiteJob) -> None:
        self._site.check_writable()  # or the child could not even say why it fails
        # Given by name, since importing that module would import torch.
        self._child = Child("fedloom.launch.site_job:main", self._site.folder, job.id, self._overrides, isolated=True)
        self._started_at = time.monotonic()

    def _reap(self, job: SiteJob) -> None:
        if self._child is None or (code := self._child.poll()) is None:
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
        self._pause = 0.5 if lasted else min(_LONGEST_PAUSE, max(0.5, 2 * self._pause))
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
        server = _Server(site, overrides)
        cleanup.enter_context(handling(STOP_SIGNALS, stop))
        log.info("serving as the site %s, for the master at %s", site.name, site.address)
        for name in settings.missing(site.folder):
            log.warning("site.yaml: data.%s is %s, which cannot be found from %s", name, settings.data[name], folder)
        server.run()
