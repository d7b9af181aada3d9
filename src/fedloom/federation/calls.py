"""The calls that a site makes beside its worker's stream: it visits to hear of a job, and fetches the final model.

They carry JSON, and ignore keys that they do not know, so that any two versions can at least name each other.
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
MAX_REASON = 1000
_VISIT_SECONDS = 60
_Word = Annotated[str, Field(max_length=64, pattern=r"^[0-9A-Za-z.+!_-]*$")]


class Software(BaseModel):
    protocol: int = PROTOCOL
    release: _Word = metadata.version("fedloom")


class Poll(BaseModel):
    """What a site says."""

    version: Software = Software()
    #: The last offer that it has had, and where it stands on it.
    job: _Word = ""
    state: State = "pending"
    reason: Annotated[str, Field(max_length=MAX_REASON)] = ""
    #: The hash of the final model that it has.
    model: _Word = ""
    #: The last start of a master that it has heard of.
    start: _Word = ""
    #: Differs from one `fedloom site serve` to the next.
    process: _Word = ""
    #: Why it can run no job at all, such as a full disk.
    trouble: Annotated[str, Field(max_length=MAX_REASON)] = ""


class PollReply(BaseModel):
    """What the master answers."""

    version: Software = Software()
    #: Differs from one start of the master to the next.
    start: _Word = ""
    #: Left out if the site has it.
    offer: str | None = None
    #: The hash of the final model, once there is one for this site, or of the statistics that it has sent.
    model: _Word = ""
    #: The name of the run, under which the site keeps its clients' state.
    run: _Word = ""


class FetchRequest(BaseModel):
    """What a site fetches at the end: the model, or what its clients' own models are made from."""

    job: _Word
    part: Literal["model", "clients", "state", "broadcast"]
    client: str = ""


class Rejected(FedloomError):
    """The master knows who calls, and refuses."""


def mismatch(name: str, site: Software, master: Software) -> str | None:
    if site.protocol == master.protocol:
        return None
    return (
        f"the site {name} has fedloom {site.release} (protocol {site.protocol}) and the master {master.release} "
        f"(protocol {master.protocol}). Upgrade {'the site' if site.protocol < master.protocol else 'the master'}."
    )


@contextmanager
def _calling(address: str, cluster: ClusterSettings) -> Iterator[Any]:
    """Each call has a connection of its own, and so the site's newest certificate."""
    try:
        with open_grpc(address, cluster) as channel:
            yield channel
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            raise Rejected(f"the master at {address} refuses this site: {error.details():.300}") from None
        raise FedloomError(f"no answer from a master at {address} ({error.details():.300})") from None


def poll(address: str, cluster: ClusterSettings, saying: Poll) -> PollReply:
    with _calling(address, cluster) as channel:
        answer = channel.unary_unary(f"/{SERVICE}/Visit")(saying.model_dump_json().encode(), timeout=_VISIT_SECONDS)
    try:
        return PollReply.model_validate_json(answer)
    except ValueError:
        raise FedloomError(f"the answer of the master at {address} makes no sense") from None


def fetch(address: str, cluster: ClusterSettings, wish: FetchRequest) -> Iterator[bytes]:
    with _calling(address, cluster) as channel:
        yield from channel.unary_stream(f"/{SERVICE}/Fetch")(wish.model_dump_json().encode())


def send_stats(address: str, cluster: ClusterSettings, content: bytes) -> bytes:
    """Under secure aggregation, the master answers with the next step."""
    with _calling(address, cluster) as channel:
        return bytes(channel.unary_unary(f"/{SERVICE}/Stats")(content, timeout=_VISIT_SECONDS))
