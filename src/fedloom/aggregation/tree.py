"""The fixed tree over which a round's updates are added. It follows from the cohort alone, never from the workers.

The cohort is cut into groups, which are the leaves. The leaves have numbers, and a subtree is a run of 2, 4, 8 or more
numbers that begins at a multiple of its width. Each site's leaves fill a subtree of their own, so a worker can add up
any subtree of its site. Whoever does so, the same pairs are added, and no bit changes.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fedloom.evaluation.evaluator import shard
from fedloom.site import Site

#: By default, a cohort is cut into about so many groups.
GROUPS = 32
#: A round of up to so many groups uploads each on its own, since a sum would save little.
_FEW_GROUPS = 8


class Group(NamedTuple):
    """Clients that one worker trains or evaluates as one piece of work."""

    site: Site
    clients: Sequence[str]
    #: Of the test data, or of a site that stands for several in a rehearsal.
    shard: int = 0


class Subtree(NamedTuple):
    """A run of leaves. Its width is a power of two, and its first leaf a multiple of that. Some may be unused."""

    first: int
    width: int = 1

    @property
    def sibling(self) -> "Subtree":
        return Subtree(self.first ^ self.width, self.width)

    @property
    def parent(self) -> "Subtree":
        return Subtree(self.first & ~self.width, 2 * self.width)

    def has_any(self, leaves: Sequence[int]) -> bool:
        """`leaves` are sorted."""
        return bisect_left(leaves, self.first) < bisect_left(leaves, self.first + self.width)


def width_for(leaves: int) -> int:
    """The width of the smallest subtree that holds so many leaves."""
    return 1 << max(leaves - 1, 0).bit_length()


def cut(
    by_site: Mapping[Site, Sequence[str]], group_size: int | None = None, apart: Mapping[str, int] | None = None
) -> list[Group]:
    """Cut clients into groups. Each client in `apart` is a group of its own. Those come last, by their values."""
    apart = apart or {}
    together = {site: [client for client in clients if client not in apart] for site, clients in by_site.items()}
    total = sum(map(len, together.values()))
    turns = []
    for site, clients in together.items():
        if not clients:
            continue
        wanted = len(clients) / group_size if group_size else len(clients) * GROUPS / total
        count = min(len(clients), math.ceil(wanted))
        turns += [(turn, Group(site, shard(clients, turn, count))) for turn in range(count)]
    # Sites take turns, since they train side by side and their results count in this order.
    turns.sort(key=lambda entry: entry[0])
    alone = [Group(site, [client]) for site, clients in by_site.items() for client in clients if client in apart]
    alone.sort(key=lambda group: apart[group.clients[0]])
    return [group for _, group in turns] + alone


def number_leaves(sites: Sequence[Site]) -> list[int]:
    """Given the site of each leaf, in their order, gives the leaves' numbers."""
    counts = Counter(sites)
    width = width_for(max(counts.values(), default=1))
    next_number = {site: index * width for index, site in enumerate(counts)}
    numbers = []
    for site in sites:
        numbers.append(next_number[site])
        next_number[site] += 1
    return numbers


def subtrees_from(groups: Sequence[Group], apart: Collection[str]) -> list[list[list[Group]]]:
    """For each group: the groups of each subtree that begins with it and that a worker may add up, largest first.

    A subtree has at most about a quarter of the round, so that workers end together and a lost one costs little.
    """
    if len(groups) <= _FEW_GROUPS:
        return [[] for _ in groups]
    widest = width_for(math.ceil(len(groups) / 4))
    by_site: dict[Site, list[Group]] = {}
    places = []
    for group in groups:
        of_site = by_site.setdefault(group.site, [])
        places.append(len(of_site))
        of_site.append(group)

    found = []
    for group, place in zip(groups, places, strict=True):
        subtrees = []
        width = widest
        while width > 1:
            if place % width == 0:
                members = by_site[group.site][place : place + width]
                if len(members) > width // 2 and members[-1].clients[0] not in apart:
                    subtrees.append(members)
            width //= 2
        found.append(subtrees)
    return found
