"""Who adds which two sums. The pairs are those of the reducer's tree, so the choice changes no bit.

If one worker added all that lies above its own leaf, its link would carry a sum for each level of the tree. So a
worker stops at two incoming sums, and a worker below it that has received nothing yet takes the next addition. With one
leaf on each host, no link then carries more than two sums either way, for any number of hosts.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fedloom.aggregation.sums import Weight
from fedloom.aggregation.tree import Subtree, width_for
from fedloom.aggregation.work import Result
from fedloom.master.membership import RemoteWorker

#: So many sums on a link cost no more time than the tree takes anyway.
_FAN_IN = 2


@dataclass(eq=False)
class HeldSum:
    """The sum of a batch, which waits at the worker that has trained it. The master has the rest of its results."""

    worker: RemoteWorker
    #: Only those who are told this can ask for the sum.
    name: str
    subtree: Subtree
    results: Sequence[Result]
    #: Its size is 0 if no client counts. The worker then holds nothing.
    weight: Weight


class Addition(NamedTuple):
    worker: RemoteWorker
    left: "Addition | HeldSum"
    right: "Addition | HeldSum"
    weight: Weight


class Branch(NamedTuple):
    """A subtree all of whose leaves are held."""

    subtree: Subtree
    held: list[HeldSum]
    #: How its sum is made. None if no client counts.
    root: Addition | HeldSum | None


def plan_branches(
    held: Sequence[HeldSum], leaves: Sequence[int], circle: Callable[[RemoteWorker], Hashable]
) -> list[Branch]:
    """Join the held sums into the largest subtrees that one circle can add up. `leaves` are all the round's, sorted."""
    open_branches = {one.subtree: Branch(one.subtree, [one], one if one.weight.size else None) for one in held}
    traffic = _Traffic()
    finished = []
    width = 1
    while width < width_for(leaves[-1] + 1):
        for subtree in sorted(subtree for subtree in open_branches if subtree.width == width):
            branch = open_branches.pop(subtree, None)
            if branch is None:  # its left sibling has taken it
                continue
            sibling = open_branches.get(subtree.sibling)
            if sibling and _may_join(branch, sibling, circle):
                del open_branches[subtree.sibling]
                open_branches[subtree.parent] = _join(branch, sibling, traffic)
            elif subtree.sibling.has_any(leaves):
                finished.append(branch)
            else:
                open_branches[subtree.parent] = branch._replace(subtree=subtree.parent)
        width *= 2
    return finished + list(open_branches.values())


def _may_join(one: Branch, other: Branch, circle: Callable[[RemoteWorker], Hashable]) -> bool:
    return one.root is None or other.root is None or circle(one.root.worker) == circle(other.root.worker)


def _join(left: Branch, right: Branch, traffic: "_Traffic") -> Branch:
    held = left.held + right.held
    if left.root is None or right.root is None:
        return Branch(left.subtree.parent, held, left.root or right.root)
    below = [one.worker for one in held if one.weight.size]
    adder = traffic.place(left.root.worker, right.root.worker, below)
    addition = Addition(adder, left.root, right.root, left.root.weight + right.root.weight)
    return Branch(left.subtree.parent, held, addition)


class _Traffic:
    """By host, the sums that cross its link."""

    def __init__(self) -> None:
        self._incoming: Counter[str] = Counter()
        self._outgoing: Counter[str] = Counter()

    def place(self, left: RemoteWorker, right: RemoteWorker, others: Sequence[RemoteWorker]) -> RemoteWorker:
        """Choose who adds the sums of these two: first for the lightest load on its link, then for fewest crossings."""
        senders = [left.contact.host, right.contact.host]

        def cost(worker: RemoteWorker) -> tuple[int, int, int]:
            host = worker.contact.host
            crossings = len(senders) - senders.count(host)
            incoming = self._incoming[host] + crossings
            outgoing = self._outgoing[host] + 1  # the result must leave too
            return max(incoming, outgoing, _FAN_IN), crossings, incoming

        adder = min([left, right, *others], key=cost)
        for host in senders:
            if host != adder.contact.host:
                self._outgoing[host] += 1
                self._incoming[adder.contact.host] += 1
        return adder
