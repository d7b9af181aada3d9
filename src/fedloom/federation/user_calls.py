"""The calls that a user makes to the coordinator. They carry JSON, and ignore keys that they do not know."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

SERVICE = "fedloom.Users"
SUBMIT = "Submit"
RUNS = "Runs"
SITES = "Sites"
METRICS = "Metrics"
CANCEL = "Cancel"
FETCH = "Fetch"

#: The most rows in one answer, and the most runs in one submission.
MAX_ROWS = 1000
MAX_TITLE = 200
#: In a submission: the folder with what only the master reads, such as the model that `init` names.
INPUTS = ".inputs"
#: In a fetched run: the folder with the submission's files.
JOB_FOLDER = "job"
#: The result of a run that asks for statistics.
STATS_FILE = "stats.json"

RunState = Literal["waiting", "running", "finished", "failed", "cancelled"]
_Title = Annotated[str, Field(max_length=MAX_TITLE)]


class NewRun(BaseModel):
    #: The name of the job's file among the submission's.
    file: str
    title: _Title
    #: In a sweep, the values that tell this run from the others.
    point: _Title = ""
    #: Whether it asks for `fedloom stats`, and not for what the job says.
    stats: bool = False
    #: The job's `sites`.
    named_sites: Annotated[list[_Title], Field(max_length=MAX_ROWS)] = []
    #: Each is `key=value`. A relative path starts in the submission's folder.
    overrides: Annotated[list[Annotated[str, Field(max_length=20_000)]], Field(max_length=200)] = []


class Submission(BaseModel):
    """The first message of `SUBMIT`. The files follow."""

    runs: Annotated[list[NewRun], Field(min_length=1, max_length=MAX_ROWS)]
    #: Of all files, so that too large a job is refused before it is sent.
    size: int = 0


class Submitted(BaseModel):
    ids: list[str]


class RunRow(BaseModel):
    id: str
    title: str
    point: str = ""
    submitter: str
    state: RunState = "waiting"
    submitted: datetime
    started: datetime | None = None
    ended: datetime | None = None
    round: int = 0
    rounds: int | None = None
    #: The id under which the sites know the job, once it is on offer.
    job: str = ""
    #: Why it has failed. Only its submitter is told.
    error: str = ""
    #: Why it does not go on, in a sentence.
    note: str = ""
    #: The sites that hold it up, each with the reason.
    waiting_for: dict[str, str] = {}

    @property
    def has_ended(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def label(self) -> str:
        return f"{self.title} {self.point}".strip()

    @property
    def outcome(self) -> str:
        """How it has ended, and why."""
        verb = "was cancelled" if self.state == "cancelled" else f"has {self.state}"
        return f"run {self.id} {verb}: {self.error}".removesuffix(": ")

    @property
    def doing(self) -> str:
        """What it waits for, or else how far it has come."""
        sites_by_reason: dict[str, list[str]] = {}
        for site, why in self.waiting_for.items():
            sites_by_reason.setdefault(why, []).append(site)
        if sites_by_reason:
            return "it waits for " + "; ".join(f"{', '.join(sites)} ({why})" for why, sites in sites_by_reason.items())
        if self.note:
            return self.note
        return f"round {self.round} of {self.rounds}" if self.rounds and self.started else ""


class RunsRequest(BaseModel):
    limit: Annotated[int, Field(ge=1, le=MAX_ROWS)] = 50
    #: Only runs that are older than the one with this id.
    before: str | None = None
    #: Only the run with this id.
    id: str | None = None


class RunRows(BaseModel):
    runs: list[RunRow]


class SiteRow(BaseModel):
    name: str
    state: str
    online: bool = False
    last_seen: datetime | None = None
    #: Its release of fedloom. Empty if it has never called.
    version: str = ""
    #: How many runs it works on, and how many it takes.
    busy: int = 0
    runs_at_once: int = 1
    #: Why it can run no job at all.
    trouble: str = ""


class SiteRows(BaseModel):
    sites: list[SiteRow]


class RunRequest(BaseModel):
    id: str
    #: For `METRICS`: how many bytes of the run's lines the caller has.
    offset: Annotated[int, Field(ge=0, lt=1 << 62)] = 0


class Metrics(BaseModel):
    #: Whole lines of `metrics.jsonl`.
    text: str = ""
    offset: int = 0


class Results(BaseModel):
    """The first message of the answer to `FETCH`. The files follow."""

    #: Where the coordinator has the submission's files, as the run's `job.yaml` names them.
    job_folder: str
    #: The `site:NAME` for which each of the coordinator's own paths stands there.
    names: dict[str, str] = {}
