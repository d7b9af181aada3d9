"""`fedloom stats` under secure aggregation. Each call of a site brings its last answer, and takes the next step."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
from pydantic import BaseModel, ConfigDict

from fedloom.errors import FedloomError
from fedloom.federation.coordinator import Federation
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.stats import StatsGate, keep
from fedloom.secure.client import Input, SecAggClient
from fedloom.secure.figures import Unmasked, pack
from fedloom.secure.masks import digest
from fedloom.secure.messages import MIN_SITES, Answer, Member, Slot, Step, Terms
from fedloom.secure.server import MAX_ATTEMPTS, InputLost, SecAggServer
from fedloom.stats.rows import Outline
from fedloom.stats.secure import HISTOGRAMS, STATISTICS, histograms, pooled, statistics
from fedloom.stats.sums import Sums
from fedloom.system.text import some_of

#: The master holds a call so long when it has no step to give.
_POLL_SECONDS, _WATCH_SECONDS, _REMIND_SECONDS = 10.0, 0.1, 30.0
_DONE = b"done"

log = logging.getLogger("fedloom")


class _Call(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    member: Member
    #: The hash of the step that it answers.
    to: str = ""
    answer: Answer = Answer()
    upload: bytes = b""


def take_part(
    job: SiteJob, party: SecAggClient, data: str, sums: Sums, outline: Outline, send: Callable[[bytes], bytes]
) -> None:
    """At a site, until the master has all that it needs."""
    receipt = keep(job, sums)
    encoders = {
        STATISTICS: lambda terms: pack(terms, statistics(sums, outline)),
        HISTOGRAMS: lambda terms: pack(terms, histograms(sums, outline, terms)),
    }
    call = _Call(member=party.hold(Input(job.id, 0, (), data, b"", job.id.encode(), [receipt.encode()], encoders)))
    while True:
        try:
            step = send(job.id.encode() + call.model_dump_json().encode())
        except FedloomError as error:
            log.error("%s", error)  # the master's doing, or the network's
            return
        if step == _DONE:
            break
        if step:
            answer, words = party.answer(step)
            upload = b"" if words is None else words.tobytes()
            if upload:
                job.audit.note("upload", kind="sum", bytes=len(upload), sha256=hashlib.sha256(upload).hexdigest())
            call = _Call(member=call.member, to=digest([step]).hex(), answer=answer, upload=upload)
    job.record_failure(None)
    job.runs.finish(job.run, receipt)
    log.info("the master has a sum over the sites, to which this one has added %s", job.stats)


class SecureStatsGate(StatsGate):
    def __init__(self, federation: Federation, offer: Offer, outline: Outline) -> None:
        super().__init__(federation, offer, outline)
        self._changed, self._step = threading.Condition(), b""
        #: The sites that the step is for, each with its answer once it has one.
        self._calls: dict[str, _Call | None] = {}
        self._told_done: set[str] = set()

    def _take(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        (name, _), job, call = self.identify(context), self._offer.id.encode(), None
        with suppress(ValueError):
            call = _Call.model_validate_json(request.removeprefix(job))
        if not (request.startswith(job) and call):
            self.reject(context, f"the statistics of the site {name} are not those of the job on offer")
        with self._changed:
            if name not in self._answers:
                log.info("the site %s is ready to add its statistics", name)
            self._answers[name] = call.member
            if name in self._calls and call.to == digest([self._step]).hex() and not self._calls[name]:
                self._calls[name] = call
                if call.upload:
                    audit = self._federation.audit.about(job=self._offer.id, site=name)
                    audit.note(
                        "upload", kind="sum", bytes=len(call.upload), sha256=hashlib.sha256(call.upload).hexdigest()
                    )
                self._changed.notify_all()
            since = time.monotonic()
            while self._step != _DONE and self._calls.get(name, call):
                if time.monotonic() - since > _POLL_SECONDS or not context.is_active():
                    return b""
                self._changed.wait(_WATCH_SECONDS)
            if self._step == _DONE:
                self._told_done.add(name)
                self._changed.notify_all()
            return self._step

    def figures(self, answers: dict[str, Any]) -> dict[str, Any]:
        if len(names := list(answers)) < MIN_SITES:
            raise FedloomError(f"a secure sum needs {MIN_SITES} sites, and only {some_of(names)} can give statistics")

        def ask(step: Step, take: Callable[[Answer, np.ndarray | None], None], words: int) -> None:
            for call in self._exchange(step.pack(), names):
                take(call.answer, np.frombuffer(call.upload, np.uint32) if len(call.upload) == 4 * words else None)

        def open(purpose: str, slots: Mapping[str, Slot], bins: dict[str, list[float]]) -> Unmasked:
            members = [self._answers[name] for name in names]
            terms = Terms(
                run=self._offer.id, round=0, purpose=purpose, members=members, slots=dict(slots), settled=bins
            )
            server = SecAggServer(terms)
            for _ in range(3):
                ask(server.next_step(), server.receive, terms.head)
            return server.unmask()

        for _ in range(MAX_ATTEMPTS):
            with suppress(InputLost):
                figures = {"pooled": pooled(self._outline, open), "sites": {}, "summed_sites": names}
                with self._changed:
                    self._step = _DONE
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._told_done.issuperset(names), _POLL_SECONDS)
                return figures
        raise FedloomError(f"a site was lost in each of {MAX_ATTEMPTS} attempts at a secure sum. See the sites' logs.")

    def _exchange(self, step: bytes, names: Sequence[str]) -> list[_Call]:
        """A site that falls silent is waited for, since the others will open this sum with no other set of sites."""
        with self._changed:
            self._step, self._calls, waited = step, dict.fromkeys(names), 0
            self._changed.notify_all()
            while awaited := [name for name, call in self._calls.items() if not call]:
                self._reports.read_members()
                states = self._reports.of_members()
                # The sites refuse one by one, and each operator must hear of it before the master goes.
                reasons = {name: states[name].reason if name in states else "it was removed" for name in awaited}
                if all(reasons.values()):
                    raise FedloomError(f"the sum needs the site {awaited[0]}, but {reasons[awaited[0]]}")
                waited += not self._changed.wait(_WATCH_SECONDS)
                if waited * _WATCH_SECONDS >= _REMIND_SECONDS:
                    log.warning("the secure sum is waiting for %s", some_of(awaited))
                    waited = 0
            return [call for call in self._calls.values() if call]
