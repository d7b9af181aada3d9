"""Secure sums through lost sites and restarts of the master.

A site that is lost before the unmasking costs one attempt. But a site unmasks a sum on one model with only one set of
sites, since the difference of two such sums would show single sites. So the set is on disk before any seed is asked
for, and every later attempt, of this master or the next, waits for just those sites.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from fedloom.aggregation.reducer import RunAccess
from fedloom.aggregation.work import Asker, Request, Result, Sum, Work
from fedloom.algorithm import Upload
from fedloom.errors import FedloomError
from fedloom.protos import control_pb2 as pb
from fedloom.secure.figures import Unmasked
from fedloom.secure.messages import MASKED, MIN_SITES, Answer, Slot, Step, Terms
from fedloom.secure.server import MAX_ATTEMPTS, InputLost, SecAggServer
from fedloom.secure.totals import all_slots
from fedloom.secure.values import DELTA, SCALE
from fedloom.system.fault_points import fault_point
from fedloom.system.files import read_sealed, write_sealed, writing
from fedloom.system.text import some_of
from fedloom.transport.channel import Faulty

Found = TypeVar("Found")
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


class _Record(NamedTuple):
    terms: Terms
    #: The members' sites.
    sites: list[str]
    #: The sum, once it is unmasked. A round's delta is not here, since a checkpoint follows it at once.
    head: str | None


class SecureSums:
    """Each site does one piece of a request's work, and holds what that gave. Sums over those can then be unmasked."""

    def __init__(self, run: RunAccess, request: Request, sites: Asker) -> None:
        self._run = run
        self._request = request
        self._sites = sites
        self._round = request.work[0].round
        self._folder = run.folder / "privacy" / "sums"
        self._work = {_name_of(work): work for work in request.work}
        self._results: dict[str, Result] = {}
        self._answers: dict[str, Answer] = {}
        #: The sites of a sum that was read from disk. They count, even if they are missing now.
        self._recalled: Sequence[str] = ()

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

    def run(self, sums: Callable[[], Found]) -> Found | None:
        """Have the work done, and call `sums`, which calls `unmask`. None if too few sites have something to add."""
        request = self._request
        try:
            for _ in range(MAX_ATTEMPTS):
                self._have_done(request)
                try:
                    return sums()
                except InputLost:
                    log.warning("round %d: a site was lost in a secure sum, so all do their work again", self._round)
                self._drop(list(self._results))
                request = replace(request)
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
    ) -> Unmasked:
        """One sum of what the sites hold. A site that is not in this sum is in no later one."""
        self._recalled = ()
        path = self._folder / f"{self._round}-{purpose}.json"
        record = self._recall(path)
        if record and record.head is None and self._wait_for(record.sites):
            record = self._recall(path)  # their input may have changed
        if record:
            self._drop([name for name in map(_name_of, self.members) if name not in record.sites])
            if record.head is not None:
                self._recalled = record.sites
                return Unmasked(record.terms, np.frombuffer(bytes.fromhex(record.head), np.uint32))

        while len(self.members) >= MIN_SITES:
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
            )
            timeout = None if record else self._request.timeout
            if unmasked := self._attempt(path, _Record(terms, names, None), timeout):
                return unmasked
        raise _TooFewSites

    def _attempt(self, path: Path, record: _Record, timeout: float | None) -> Unmasked | None:
        """None if the time limit has left out a site. Nothing is unmasked then, so the next attempt may go without."""
        server = SecAggServer(record.terms)
        for _ in ("keys", "uploads"):
            if not self._ask(server, record.sites, timeout):
                return None
        if record.terms.purpose == DELTA:  # no resume may need the last round's sum, whose sites may be gone by then
            self._run.wait_for_checkpoint()
        self._write(path, record)
        self._ask(server, record.sites, timeout=None)  # once some seeds are out, no site may be left out
        unmasked = server.unmask()
        if record.terms.purpose != DELTA:
            self._write(path, record._replace(head=unmasked.head.hex()))
        return unmasked

    def _ask(self, server: SecAggServer, names: Sequence[str], timeout: float | None) -> bool:
        """Take the protocol's next step with these sites. Gives whether all have answered in time."""
        step = server.next_step()

        def count(result: Result) -> bool:
            first = self._results[_name_of(result.work)]
            first.bytes_up += result.bytes_up
            first.seconds["upload"] = first.seconds.get("upload", 0) + sum(result.seconds.values())
            upload = result.upload.tensors()[MASKED].numpy().view(np.uint32) if result.upload else None
            server.receive(answer_in(result.message), upload)
            return True

        work = [self._work_for(step, self._work[name], server.words) for name in names]
        late = self._sites.collect(Request(work, timeout), count)
        self._drop([_name_of(piece) for piece in late])
        if not late:
            fault_point("after a step", step=work[0].step, round=self._round)
        return not late

    def _work_for(self, step: Step, first: Work, words: int) -> Work:
        uploads = {MASKED: Upload(words, dtype=torch.int32)} if step.keys else {}
        return Work(pb.Work.SUM, self._round, first.site, shard=first.shard, step=step.pack(), step_uploads=uploads)

    def _have_done(self, request: Request) -> None:
        def keep(result: Result) -> bool:
            self._results[_name_of(result.work)] = replace(result)
            self._answers[_name_of(result.work)] = answer_in(result.message)
            result.states = {}
            return True

        self._sites.collect(request, keep)

    def _wait_for(self, names: Sequence[str]) -> bool:
        """Have those of these sites that are missing do their work, with no time limit. Gives whether any was."""
        absent = [self._work[name] for name in names if name not in self._results]
        if absent:
            clients = some_of([client for work in absent for client in work.owners])
            log.warning("round %d must wait for %s, since its sum may have been opened with them", self._round, clients)
            self._have_done(Request(absent))
        return bool(absent)

    def _drop(self, names: Sequence[str]) -> None:
        for name in names:
            self._results.pop(name).release()
            del self._answers[name]

    def _recall(self, path: Path) -> _Record | None:
        """The record of an earlier attempt at this very sum. It is void if one of its sites has left or has changed."""
        try:
            stored = read_sealed(path)
        except FileNotFoundError:
            return None
        except ValueError:
            log.warning("%s is damaged, so the sites may refuse to open that sum again", path)
            return None
        record = _Record(Terms.model_validate(stored["terms"]), stored["sites"], stored["head"])
        for name, member in zip(record.sites, record.terms.members, strict=True):
            has_other_input = name in self._answers and self._answers[name].member != member
            if name in self._work and not has_other_input:
                continue
            if record.head is not None and record.terms.purpose != SCALE and self._round:
                log.warning(
                    "round %d was evaluated before, with another result. If the sites refuse, undo any change "
                    "under 'eval' until the run has passed that round",
                    self._round,
                )
            return None
        return record

    def _write(self, path: Path, record: _Record) -> None:
        self._run.check_folder()
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            oldest = min(self._run.checkpointed_rounds(), default=0)
            for old in self._folder.glob("[0-9]*"):
                if int(old.name.partition("-")[0]) < oldest:  # no resume goes back so far
                    old.unlink()
        write_sealed(path, record._asdict() | {"terms": record.terms.model_dump(mode="json")})
