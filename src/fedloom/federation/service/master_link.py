"""What a run's master and the coordinator tell each other. The master runs a user's code, so it only sends JSON.

Over the pipe between them, the master asks and the coordinator answers. The sites' calls go the other way, to a
port on the loopback address, under a token that only these two know.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from fedloom.federation.coordinator_folder import MemberRecord
from fedloom.federation.service.store import RunTerms

#: With each call that it passes on, the coordinator says whose certificate it has seen, and from where.
SITE_HEADER = "fedloom-site"
FINGERPRINT_HEADER = "fedloom-fingerprint"
HOST_HEADER = "fedloom-host"
_Count = Annotated[int, Field(ge=0, lt=1 << 62)]


class AskForMembers(BaseModel):
    kind: Literal["members"] = "members"


class AuditLine(BaseModel):
    kind: Literal["audit"] = "audit"
    event: str
    fields: dict[str, Any]


class Listening(BaseModel):
    """The master is ready for the sites. It says so again if it offers the job anew."""

    kind: Literal["listening"] = "listening"
    port: Annotated[int, Field(ge=1, le=65535)]
    offer: str
    terms: RunTerms


class ProgressReport(BaseModel):
    kind: Literal["progress"] = "progress"
    round: _Count = 0
    rounds: _Count | None = None
    phase: Annotated[str, Field(max_length=40)] = "waiting"


Request = AskForMembers | AuditLine | Listening | ProgressReport
REQUEST = TypeAdapter[Request](Annotated[Request, Field(discriminator="kind")])
MEMBERS = TypeAdapter(dict[str, MemberRecord])
