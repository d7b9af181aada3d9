"""The calls that a site makes beside its worker's stream: it polls to hear of a job, and fetches the final model.

They carry JSON, and ignore keys that they do not know, so that any two releases can at least name each other. For the
same reason, the methods and the keys keep their names from one release to the next.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import Annotated, Any, Literal

import grpc
from pydantic import BaseModel, Field

from fedloom.config.job import ClusterSettings
from fedloom.errors import FedloomError
from fedloom.federation.jobs import State
from fedloom.transport.channel import PROTOCOL
from fedloom.transport.control import open_grpc

SERVICE = "fedloom.Federation"
POLL = "Visit"
FETCH = "Fetch"
MAX_REASON = 1000
#: A site hears of so many jobs at once.
MAX_JOBS = 64
_POLL_TIMEOUT_SECONDS = 60
_Word = Annotated[str, Field(max_length=64, pattern=r"^[0-9A-Za-z.+!_-]*$")]
_Reason = Annotated[str, Field(max_length=MAX_REASON)]


class Software(BaseModel):
    protocol: int = PROTOCOL
    release: _Word = metadata.version("fedloom")


class JobPoll(BaseModel):
    """What a site says of one job."""

    #: The id of an offer that the site has had, and that job's status.
    job: _Word = ""
    state: State = "pending"
    reason: _Reason = ""
    #: The hash of the job's result that the site has.
    model: _Word = ""
    #: The `start` of the last reply that the site has had.
    start: _Word = ""


class Poll(JobPoll):
    """What a site says. To a single master it says so once a second, of the last job that it was offered."""

    version: Software = Software()
    #: A random text that differs from one `fedloom site serve` to the next.
    process: _Word = ""
    #: Why the site can run no job at all, such as a full disk.
    trouble: _Reason = ""
    #: For a coordinator: each job that the site has of its last reply, and that reply's `digest`.
    jobs: Annotated[list[JobPoll], Field(max_length=MAX_JOBS)] | None = None
    digest: _Word = ""
    runs_at_once: Annotated[int, Field(ge=1, le=MAX_JOBS)] = 1


class _OfOneJob(BaseModel):
    #: A random text that differs from one start of the master to the next.
    start: _Word = ""
    #: The job on offer. It is left out if the site has it.
    offer: str | None = None
    #: The hash of the final model, once there is one for this site.
    model: _Word = ""
    #: The name of the run, under which the site keeps its clients' state.
    run: _Word = ""
    #: Why the job has no secure sums. It may change while the offer stays the same, as when a run resumes.
    why_plain: _Reason = ""


class JobReply(_OfOneJob):
    """What a coordinator says of one job. Until the run has a master that answers, there is no `start`."""

    job: _Word
    #: Whether the site is to work on it now.
    is_due: bool = False


class PollReply(_OfOneJob):
    """What a single master answers, or with `jobs` a coordinator. That holds the poll until it has news."""

    version: Software = Software()
    jobs: Annotated[list[JobReply], Field(max_length=MAX_JOBS)] | None = None
    #: Whether a job for this site is being loaded, so that a process may soon be needed.
    is_loading: bool = False
    digest: _Word = ""


class FetchRequest(BaseModel):
    """What a site fetches at the end: the result, the report's figures, or what its clients' models are made from."""

    job: _Word
    part: Literal["model", "clients", "state", "broadcast", "figures"]
    client: str = ""


class Rejected(FedloomError):
    """The master knows who calls, and refuses."""


def mismatch(name: str, site: Software, master: Software) -> str | None:
    """Why the two cannot work together, if they cannot."""
    if site.protocol == master.protocol:
        return None
    older = "the site" if site.protocol < master.protocol else "the master"
    return (
        f"the site {name} has fedloom {site.release} (protocol {site.protocol}) and the master {master.release} "
        f"(protocol {master.protocol}). Upgrade {older}."
    )


@contextmanager
def _calling(address: str, cluster: ClusterSettings) -> Iterator[Any]:
    """Each call has a connection of its own, and so shows the site's newest certificate."""
    try:
        with open_grpc(address, cluster) as channel:
            yield channel
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            raise Rejected(f"the master at {address} refuses this site: {error.details():.300}") from None
        cause = error.details() or ""
        if "Connection refused" in cause and not cluster.proxy:  # as between two jobs, so gRPC's words would alarm
            cause = "nothing listens there now"
        raise FedloomError(f"no answer from a master at {address} ({cause:.300})") from None


def poll(address: str, cluster: ClusterSettings, request: Poll) -> PollReply:
    with _calling(address, cluster) as channel:
        method = channel.unary_unary(f"/{SERVICE}/{POLL}")
        answer = method(request.model_dump_json().encode(), timeout=_POLL_TIMEOUT_SECONDS)
    try:
        return PollReply.model_validate_json(answer)
    except ValueError:
        raise FedloomError(f"the answer of the master at {address} makes no sense") from None


def fetch(address: str, cluster: ClusterSettings, request: FetchRequest) -> Iterator[bytes]:
    with _calling(address, cluster) as channel:
        yield from channel.unary_stream(f"/{SERVICE}/{FETCH}")(request.model_dump_json().encode())
