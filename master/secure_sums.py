"""Secure sums over the workers' connections: attempts, lost sites, and the record that lets a resume go on safely.

A site opens a sum on one model with one set of sites. So that set is on disk before any seed is asked for, and every
later attempt, of this master or the next, waits for just those sites.
"""

import logging
import queue
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from fedloom.algorithm import Upload
from fedloom.errors import FedloomError
from fedloom.master.dispatcher import Dispatcher
from fedloom.master.store.run import Run
from fedloom.master.work import Request, Result, Work
from fedloom.protos import control_pb2 as pb
from fedloom.secure.figures import Opened
from fedloom.secure.messages import MASKED, MIN_SITES, Answer, Slot, Step, Terms
from fedloom.secure.opener import MAX_ATTEMPTS, Forgotten, open_sum
from fedloom.secure.totals import all_slots
from fedloom.secure.values import DELTA, SCALE
from fedloom.system.fault_points import fault_point
from fedloom.system.files import read_sealed, write_sealed, writing
from fedloom.system.text import some_of

Found = TypeVar("Found")
log = logging.getLogger("fedloom")


class _TooFew(Exception):
    """Fewer sites have something to add than a sum needs."""


class _Late(Exception):
    """`round.timeout` has left out a site. Nothing was opened, so the next attempt may go without it."""


class _Record(NamedTuple):
    terms: Terms
    #: The digests of the members' sites.
    sites: list[str]
    #: The sum, once it is open. A round's delta is not here, since a checkpoint follows it at once.
    head: str | None


