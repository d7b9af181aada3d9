"""The jobs that a site has on offer: each one's status, and the child process that works on it."""

import logging
import time
from collections.abc import Callable

from fedloom.federation import calls
from fedloom.federation.calls import JobPoll, JobReply
from fedloom.federation.hook import OfferHook
from fedloom.federation.jobs import JobStatus, SiteJob
from fedloom.federation.policy import SiteSettings
from fedloom.federation.site import SiteFolder
from fedloom.system.child import Child, stop_children
from fedloom.system.limits import ExitWatch

_GRACE_SECONDS = 5.0
#: While a job's process keeps ending, the pause before each start doubles, from the first to the second.
_SHORTEST_PAUSE = 0.5
_LONGEST_PAUSE = 60.0
#: The master hears of a job's process that has died so often in a row, each time soon after its start.
_MAX_DEATHS = 3
#: A process that was started ahead of its job ends if none comes for so long.
_STANDBY_SECONDS = 20.0

log = logging.getLogger("fedloom")


class JobProcesses:
    """Starts them. One may start while a coordinator still loads the job, so that both import torch at once."""

    def __init__(self, site: SiteFolder, overrides: list[str]) -> None:
        self.exits = ExitWatch()
        self._site = site
        self._overrides = overrides
        self._standby: Child | None = None
        self._wanted_until = 0.0

    def _start(self) -> Child:
        # Given by name, since importing that module would import torch.
        return Child("fedloom.launch.site_job:stand_by", self._site.folder, self._overrides, isolated=True)

    def expect(self, is_coming: bool) -> None:
        if is_coming:
            self._wanted_until = time.monotonic() + _STANDBY_SECONDS
            self._standby = self._standby or self._start()
        elif time.monotonic() > self._wanted_until:
            self.close()

    def start(self, job: SiteJob) -> Child:
        self._site.check_writable()  # or the child could not even say why it fails
        child = self._standby or self._start()
        self._standby = None
        child.send(job.id.encode())
        return child

    def close(self) -> None:
        if self._standby:
            self._standby.close()
            self._standby = None


class OfferedJob:
    def __init__(self, job: SiteJob, processes: JobProcesses, hook: OfferHook) -> None:
        self.job = job
        #: What the next poll says of it. None until its status is known.
        self.poll: JobPoll | None = None
        self.is_due = False
        self.checked_at = 0.0
        self._processes = processes
        self._hook = hook
        self._status: JobStatus | None = None
        self._settings: SiteSettings | None = None
        #: By this, the site notices that the run's master has been started again. It is empty while none answers.
        self._master_id = ""
        self._final_model = ""

        self._child: Child | None = None
        self._deaths = 0
        self._started_at = 0.0
        self._pause = 0.0
        self._next_start = 0.0

    @property
    def has_process(self) -> bool:
        return self._child is not None

    def hear(self, reply: JobReply) -> None:
        self.is_due = reply.is_due
        self.job.note_why_plain(reply.why_plain)
        if reply.start or not reply.is_due:  # or else the master is away, and its last word holds
            self._final_model = reply.model
        if reply.start and reply.start != self._master_id:  # a new master, or one that is back
            self._master_id = reply.start
            self._end_pause()
            self.job.record_failure(None)  # that master hears only of new failures

    def lose_master(self) -> None:
        self._master_id = ""

    def step(self, settings: SiteSettings, may_start: Callable[[], bool]) -> None:
        job = self.job
        status = job.status(settings)
        self.checked_at = time.monotonic()
        self._record_status(job, status)
        self._hook.tell(job, status, settings)
        reason = status.reason[: calls.MAX_REASON]
        self.poll = JobPoll(job=job.id, state=status.state, reason=reason, model=job.received, start=self._master_id)
        has_final_model = self._final_model != "" and self._final_model == job.received
        wanted = self.is_due and status.state in ("approved", "done") and not has_final_model
        if not wanted or settings != self._settings:
            self.stop()
            self._settings = settings
            self._end_pause()
        self._handle_exit(job)
        if wanted and self._child is None and time.monotonic() >= self._next_start and may_start():
            self._child = self._processes.start(job)
            self._started_at = time.monotonic()

    def _record_status(self, job: SiteJob, status: JobStatus) -> None:
        before = self._status
        self._status = status
        if before and (status == before or status.state == before.state == "approved"):
            return
        if status.state == "pending":
            log.info("the job %s waits for approval. Read it with `fedloom site show`.", job.id)
            if status.reason:
                log.info("%s", status.reason)
                job.audit.note("held", reason=status.reason)
        elif status.state == "refused":
            log.warning("the job %s is refused: %s", job.id, status.reason)
            job.audit.note("refused", reason=status.reason)
        else:
            log.info("the job %s is %s", job.id, status.state)
            if before is None or before.state in ("pending", "refused"):
                if not job.decided:
                    job.audit.note("approved", by="policy.approve")
                elif job.holder is not job:
                    job.audit.note("approved", by=f"the approval of {job.holder.id}")

    def _end_pause(self) -> None:
        self._pause = 0.0
        self._next_start = 0.0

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
            ending = self._processes.exits.describe(code)
            log.warning("the job's process %s, and will be started again", ending)
            if self._deaths >= _MAX_DEATHS:
                cause = "runs out of memory" if "memory" in ending else "crashes"
                job.record_failure(f"its process at the site {job.site.name} {cause} again and again")
        if lasted or not self._pause:
            self._pause = _SHORTEST_PAUSE
        else:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._next_start = time.monotonic() + self._pause
        self.stop()

    def stop(self) -> None:
        if self._child:
            stop_children([self._child], _GRACE_SECONDS)
            self._child = None
