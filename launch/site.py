"""`fedloom site serve`: it polls the coordinator or a single master, and keeps a process on each job that is due.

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
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from fedloom.config.job import ClusterSettings
from fedloom.config.jobfile import load_job
from fedloom.errors import FedloomError, InputError, Interrupted
from fedloom.federation import calls, folders
from fedloom.federation.calls import JobReply, Poll, PollReply, Software
from fedloom.federation.hook import OfferHook
from fedloom.federation.jobs import SiteJob, State
from fedloom.federation.policy import PolicyRefusal
from fedloom.federation.site import NO_ROOM, SiteFolder
from fedloom.launch.prometheus import monitoring
from fedloom.launch.site_metrics import SiteFigures
from fedloom.launch.site_work import JobProcesses, OfferedJob
from fedloom.report.logs import keep_messages
from fedloom.system.processes import STOP_SIGNALS, handling, unless_echo
from fedloom.transport.control import open_grpc

OWN_KEYS = ("cluster.device", "cluster.parallel", "cluster.ranks", "cluster.proxy", "cluster.heartbeat_timeout")
_POLL_SECONDS = 1.0
_SHORTEST_POLL_SECONDS = 0.1
#: In each step, so much time goes to the status of the jobs that are not due.
_CHECK_SECONDS = 0.05
_DAY = 86400.0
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
        self._cluster = own_cluster(site, overrides)
        self._processes = JobProcesses(site, overrides)
        self._hook = OfferHook()
        self.figures = SiteFigures(site)
        self._jobs: dict[str, OfferedJob] = {}
        self._runs_at_once = 1
        #: Why no job can run here, in the words that the master may know. Empty if nothing is wrong.
        self._failure = ""
        #: By these, the master and this site each notice that the other has been started again.
        self._process_id = secrets.token_hex(8)
        self._master_id: str | None = None

        #: Whether the last answer was from a coordinator that stays, and not from a single master, and what it said.
        self._stays = False
        self._is_loading = False
        self._digest = ""

        #: The last poll, and where its answer arrives.
        self._sent = Poll()
        self._answers = queue.SimpleQueue[PollReply | FedloomError]()
        self._answer_due = False
        self._sent_at = self._answered_at = -math.inf

        self._logged: set[str] = set()
        self._warn_at = -math.inf
        address = site.address
        site.key()  # raises if it is damaged
        self._warn_of_expiry()
        open_grpc(address, self._cluster).close()  # refuses a bad proxy

    def run(self) -> NoReturn:
        try:
            while True:
                self._poll_if_due()
                answer = self._await_answer()
                try:
                    self._step(answer)
                    self._failure = ""
                except Exception as error:  # such as a mistake in site.yaml, or a full disk
                    self._failure = self._public_reason(error)
                    self._stop_children()
                    self._log_once(logging.ERROR, f"no job runs until this is mended: {error}")
                running = sum(job.has_process for job in self._jobs.values())
                self.figures.report(self._states(), running, bool(self._failure))
        finally:
            self._stop_children()

    def _states(self) -> list[State]:
        return [job.poll.state for job in self._jobs.values() if job.poll]

    def _public_reason(self, error: Exception) -> str:
        """What the master may know of an error."""
        if isinstance(error, PolicyRefusal):
            return str(error)
        if self._site.blames_disk(str(error)):
            return f"it {NO_ROOM}"
        return "it has trouble with its own files. Its site.log tells what."

    def _next_poll(self) -> Poll:
        jobs = [job.poll for job in self._jobs.values() if job.poll]
        last_job = dict(jobs[-1]) if jobs else {}
        return Poll(
            **last_job,
            jobs=jobs,
            digest=self._digest,
            runs_at_once=self._runs_at_once,
            process=self._process_id,
            trouble=self._failure,
        )

    def _poll_if_due(self) -> None:
        """A coordinator holds a poll until it has news, so the site's own news needs another beside it."""
        poll = self._next_poll()
        if self._answer_due and not (self._stays and poll != self._sent):
            return
        if not self._stays and time.monotonic() < self._answered_at + _POLL_SECONDS:
            return
        self._sent = poll
        self._answer_due = True
        # A new queue, so that an answer to an earlier poll is not read.
        self._answers = answers = queue.SimpleQueue[PollReply | FedloomError]()
        pause = max(0.0, self._sent_at + _SHORTEST_POLL_SECONDS - time.monotonic())
        self._sent_at = time.monotonic() + pause

        def ask() -> None:
            time.sleep(pause)
            try:
                answers.put(calls.poll(self._site.address, self._cluster, poll))
            except (FedloomError, OSError) as error:
                answers.put(error if isinstance(error, FedloomError) else FedloomError(str(error)))

        # On a thread, so that a master which is slow to answer cannot keep a job going that has been refused.
        threading.Thread(target=ask, name="fedloom-poll", daemon=True).start()

    def _await_answer(self) -> PollReply | FedloomError | None:
        try:
            answer = self._answers.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return None
        self._answer_due = False
        self._answered_at = time.monotonic()
        return answer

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
            warning = self._site.expiry_warning()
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
        settings = site.settings()
        self._runs_at_once = settings.runs_at_once

        def has_room() -> bool:
            return sum(job.has_process for job in self._jobs.values()) < settings.runs_at_once

        # The jobs that only wait take turns, so that a long queue does not keep the site from its work.
        deadline = time.monotonic() + _CHECK_SECONDS
        for job in sorted(self._jobs.values(), key=lambda job: (job.is_due, job.checked_at)):
            if job.is_due or job.has_process or job.poll is None or time.monotonic() < deadline:
                job.step(settings, may_start=lambda: reply is not None and has_room())
        self._processes.expect(self._is_loading and has_room())

    def _read(self, answer: PollReply | FedloomError | None) -> PollReply | None:
        """Act on the answer to a poll. Gives the reply, if it is from a master that this site can work with."""
        if answer is None:
            return None
        if isinstance(answer, PollReply):
            problem = calls.mismatch(self._site.name, Software(), answer.version)
            if problem:
                answer = calls.Rejected(problem)
        if isinstance(answer, calls.Rejected):
            self._stop_children()
            if self._log_once(logging.ERROR, str(answer)):
                self._site.audit.note("refused", by="the master", reason=str(answer))
        elif isinstance(answer, FedloomError) and set(self._states()) == {"done"}:  # a single master ends with its run
            self._log_once(logging.INFO, "waiting for the next job")
        elif isinstance(answer, FedloomError):
            self._log_once(logging.INFO, f"waiting: {answer}")
        if not isinstance(answer, PollReply):
            self._stays = self._is_loading = False
            self._master_id = None
            for job in self._jobs.values():
                job.lose_master()
            return None
        self.figures.note_answer()
        self._stays = answer.jobs is not None
        self._is_loading = answer.is_loading
        self._digest = answer.digest
        self._follow(self._of_single_master(answer) if answer.jobs is None else answer.jobs)
        if answer.start != self._master_id:
            self._master_id = answer.start
            self._logged.clear()
        return answer

    def _of_single_master(self, answer: PollReply) -> list[JobReply]:
        id = self._sent.job if answer.offer is None else SiteJob.receive(self._site, answer.offer.encode()).id
        return [JobReply(**answer.model_dump(), job=id, is_due=True)]

    def _follow(self, replies: list[JobReply]) -> None:
        """From now on, these are the jobs on offer."""
        listed = {reply.job for reply in replies}
        for id, offered in list(self._jobs.items()):
            # One that the site has forgotten is then offered again.
            if id not in listed or not offered.job.is_kept:
                self._jobs.pop(id).stop()
        for reply in replies:
            if reply.job not in self._jobs and reply.offer is not None:
                job = SiteJob.receive(self._site, reply.offer.encode())
                if job.id == reply.job:
                    self._jobs[job.id] = OfferedJob(job, self._processes, self._hook)
            if reply.job in self._jobs:
                self._jobs[reply.job].hear(reply)

    def _stop_children(self) -> None:
        self._processes.close()
        for job in self._jobs.values():
            job.stop()


def serve(folder: Path, overrides: list[str], metrics: str | None = None) -> NoReturn:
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
        if metrics:
            cleanup.enter_context(monitoring(metrics, server.figures))
        log.info("serving as the site %s, for the master at %s", site.name, site.address)
        for name in settings.missing(site.folder):
            log.warning("site.yaml: data.%s is %s, which cannot be found from %s", name, settings.data[name], folder)
        server.run()
