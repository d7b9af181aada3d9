"""Weighted means, in their two forms: a running mean of a group's clients, and the sum over the tree of groups.

A mean is always held divided by its weight so far. That cannot overflow, needs no pass at the end, and leaves a single
client's delta exactly as it was.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedloom.aggregation.staging import Staged, Staging
from fedloom.aggregation.tree import Subtree, width_for
from fedloom.algorithm import Upload
from fedloom.config.training import Weighting
from fedloom.evaluation.direction import lower_is_better
from fedloom.model.tensors import Recycler, Tensors

#: Values that `combine` takes at once on a CPU, so that they stay in its cache.
_CACHED = 1 << 16
#: Values that `add_difference` takes at once. With fewer, the calls cost more than the cache saves.
_FUSED = 1 << 18


@dataclass(frozen=True, slots=True)
class Weight:
    """`size · exp(exponent)`. The two are kept apart, since exp(metric / temperature) overflows."""

    size: float = 0.0
    exponent: float = -math.inf

    def __add__(self, other: "Weight") -> "Weight":
        if not other.size:
            return self
        if not self.size:
            return other
        top = max(self.exponent, other.exponent)
        return Weight(self._at(top) + other._at(top), top)

    def __mul__(self, times: int) -> "Weight":
        return self if times == 1 else Weight(self.size * times, self.exponent)

    def __truediv__(self, whole: "Weight") -> float:
        return self._at(whole.exponent) / whole.size

    def _at(self, exponent: float) -> float:
        return self.size * math.exp(self.exponent - exponent)


def weight_of(weighting: Weighting, examples: int, score: float) -> Weight:
    if weighting.name == "softmax":
        sign = -1 if lower_is_better(weighting.metric or "", weighting.mode) else 1
        return Weight(1.0, sign * score / weighting.temperature)
    return _plain_weight(examples if weighting.name == "examples" else 1)


@lru_cache(4096)
def _plain_weight(size: int) -> Weight:
    return Weight(float(size), 0.0)


def total_weight(weights: Iterable[Weight]) -> Weight:
    counting = [weight for weight in weights if weight.size]
    if any(weight.exponent for weight in counting):
        return sum(counting, Weight())
    # Not `sum`, which from Python 3.12 on rounds otherwise than adding one by one.
    return Weight(reduce(add, [weight.size for weight in counting]), 0.0) if counting else Weight()


def subtree_weight(leaves: Sequence[Weight]) -> Weight:
    """The weights of a subtree's leaves, added in the pairs in which `TreeSum` adds them."""
    while len(leaves) > 1:
        leaves = [total_weight(leaves[at : at + 2]) for at in range(0, len(leaves), 2)]
    return leaves[0]


def combine(upload: Upload, left: Tensor, right: Tensor, share: float, out: Tensor) -> None:
    """Reduce two tensors into `out`, which may be either. In a mean, `right` has this `share`.

    It gives the same bits on any device. `lerp` would not: some processors round between its product and its sum.
    """
    if upload.reduce == "sum":
        torch.add(left, right, out=out)
        return
    if upload.reduce == "max":
        torch.maximum(left, right, out=out)
        return
    # It starts from the nearer end, as `lerp` does, or a value that hardly counts could round the other away.
    start = left if share < 0.5 else right
    factor = share if share < 0.5 else share - 1
    if out.is_cpu and out.dtype in (torch.float32, torch.float64):
        _interpolate_in_cache(start.numpy(), left.numpy(), right.numpy(), factor, out.numpy())
    else:
        torch.add(start, torch.sub(right, left).mul_(torch.tensor(factor, dtype=out.dtype)), out=out)


def _interpolate_in_cache(
    start: np.ndarray, left: np.ndarray, right: np.ndarray, factor: float, out: np.ndarray
) -> None:
    """`start + (right - left) * factor`, slice by slice. It takes hundreds of calls, and numpy's cost less."""
    rounded_factor = out.dtype.type(factor)
    scratch = np.empty(min(len(out), _CACHED), out.dtype)
    with np.errstate(all="ignore"):  # like torch, say nothing of an overflow
        for at in range(0, len(out), _CACHED):
            place = slice(at, at + _CACHED)
            target = out[place]
            step = np.subtract(right[place], left[place], out=scratch[: len(target)])
            step *= rounded_factor
            np.add(start[place], step, out=target)


class RunningMean:
    """Adds clients in their order, in one pass each."""

    def __init__(self, uploads: Mapping[str, Upload], memory: Recycler, on_any_device: bool = False) -> None:
        """With `on_any_device`, it takes longer, but a worker and the master get the same bits."""
        self.tensors: Tensors = {}
        self._uploads = uploads
        self._memory = memory
        self._on_any_device = on_any_device
        self._weight = Weight()

    def add(self, tensors: Mapping[str, Tensor], weight: Weight) -> None:
        self._weight += weight
        for name, tensor in tensors.items():
            mean = self.tensors.get(name)
            if mean is None:
                self.tensors[name] = self._memory.empty(name, tensor.shape, tensor.dtype, tensor.device).copy_(tensor)
            elif self._uploads[name].reduce == "mean" and not self._on_any_device:
                mean.lerp_(tensor, weight / self._weight)
            else:
                combine(self._uploads[name], mean, tensor, weight / self._weight, out=mean)

    def add_difference(self, name: str, start: Tensor, end: Tensor, weight: Weight) -> None:
        """Add `start - end` to the mean, and set `end` to `start`. Each slice is read from memory once."""
        self._weight += weight
        is_first = name not in self.tensors
        if is_first:
            self.tensors[name] = self._memory.empty(name, start.shape, start.dtype, start.device)
        slices: Iterable[tuple[Tensor, Tensor, Tensor]] = [(self.tensors[name], start, end)]
        if len(start) > _FUSED:
            slices = zip(self.tensors[name].split(_FUSED), start.split(_FUSED), end.split(_FUSED), strict=True)
        for mean, old, new in slices:
            if is_first:
                torch.sub(old, new, out=mean)
            else:
                mean.lerp_(torch.sub(old, new, out=new), weight / self._weight)
            new.copy_(old)


