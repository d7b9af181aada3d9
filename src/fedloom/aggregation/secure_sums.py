"""Secure sums through lost sites and restarts of the master.

A site that is lost before the unmasking costs at most one attempt. But a site unmasks a sum on one model with only one
set of sites, since the difference of two such sums would show single sites. So the set is on disk before the unmasking
begins, and that sum is finished, by this master or the next. Under `round.min_sites`, any so many of its sites can
finish it. Otherwise it waits for them all.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from fedloom.aggregation.reducer import RunAccess
from fedloom.aggregation.secure_records import StoredResult, SumRecord, SumRecords
from fedloom.aggregation.work import Asker, Request, Result, Sum, Work
from fedloom.algorithm import Upload
from fedloom.errors import FedloomError
from fedloom.protos import control_pb2 as pb
from fedloom.secure.figures import Unmasked
from fedloom.secure.messages import DELTA, MASKED, SCALE, Answer, Slot, Step, Terms
from fedloom.secure.server import MAX_ATTEMPTS, InputLost, SecAggServer
from fedloom.secure.threshold import ThresholdServer
from fedloom.secure.totals import all_slots
from fedloom.system.fault_points import fault_point
from fedloom.system.text import some_of
from fedloom.transport.channel import Faulty

Found = TypeVar("Found")
#: Takes a member's place, its answer, and its upload if it has sent one.
_Receiver = Callable[[int, Answer, np.ndarray | None], None]

log = logging.getLogger("fedloom")


def answer_in(message: pb.Result) -> Answer:
    try:
        return Answer.model_validate_json(message.answer or "{}")
    except ValueError:
        raise Faulty("its answer in a secure sum makes no sense") from None


def _name_of(work: Work) -> str:
    """What the record calls the site that does this work. In a rehearsal, one site stands for several."""
    return f"{work.site.digest}/{work.shard}" if work.shard else work.site.digest


class _TooFewSites(Exception):
    """Fewer sites have something to add than a sum needs."""


class _Demands(NamedTuple):
    """On one attempt."""

    #: The fewest sites that the sum may have.
    sites: int
    #: Whether no site may be left out, since the attempt repeats a sum whose unmasking has begun.
    everyone: bool
    before_uploads: Callable[[], None]


class SecureSums:
    """Each site does one piece of a round's work, and holds what that gave. Sums over those can then be unmasked."""

    def __init__(
        self, run: RunAccess, round: int, request: Request, sites: Asker, min_sites: int, with_shares: bool
    ) -> None:
        """A sum has at least `min_sites`. `with_shares`, any so many of its sites can finish it."""
        self._run = run
        self._round = round
        self._request = request
        self._sites = sites
        self._min_sites = min_sites
        self._with_shares = with_shares
        self._records = SumRecords(run)
        self._work = {_name_of(work): work for work in request.work}
        self._results: dict[str, Result] = {}
        self._answers: dict[str, Answer] = {}
        #: The sites of a sum that was read from disk. They count, even if they are missing now.
        self._recalled: Sequence[str] = ()
        #: Whether a sum was opened without some site, which can then be in no further one here.
        self._has_shut_out = False
        #: After a shortfall: whether an earlier sum is to blame for it, so that the next round may well do better.
        self.fell_short_midway = False

    @property
    def members(self) -> list[Work]:
        """The work of the sites that have something to add."""
        return [work for name, work in self._work.items() if name in self._answers and self._answers[name].member]

    def total(self) -> Sum:
        """What the sites have said in the open: their clients' outcomes and states, and the bytes of all steps."""
        total = Sum()
        for name, work in self._work.items():
            if name in self._results:
                total.results.append(self._results[name])
                total.states |= self._results[name].states
            elif name not in self._recalled:
                total.missing.append(work)
        return total

    def run(self, sums: Callable[[], Found], started: Sequence[Request] = ()) -> Found | None:
        """Have the work done, and call `sums`, which calls `unmask`. None if too few sites have something to add.

        If a schedule has handed the work out already, `started` has its requests.
        """
        requests = started or [self._request]
        try:
            for _ in range(MAX_ATTEMPTS):
                for request in requests:
                    self._have_done(request)
                try:
                    return sums()
                except InputLost:
                    log.warning("round %d: a site was lost in a secure sum, so all do their work again", self._round)
                self._drop(list(self._results))
                requests = [replace(self._request)]
            raise FedloomError(
                f"round {self._round} has lost a site in each of {MAX_ATTEMPTS} attempts at a secure sum. Look for a "
                "worker that runs out of memory, and then run the job again."
            )
        except _TooFewSites:
            return None
        except BaseException:
            self._drop(list(self._results))
            raise

    def unmask(
        self,
        purpose: str,
        slots: Mapping[str, Slot],
        values: int = 0,
        settled: Mapping[str, list[float]] | None = None,
        with_metrics: bool = False,
        before_uploads: Callable[[], None] = lambda: None,
        at_least: int = 0,
    ) -> Unmasked:
        """One sum of what the sites hold. A site that is not in this sum is in no later one.

        `before_uploads` is called in each attempt that gets so far. `at_least` asks for more sites than usual.
        """
        self._recalled = ()
        record = self._recall(purpose)
        if record and (unmasked := self._take_up(record)):
            return unmasked
        if record and self._wait_for(record.counted):
            record = self._recall(purpose)  # their input may have changed
        if record:
            self._keep_only(record.counted)

        needed = max(self._min_sites, at_least)
        while len(self.members) >= needed:
            names = [_name_of(work) for work in self.members]
            metrics = all_slots(self._answers[name].slots for name in names) if with_metrics else {}
            terms = Terms(
                run=self._run.name,
                round=self._round,
                purpose=purpose,
                members=[member for name in names if (member := self._answers[name].member)],
                slots={**metrics, **slots},
                values=values,
                settled=dict(settled or {}),
                min_sites=self._min_sites if self._with_shares else None,
            )
            attempt = self._attempt_with_shares if self._with_shares else self._attempt
            new = SumRecord(terms=terms, sites=names)
            if unmasked := attempt(new, _Demands(needed, record is not None, before_uploads)):
                self._close(new)
                return unmasked
        self.fell_short_midway = self._has_shut_out or needed > self._min_sites
        raise _TooFewSites

    def _close(self, record: SumRecord) -> None:
        self._keep_only(record.counted)
        self._has_shut_out = bool(self._work.keys() - {*record.counted, *self._results})

    # One attempt. It gives None if it has left out a site. Nothing is unmasked then, so the next may go without.

    def _attempt(self, record: SumRecord, demands: _Demands) -> Unmasked | None:
        server = SecAggServer(record.terms)

        def ask(timeout: float | None) -> list[str]:
            steps = dict.fromkeys(range(len(record.sites)), server.next_step())
            return self._ask(record, steps, lambda _, *answer: server.receive(*answer), Request([], timeout))

        for step in ("keys", "uploads"):
            if step == "uploads":
                demands.before_uploads()
            if late := ask(None if demands.everyone else self._request.timeout):
                self._drop(late)
                return None
        self._wait_for_checkpoint(record)
        self._records.write(record)
        ask(timeout=None)  # once some seeds are out, no site may be left out
        return self._note_sum(record, server.unmask())

    def _attempt_with_shares(self, record: SumRecord, demands: _Demands) -> Unmasked | None:
        server = ThresholdServer(record.terms)
        # A worker that comes back knows nothing of the attempt, so there is no use in waiting for it.
        limits = Request([]) if demands.everyone else Request([], self._request.timeout, patience=0)
        for step in ("keys", "shares", "uploads", "confirmations"):
            if step == "uploads":
                demands.before_uploads()
            elif step == "confirmations":  # a site then lets go of the shares of the last round's sum
                self._wait_for_checkpoint(record)
            steps = server.next_steps()
            self._ask(record, steps, server.receive, limits)
            lost = [record.sites[place] for place in steps if place not in server.answered]
            if len(server.answered) < (len(steps) if demands.everyone else self._min_sites):
                raise InputLost
            if step != "confirmations":  # by then its upload is in the total, and it counts
                self._drop(lost)
            if not server.goes_on or len(self.members) < demands.sites:
                return None

        record.unmasking = server.unmasking()
        if record.terms.purpose == DELTA:
            record.results = {name: StoredResult.of(self._results[name]) for name in record.counted}
        self._records.write(record, server.total)
        if unmasked := self._finish(record, server.total):
            return unmasked
        raise InputLost

    def _finish(self, record: SumRecord, total: np.ndarray) -> Unmasked | None:
        """Gather shares until there are enough. None if too many sites have lost theirs."""
        unmasking = record.unmasking
        assert unmasking is not None
        holders = [place for place in unmasking.confirmations if record.sites[place] in self._work]
        while lacking := unmasking.lacking(record.terms):
            if len(holders) < lacking:
                return None
            steps = dict.fromkeys(holders, unmasking.step())
            limits = Request([], self._request.timeout, enough_sites=lacking, patience=0)
            late = self._ask(record, steps, lambda place, answer, _: unmasking.receive(place, answer), limits)
            holders = [place for place in holders if record.sites[place] in late]
            if late and unmasking.lacking(record.terms):
                self._warn_of_wait(late)
        return self._note_sum(record, unmasking.unmask(record.terms, total))

    def _wait_for_checkpoint(self, record: SumRecord) -> None:
        """No resume may need the last round's sum, whose sites may be gone by then."""
        if record.terms.purpose == DELTA:
            self._run.wait_for_checkpoint()

    def _note_sum(self, record: SumRecord, unmasked: Unmasked) -> Unmasked:
        if record.terms.purpose != DELTA:
            record.head = unmasked.head.hex()
        if record.head is not None or record.unmasking:
            self._records.write(record)
        return unmasked

    # Asking the sites

    def _ask(self, record: SumRecord, steps: Mapping[int, Step], receive: _Receiver, limits: Request) -> list[str]:
        """Send these members their steps, within the `limits` of an empty request. Gives those that were late."""
        words = record.terms.head + record.terms.values
        places = {self._work_for(step, record.sites[place], words): place for place, step in steps.items()}

        def count(result: Result) -> bool:
            if first := self._results.get(_name_of(result.work)):
                first.bytes_up += result.bytes_up
                first.seconds["upload"] = first.seconds.get("upload", 0) + sum(result.seconds.values())
            upload = result.upload.tensors()[MASKED].numpy().view(np.uint32) if result.upload else None
            receive(places[result.work], answer_in(result.message), upload)
            return True

        late = self._sites.collect(replace(limits, work=list(places)), count)
        fault_point("after a step", step=next(iter(places)).step, round=self._round)
        return [_name_of(work) for work in late]

    def _work_for(self, step: Step, name: str, words: int) -> Work:
        first = self._work[name]
        uploads = {MASKED: Upload(words, dtype=torch.int32)} if step.asks == "uploads" else {}
        return Work(pb.Work.SUM, self._round, first.site, shard=first.shard, step=step.pack(), step_uploads=uploads)

    def _have_done(self, request: Request) -> None:
        def keep(result: Result) -> bool:
            self._keep(replace(result))
            result.states = {}
            return True

        self._sites.collect(request, keep)

    def _wait_for(self, names: Sequence[str]) -> bool:
        """Have those of these sites that are missing do their work, with no time limit. Gives whether any was."""
        absent = [name for name in names if name not in self._results]
        if absent:
            self._warn_of_wait(absent)
            self._have_done(Request([self._work[name] for name in absent]))
        return bool(absent)

    def _warn_of_wait(self, names: Sequence[str]) -> None:
        clients = some_of([client for name in names for client in self._work[name].owners])
        log.warning("round %d must wait for %s, since its sum may have been opened with them", self._round, clients)

    def _keep(self, result: Result) -> None:
        self._results[_name_of(result.work)] = result
        self._answers[_name_of(result.work)] = answer_in(result.message)

    def _keep_only(self, names: Collection[str]) -> None:
        self._drop([name for name in map(_name_of, self.members) if name not in names])

    def _drop(self, names: Sequence[str]) -> None:
        for name in names:
            self._results.pop(name).release()
            del self._answers[name]

    # Sums that an earlier attempt has begun to unmask

    def _recall(self, purpose: str) -> SumRecord | None:
        """The record of this very sum. It is void if one of its sites has left or has changed."""
        record = self._records.read(self._round, purpose)
        if record is None:
            return None if purpose in (SCALE, DELTA) else self._recall_of_same_model(purpose)
        is_complete = self._work.keys() >= set(record.counted)
        holds_for_fewer = purpose == SCALE and record.head is not None
        if all(self._same_inputs(record)) and (is_complete or holds_for_fewer):
            return record
        if record.head is not None and purpose != SCALE and self._round:
            log.warning(
                "round %d was evaluated before, with another result. If the sites refuse, undo any change "
                "under 'eval' until the run has passed that round",
                self._round,
            )
        return None

    def _recall_of_same_model(self, purpose: str) -> SumRecord | None:
        """The last evaluation, if no round has changed the model since. The sites would open it with no others."""
        record = self._records.last_before(self._round, purpose)
        if record is None or record.head is None:
            return None
        same = self._same_inputs(record)
        return record if same and all(same) else None

    def _same_inputs(self, record: SumRecord) -> list[bool]:
        """For each site that has counted and has answered now, whether it holds the same."""
        members = dict(zip(record.sites, record.terms.members, strict=True))
        return [self._answers[name].member == members[name] for name in record.counted if name in self._answers]

    def _take_up(self, record: SumRecord) -> Unmasked | None:
        """The recorded sum, unless all its sites must make it anew."""
        unmasked = None
        if record.head is not None:
            unmasked = Unmasked(record.terms, np.frombuffer(bytes.fromhex(record.head), np.uint32))
        elif (total := self._records.masked_total(record)) is not None:
            unmasked = self._finish(record, total)
        if unmasked is None:
            return None
        for name in record.results.keys() - self._results.keys():
            self._keep(record.results[name].restore(self._work[name], self._run.scratch))
        self._recalled = record.counted
        self._close(record)
        return unmasked
