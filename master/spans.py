"""Spans: stretches of a site's groups that have a sum of their own, so that a worker can upload several as one.

The spans follow from the cohort alone. A worker adds up as many of a span's first groups as it is given, and the
master adds the rest by the same arithmetic. So no bit depends on who trained which group.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, pairwise, zip_longest

from fedloom.aggregation.mean import Weight, merge
from fedloom.aggregation.pipeline import Pipeline, RoundSum
from fedloom.algorithm import ClientResult, Server, Updates
from fedloom.master.staging import Staged
from fedloom.master.store.sites import Site
from fedloom.master.work import Result, Work
from fedloom.model.tensors import is_finite

SPANS = 8


def span_sizes(groups: int, spans: int = SPANS) -> list[int]:
    """They shrink evenly down to one group, so that workers end together (Tzen and Ni's trapezoid scheduling)."""
    if groups <= spans or spans <= 1:
        return [1] * groups if groups <= spans else [groups]
    steps = spans * (spans - 1)
    ends = [count + round((groups - spans) * count * (count - 1) / steps) for count in range(spans + 1)]
    return sorted((end - start for start, end in pairwise(ends)), reverse=True)


def in_spans(work: Sequence[Work], pipeline: Pipeline, apart: Collection[str]) -> list[Work]:
    """A round's groups, marked with their spans and in their order. Those of the clients in `apart` stay last."""
    if not (work and pipeline.has_spans(work[0].round)):
        return list(work)
    mergeable = pipeline.workers_merge(work[0].round)
    by_site: dict[Site, list[Work]] = defaultdict(list)
    alone = [group for group in work if group.clients[0] in apart]
    for group in work[: len(work) - len(alone)]:
        by_site[group.site].append(group)
        group.mergeable = mergeable
    sites = [_cut(groups, SPANS * len(groups) // (len(work) - len(alone)) or 1) for groups in by_site.values()]
    return [*chain.from_iterable(chain.from_iterable(zip_longest(*sites, fillvalue=()))), *alone]  # sites take turns


def _cut(groups: list[Work], count: int) -> list[list[Work]]:
    spans = []
    for size in span_sizes(len(groups), count):
        span, groups, name = groups[:size], groups[size:], object() if size > 1 else None
        for place, group in enumerate(span):
            group.span, group.before, group.after = name, place, size - place - 1
        spans.append(span)
    return spans


class SumOfSpans(RoundSum):
    """Takes a round's results in order, and gives each finished span to the aggregator.

    The open span's sum grows in the buffer of its first upload, so the master needs no more memory for it.
    """

    _span: object = None
    _weight = Weight()
    _staged: Staged | None = None

    def count(self, result: Result, clients: list[ClientResult]) -> bool:
        """False, with nothing added, if its values are not finite."""
        work, upload = result.work, result.upload
        if work.span is not self._span:  # a time limit has left out the end of the last one
            self._close()
        if work.span is None:
            return self.add(clients, upload.tensors() if upload else {})
        if upload and not all(is_finite(part) for _, _, part in upload.parts()):
            return False
        weight = self._pipeline.group_weight(clients)
        self._span, self._weight = work.span, self._weight + weight
        self._clients += clients
        if upload and self._staged:
            total = self._staged.tensors()
            for name, place, part in upload.parts():
                merge(self._uploads[name], total[name][place], part, weight / self._weight)
        elif upload:
            upload.keep()
            self._staged, result.upload = upload, None
        if not work.after:
            self._close()
        return True

    def _close(self) -> None:
        if self._staged:
            self._pipeline.aggregator.add(self._staged.tensors(), self._weight)
            self._staged.release()
        self._span, self._weight, self._staged = None, Weight(), None

    def finish(self, server: Server) -> Updates | None:
        self._close()
        return super().finish(server)
