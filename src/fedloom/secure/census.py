"""Who counts in a secure sum. It travels under the masks, since one client's outcome can tell of one example.

So a site takes part in every sum for which it is asked, if need be with zeros. The master opens the census first, and
opens nothing more if too few sites have something to add.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from fedloom.secure.figures import Figure, Unmasked
from fedloom.secure.messages import Slot

#: The name of its figure.
CENSUS = "census"
#: Why a client does not count.
NOT_FINITE = "not finite"
RAISED = "raised"
EMPTY = "empty"
_REASONS = (NOT_FINITE, RAISED, EMPTY)
SLOTS = {CENSUS: Slot(format="whole", shape=(2 + len(_REASONS),))}


def before(purpose: str) -> str:
    """The purpose of the census that comes before this sum. In training, it is part of the sum for the scale."""
    return f"{purpose} {CENSUS}"


@dataclass
class Census:
    #: The sites that have something to add.
    sites: int = 0
    #: The sites at which some client could not pay for another round.
    out_of_budget: int = 0
    #: By reason, the clients that do not count.
    uncounted: Counter[str] = field(default_factory=Counter)

    def figures(self) -> dict[str, Figure]:
        counts = [self.sites, self.out_of_budget, *(self.uncounted[reason] for reason in _REASONS)]
        return {CENSUS: Figure("whole", counts)}

    @classmethod
    def read(cls, opened: Unmasked) -> Self:
        sites, out_of_budget, *counts = opened.wholes(CENSUS)
        return cls(sites, out_of_budget, +Counter(dict(zip(_REASONS, counts, strict=True))))
