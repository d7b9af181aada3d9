"""`fedloom stats` in a federation: a site's answer to an approved offer, and the gate that gathers the answers."""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from fedloom.errors import FedloomError, InputError
from fedloom.federation import calls
from fedloom.federation.connections import Connections
from fedloom.federation.coordinator import Federation
from fedloom.federation.egress import EgressFilter
from fedloom.federation.gate import FederationGate
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.polls import PollService
from fedloom.federation.reports import SiteReports
from fedloom.stats.pooling import Pooler, fits
from fedloom.stats.rows import Outline, Rows, joined
from fedloom.stats.summing import sum_up
from fedloom.stats.sums import Sums
from fedloom.system.files import read_sealed, write_file, write_sealed, writing

_WATCH_SECONDS = 0.1
_DIGEST_BYTES = 8

log = logging.getLogger("fedloom")


def sums_of(egress: EgressFilter, clients: Mapping[str, Rows], outline: Outline, minimum: int) -> Sums:
    """At a site. It speaks of all its clients together."""
    job, rows = egress.job, joined(clients.values())
    if rows.examples < minimum:
        raise egress.refuse(f"policy.min_examples: the statistics would come from fewer than {minimum} examples")
    record, digests = job.run.with_name(f"{job.id}.examples.json"), _digests(rows)
    before = _answered_from(record)
    if before is not None and 0 < _changed(before, digests) < minimum:
        raise egress.refuse(
            f"policy.min_examples: fewer than {minimum} examples have changed since the site's last answer, and "
            "the difference of the two would tell of them"
        )
    with writing(record):
        record.parent.mkdir(exist_ok=True)
        write_sealed(record, {"digests": digests.hex()})
    return sum_up(rows, len(clients), outline, minimum)


def _answered_from(record: Path) -> bytes | None:
    """The digests of the examples behind the site's last answer."""
    try:
        digests = bytes.fromhex(read_sealed(record)["digests"])
        if not digests or len(digests) % _DIGEST_BYTES:
            raise ValueError("it is cut short")
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{record}, the record of the site's last statistics, is damaged. Restore it. If you delete it instead, "
            "the difference between that answer and the next may tell of a few examples."
        ) from None
    return digests


def keep(job: SiteJob, sums: Sums) -> str:
    """Store a copy of what the site says, and give its hash."""
    receipt = hashlib.sha256(content := sums.model_dump_json().encode()).hexdigest()
    if receipt != job.received:
        job.runs.open(job.run, receipt)
    write_file(job.stats, [content])
    return receipt


def answer(job: SiteJob, sums: Sums, send: Callable[[bytes], object]) -> None:
    receipt, content = keep(job, sums), sums.model_dump_json().encode()
    job.audit.note("upload", kind="stats", bytes=len(content), sha256=receipt)
    try:
        send(job.id.encode() + content)
    except FedloomError as error:
        log.error("%s", error)  # the master's doing, or the network's
        return
    job.record_failure(None)
    job.runs.finish(job.run, receipt)
    log.info("the master has the statistics that are in %s", job.stats)


def _digests(rows: Rows) -> bytes:
    """One for each example, of all that the sums can tell of it."""
    known = [part for part in (rows.labels, rows.cells) if part is not None]
    table = np.ascontiguousarray(np.vstack([np.zeros(rows.examples), *known]).T)
    return b"".join(hashlib.blake2b(row, digest_size=_DIGEST_BYTES).digest() for row in map(bytes, table))


def _changed(*both: bytes) -> int:
    before, now = (Counter(np.frombuffer(digests, f"u{_DIGEST_BYTES}").tolist()) for digests in both)
    return max((before - now).total(), (now - before).total())


class StatsGate(FederationGate):
    """No master stands behind it."""

    def __init__(self, federation: Federation, offer: Offer, outline: Outline) -> None:
        super().__init__(federation)
        self._offer, self._outline = offer, outline
        self._reports = SiteReports(federation, offer.id)
        #: Each site's sums or, under secure aggregation, its word that it has them ready.
        self._answers: dict[str, Any] = {}
        self._receipts: dict[str, str] = {}

    def services(self) -> list[grpc.GenericRpcHandler]:
        connections = Connections(self._offer.id, self._federation.audit)
        polls = PollService(
            self, self._offer, self._reports, connections, "", lambda name: self._receipts.get(name, "")
        )
        method: grpc.RpcMethodHandler = grpc.unary_unary_rpc_method_handler(self._take)
        return [polls.handler(), grpc.method_handlers_generic_handler(calls.SERVICE, {"Stats": method})]

    def check(self, context: grpc.ServicerContext, call: str) -> None:
        context.abort(grpc.StatusCode.UNAVAILABLE, "no run is here, only `fedloom stats`")

    def _take(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        (name, _), job = self.identify(context), self._offer.id.encode()
        content, sums = request.removeprefix(job), None
        with suppress(ValueError):
            sums = Sums.model_validate_json(content)
        if not (request.startswith(job) and sums and fits(sums, self._outline)):
            self.reject(context, f"the statistics of the site {name} are not those of the job on offer")
        receipt = hashlib.sha256(content).hexdigest()
        audit = self._federation.audit.about(job=self._offer.id, site=name)
        audit.note("upload", kind="stats", bytes=len(content), sha256=receipt)
        log.info("the site %s has answered", name)
        self._answers[name], self._receipts[name] = sums, receipt
        return b""

    def gather(self, enough: int | None, patience: float) -> tuple[dict[str, Any], dict[str, str]]:
        """Wait until each member has answered, refused or failed, or until `enough` have answered and none is at it.

        A site that is silent for `patience` seconds is not at it. Gives the answers, and why each other one is missing.
        """
        self._federation.audit.note("started", job=self._offer.id, kind="stats")
        while True:
            self._reports.read_members()
            states, given = dict(sorted(self._reports.of_members().items())), self._answers.copy()
            answers = {name: given[name] for name in states if name in given}
            reasons = {name: states[name].reason for name in states if name not in given}
            reasons |= {
                name: "its certificate has expired"
                for name in reasons
                if self._reports.members[name].state == "expired"
            }
            awaited = [name for name, reason in reasons.items() if not reason]
            at_it = any(
                states[name].state == "approved" and self._reports.seconds_of_silence(name) < patience
                for name in awaited
            )
            if not awaited or (enough and len(answers) >= enough and not at_it):
                return answers, {name: reason or "it has not answered yet" for name, reason in reasons.items()}
            self._reports.remind(awaited)
            time.sleep(_WATCH_SECONDS)

    def figures(self, answers: dict[str, Any]) -> dict[str, Any]:
        """Of the answers that `gather` has given."""
        pool = Pooler(everyone := list(answers.values()), self._outline)
        sites = {name: pool.figures([sums]) | {"min_examples": sums.min_examples} for name, sums in answers.items()}
        return {"pooled": pool.figures(everyone), "sites": sites}