class Gathering:
    """The sites that have done one piece of work each, and hold what it gave."""

    def __init__(self, run: Run, dispatcher: Dispatcher, request: Request) -> None:
        self._run, self._dispatcher, self._request = run, dispatcher, request
        self._work = {work.site.digest: work for work in request.work}
        self._round, self._folder = request.work[0].round, run.folder.path / "privacy" / "sums"
        self._results: dict[str, Result] = {}
        #: The sites of a sum that was read from disk. They count, even if they are missing now.
        self.recalled: Sequence[str] = ()

    @property
    def results(self) -> list[Result]:
        """In the order of the work. Each has its clients' outcomes and states, and the bytes of all its steps."""
        return [self._results[site] for site in self._work if site in self._results]

    @property
    def missing(self) -> list[Work]:
        return [work for site, work in self._work.items() if site not in self._results]

    @property
    def members(self) -> list[str]:
        """The sites that have something to add."""
        return [result.work.site.digest for result in self.results if result.answer.member]

    def add_up(self, sums: Callable[[], Found]) -> Found | None:
        """Have the work done, and call `sums`, which calls `open`. None if too few sites have something to add."""
        request = self._request
        if sum(site not in self._dispatcher.gone for site in self._work) < MIN_SITES:
            request.enough = 1 << 62  # those that are gone are worth the whole time limit
        try:
            for _ in range(MAX_ATTEMPTS):
                self._gather(request)
                with suppress(Forgotten):
                    return sums()
                log.warning("round %d: a site was lost in a secure sum, so all do their work again", self._round)
                self._drop(list(self._results))
                request = replace(request, answers=queue.SimpleQueue())
            raise FedloomError(
                f"round {self._round} has lost a site in each of {MAX_ATTEMPTS} attempts at a secure sum. Look for a "
                "worker that runs out of memory, and then run the job again."
            )
        except _TooFew:
            return None
        except BaseException:
            self._drop(list(self._results))
            raise

    def open(self, purpose: str, slots: Mapping[str, Slot], values: int = 0, **settled: list[float]) -> Opened:
        """The sites' metrics are in every sum but the scale's. A site that is not in this sum is in no later one."""
        path = self._folder / f"{self._round}-{purpose}.json"
        if record := self._recall(path):
            self._drop([site for site in self.members if site not in record.sites])
            if record.head is not None:
                self.recalled = record.sites
                return Opened(record.terms, np.frombuffer(bytes.fromhex(record.head), np.uint32))
            if absent := [work for work in self.missing if work.site.digest in record.sites]:
                clients = some_of([client for work in absent for client in work.owners])
                log.warning(
                    "round %d must wait for %s, since its sum may have been opened with them", self._round, clients
                )
                self._gather(Request(absent, obsolete=self._request.obsolete))
                return self.open(purpose, slots, values, **settled)
        while len(sites := self.members) >= MIN_SITES:
            members = [member for site in sites if (member := self._results[site].answer.member)]
            metrics = all_slots(result.answer.slots for result in self.results) if purpose != SCALE else {}
            terms = Terms(
                run=self._run.progress.name,
                round=self._round,
                purpose=purpose,
                members=members,
                slots={**metrics, **slots},
                values=values,
                settled=settled,
            )
            with suppress(_Late):
                return self._attempt(path, _Record(terms, sites, None), None if record else self._request.timeout)
        raise _TooFew

    def _attempt(self, path: Path, record: _Record, timeout: float | None) -> Opened:
        terms = record.terms

        def ask(step: Step, take: Callable[[Answer, np.ndarray | None], None]) -> None:
            def count(result: Result) -> bool:
                first = self._results[result.work.site.digest]
                first.bytes_up += result.bytes_up
                first.seconds["upload"] += sum(result.seconds.values())
                take(result.answer, result.upload.tensors()[MASKED].numpy().view(np.uint32) if result.upload else None)
                return True

            expects = {MASKED: Upload(terms.head + terms.values, dtype=torch.int32)} if step.keys else {}
            first = (self._work[site] for site in record.sites)
            work = [Work(pb.Work.SUM, w.round, w.site, w.version, step=step.pack(), expects=expects) for w in first]
            limit = timeout if step.terms or step.keys else None  # once some seeds are out, no site may be left out
            if late := self._dispatcher.collect(Request(work, limit, obsolete=self._request.obsolete), count):
                self._drop([one.site.digest for one in late])
                raise _Late
            fault_point("after a step", step=step.pack(), round=terms.round)

        def before_opening() -> None:
            if terms.purpose == DELTA:  # no resume may need the last round's opening, whose sites may be gone by then
                self._run.checkpoints.wait()
            self._write(path, record)

        opened = open_sum(terms, ask, before_opening)
        if terms.purpose != DELTA:
            self._write(path, record._replace(head=opened.head.hex()))
        return opened

    def _gather(self, request: Request) -> None:
        def keep(result: Result) -> bool:
            self._results[result.work.site.digest], result.states = replace(result), {}
            return True

        self._dispatcher.collect(request, keep)

    def _drop(self, sites: Sequence[str]) -> None:
        for site in sites:
            self._results.pop(site).release()

    def _recall(self, path: Path) -> _Record | None:
        """Of an earlier attempt at this very sum. A record is void if one of its sites has left, or has other input."""
        try:
            stored = read_sealed(path)
        except FileNotFoundError:
            return None
        except ValueError:
            log.warning("%s is damaged, so the sites may refuse to open that sum again", path)
            return None
        record = _Record(Terms.model_validate(stored["terms"]), stored["sites"], stored["head"])
        for site, member in zip(record.sites, record.terms.members, strict=True):
            if site not in self._work or (site in self._results and self._results[site].answer.member != member):
                if record.head is not None and record.terms.purpose != SCALE and self._round:
                    log.warning(
                        "round %d was evaluated before, with another result. If the sites refuse, undo any change "
                        "under 'eval' until the run has passed that round",
                        self._round,
                    )
                return None
        return record

    def _write(self, path: Path, record: _Record) -> None:
        self._run.folder.check()
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            oldest = min(self._run.checkpoints.rounds, default=0)
            for old in self._folder.glob("[0-9]*"):
                if int(old.name.partition("-")[0]) < oldest:  # no resume goes back so far
                    old.unlink()
        write_sealed(path, record._asdict() | {"terms": record.terms.model_dump(mode="json")})