@dataclass
class Update:
    """The reduced uploads of one client or of any sum of clients, with their weight."""

    staged: Staged
    weight: Weight
    #: How often the algorithm's `select` has named its client. The weight includes that.
    repeats: int = 1
    #: Its client, if the master must see each client's own update.
    client: str = ""

    @property
    def tensors(self) -> Tensors:
        return self.staged.tensors()

    def without(self, names: Iterable[str]) -> "Update":
        """The other tensors, for as long as this update lasts."""
        dropped = set(names)
        rest = {name: tensor for name, tensor in self.tensors.items() if name not in dropped}
        return Update(Staged.borrow(rest), self.weight, self.repeats, self.client)


class ChunkedSum(NamedTuple):
    """A sum of which one tensor is made chunk by chunk, as it is read."""

    chunks: Iterator[tuple[slice, Tensor]]
    others: Tensors


class TreeSum:
    """Adds two subtrees as soon as both are there. They may come in any order, and in any size."""

    def __init__(self, uploads: Mapping[str, Upload], leaves: Iterable[int], staging: Staging) -> None:
        self._uploads = uploads
        self._staging = staging
        self._leaves = sorted(leaves)
        self._root = Subtree(0, width_for(max(self._leaves, default=0) + 1))
        #: The subtrees that wait for their siblings. None stands for one in which no client counts.
        self._waiting: dict[Subtree, Update | None] = {}
        #: Whether the last addition is left to `finish` or `finish_in_chunks`, and the two halves that await it.
        self.keeps_halves = False
        self._halves: list[Update] = []

    def add(self, subtree: Subtree, update: Update | None) -> None:
        """Takes over the update's tensors, or copies them if they are borrowed."""
        while subtree != self._root:
            sibling = subtree.sibling
            if sibling in self._waiting:
                other = self._waiting.pop(sibling)
                left, right = (other, update) if sibling < subtree else (update, other)
                if self.keeps_halves and subtree.parent == self._root and left and right and not _borrowed(left, right):
                    self._halves = [left, right]
                    return
                update = self._combine(left, right)
            elif sibling.has_any(self._leaves):
                break
            subtree = subtree.parent
        if update and update.staged.borrowed:
            update = Update(self._staging.copy(update.tensors), update.weight)
        self._waiting[subtree] = update

    def finish(self) -> Tensors:
        """The sum. Leaves that never came are left out. It is empty if no client counts."""
        self._leave_out_missing()
        if self._halves:
            self._waiting[self._root] = self._combine(*self._halves)
            self._halves = []
        root = self._waiting.get(self._root)
        tensors = root.tensors if root else {}
        self.release()
        return tensors

    def finish_in_chunks(self, streamed: str) -> ChunkedSum:
        """As `finish`, if some client counts. Any one thread may read the chunks, and must read them all."""
        self._leave_out_missing()
        parts = self._halves or [update for update in self._waiting.values() if update]
        self._halves = []
        self._waiting.clear()
        first = parts[0].staged

        def read(name: str, place: slice) -> Tensor:
            return self._combined(parts[0], parts[1], name, place) if len(parts) == 2 else first.read(name, place)

        def chunks() -> Iterator[tuple[slice, Tensor]]:
            try:
                yield from ((place, read(name, place)) for name, place in first.chunks() if name == streamed)
            finally:
                for part in parts:
                    part.staged.release()

        others = {name: read(name, slice(0, spec.shape[0])) for name, spec in first.specs.items() if name != streamed}
        return ChunkedSum(chunks(), others)

    def make_room(self) -> None:
        """If the sums that wait for their siblings leave no memory for another upload, move the oldest to disk."""
        held = [update.staged for update in self._waiting.values() if update and update.staged.in_memory]
        if held and len(held) >= self._staging.room_for(held[0].size):
            held[0].move_to_disk()

    def release(self) -> None:
        for update in (*self._waiting.values(), *self._halves):
            if update:
                update.staged.release()
        self._waiting.clear()
        self._halves = []

    def _leave_out_missing(self) -> None:
        while self._waiting and self._root not in self._waiting:
            narrowest = min(self._waiting, key=lambda subtree: subtree.width)
            self.add(narrowest.sibling, None)

    def _combine(self, left: Update | None, right: Update | None) -> Update | None:
        if left is None or right is None:
            return left or right
        target, spent = _target_first(left, right)
        for name, place in target.chunks():
            out = self._combined(left, right, name, place)
            if not target.in_memory:
                target.write(name, place, out)
        spent.release()
        return Update(target, left.weight + right.weight)

    def _combined(self, left: Update, right: Update, name: str, place: slice) -> Tensor:
        """One chunk of their sum. It takes the place of the target's own, if that is in memory."""
        share = right.weight / (left.weight + right.weight)
        target, spent = _target_first(left, right)
        out = target.read(name, place)
        other = spent.read(name, place)
        if other.device != out.device:
            other = other.to(out.device)
        if target is left.staged:
            combine(self._uploads[name], out, other, share, out)
        else:
            combine(self._uploads[name], other, out, share, out)
        return out


def _borrowed(*updates: Update) -> bool:
    return any(update.staged.borrowed for update in updates)


def _target_first(left: Update, right: Update) -> list[Staged]:
    """A sum grows in the place of one of its two terms, in memory if that is possible."""
    return sorted((left.staged, right.staged), key=lambda staged: (staged.borrowed, not staged.in_memory))
