"""Cutting a cohort into groups. The result's bits depend on this rule, so it never looks at the workers."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from fedloom.evaluation.evaluator import shard

Key = TypeVar("Key")
GROUPS = 32


def cut(by_site: Mapping[Key, Sequence[str]], group_size: int | None = None) -> list[tuple[Key, Sequence[str]]]:
    cohort = sum(map(len, by_site.values()))
    groups = []
    for site, clients in by_site.items():
        if clients:
            wanted = len(clients) / group_size if group_size else len(clients) * GROUPS / cohort
            count = min(len(clients), math.ceil(wanted))
            groups += [(index, site, shard(clients, index, count)) for index in range(count)]
    # Sites take turns, since they train side by side and their sums are added in this order.
    return [(site, clients) for _, site, clients in sorted(groups, key=lambda group: group[0])]
