"""What the master and the sites say to each other about a secure sum. It travels as JSON."""

import math
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedloom.system.keys import fingerprint_of_der

#: With two, each site could take its own part from the sum and have the other's.
MIN_SITES = 3
MAX_SITES = 1000
MAX_FIGURE_BYTES = 1 << 30
#: The figure to which each site adds 1. It shows whether the masks have cancelled.
SITES = "sites"
#: The name of a masked upload, where it travels as a tensor.
MASKED = "masked"
#: The purposes of a round's two sums. The first is also the name of its figure, and of what that settles.
SCALE = "scale"
DELTA = "delta"

Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=400)]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Share = Annotated[str, Field(pattern="^[0-9a-f]{66}$")]


class Format(NamedTuple):
    """Of a fixed-point number that is so wide that it needs no scale."""

    size: int
    fraction_bits: int


#: `real` holds any float32 times a weight without rounding, and `exact` any float64.
#: A sum in `largest` shows only the largest of the sites' values.
FORMATS = {"whole": Format(16, 0), "real": Format(48, 160), "exact": Format(272, 1074), "largest": Format(1284, 0)}
FormatName = Literal["whole", "real", "exact", "largest"]


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def pack(self) -> bytes:
        return self.model_dump_json().encode()


class Slot(_Message):
    """The place of one figure in a sum."""

    format: FormatName
    shape: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=32)] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * FORMATS[self.format].size


class Member(_Message):
    """A site in a sum."""

    #: Its public key, in DER.
    identity: Hex
    #: A hash of its clients in the sum.
    cohort: Digest
    #: It follows from what the site was asked. It changes only when the same request of one job gives another input.
    tag: Digest


class Terms(_Message):
    """All that the sites of an attempt must agree on, beside the model and the settings that each has received."""

    run: str
    round: int
    purpose: str
    members: Annotated[list[Member], Field(max_length=MAX_SITES)]
    slots: dict[str, Slot]
    #: How many 32-bit values follow the figures.
    values: Annotated[int, Field(ge=0)] = 0
    #: What an earlier sum has settled: each tensor's scale, or each column's bins.
    settled: dict[str, list[float]] = {}
    #: `round.min_sites`. Without it, the sum opens only with all its members.
    min_sites: int | None = None

    @property
    def fewest(self) -> int:
        """The fewest members whose inputs the sum can have when it is opened."""
        return self.min_sites or len(self.members)

    @property
    def fingerprints(self) -> set[str]:
        """The members'. Another encoding of a key has another hash, and so counts as a stranger."""
        return {fingerprint_of_der(bytes.fromhex(member.identity)) for member in self.members}

    @property
    def head(self) -> int:
        """The 32-bit words that the figures take."""
        return sum(slot.nbytes for slot in self.slots.values()) // 4

    @model_validator(mode="after")
    def _counts_sites_and_is_bounded(self) -> Self:
        self.slots[SITES] = Slot(format="whole")
        if 4 * self.head > MAX_FIGURE_BYTES:
            raise ValueError(f"the figures would take over {MAX_FIGURE_BYTES >> 20} MiB")
        return self


class SignedKey(_Message):
    key: Digest
    #: Under `round.min_sites`: a second key, to which the others seal their shares.
    sealing: Digest | None = None
    signature: Hex

    @property
    def public(self) -> bytes:
        return bytes.fromhex(self.key + (self.sealing or ""))


class Step(_Message):
    """It has at most one field beside the attempt's name. Members are known by their places in the terms."""

    attempt: Hex
    terms: Terms | None = None
    keys: list[SignedKey] | None = None
    # Under `round.min_sites`, these take the place of `keys`, and of the bare step that asks for a seed.
    peers: list[SignedKey] | None = None
    sealed: list[Hex] | None = None
    survivors: list[int] | None = None
    confirmations: dict[int, Hex] | None = None

    @property
    def asks(self) -> Literal["keys", "shares", "uploads", "confirmations", "seeds"]:
        if self.terms:
            return "keys"
        if self.peers is not None:
            return "shares"
        if self.keys is not None or self.sealed is not None:
            return "uploads"
        return "seeds" if self.survivors is None else "confirmations"


class Answer(_Message):
    """An empty one says that the site has nothing to add, or that it knows nothing of the attempt."""

    #: Once it has done its work: who it is, and the figures that depend on its task.
    member: Member | None = None
    slots: dict[str, Slot] = {}
    key: SignedKey | None = None
    uploads: bool = False
    seed: Digest | None = None
    # Under `round.min_sites`: its shares for each member, its signature of the survivors, and the shares it gives up.
    sealed: list[Hex] | None = None
    confirmation: Hex | None = None
    shares: list[Share] | None = None
