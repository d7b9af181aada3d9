"""`fedloom stats` at a federation's site: its one reply, within `policy.min_examples`."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedloom.config.protections import Protections
from fedloom.errors import InputError
from fedloom.federation.jobs import SiteJob
from fedloom.federation.new_rows import NewRows
from fedloom.federation.noisy_stats import paid_sums
from fedloom.federation.quiet import for_site
from fedloom.federation.site_analysis import FederationAnalysisSite
from fedloom.federation.stats import Statistics
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.stats.rows import Outline, Rows, joined
from fedloom.stats.secure import encoders
from fedloom.stats.summing import sum_up, sum_up_for_masks
from fedloom.system.files import read_sealed, write_file, write_sealed, writing
from fedloom.worker.analysis import PreparedClients, Reply, SumLabels

_DIGEST_BYTES = 8

log = logging.getLogger("fedloom")


class StatsSite(FederationAnalysisSite):
    """It makes its reply before it joins, so that a refusal leaves out this site alone."""

    _reply: Reply
    _examples: "_ExampleRecord"
    #: The hash of the reply that has left.
    _answered = ""

    def prepare(self, own: Program, welcome: pb.Welcome) -> PreparedClients:
        """No setting of the master counts."""
        with self._reading():
            new_rows = NewRows(self._egress, self._settings)
            statistics = Statistics(by_unit=True)
            program = new_rows.applied_to(for_site(own, self._settings.policy))
            clients = PreparedClients(statistics, program, run=welcome.run)
            self._reply = self._sum_up(own, list(clients.by_id.values()), statistics.outline)
            new_rows.commit(lambda: {client: rows.examples for client, rows in clients.by_id.items()})
        return clients

    def _sum_up(self, own: Program, clients: Sequence[Rows], outline: Outline) -> Reply:
        minimum = self.min_examples
        rows = joined(clients)
        if rows.examples < minimum:
            self._refuse_for(f"the statistics would come from fewer than {minimum} examples")
        self._examples = _ExampleRecord(self._egress.job, rows)
        is_noisy = Protections.of(own.job).noise_at_site is not None
        if not is_noisy and 0 < self._examples.count_changed() < minimum:
            self._refuse_for(
                f"fewer than {minimum} examples have changed since the site's last answer, and the difference of the "
                "two would tell of them"
            )
        if is_noisy:
            sums = paid_sums(own, self._egress, self._settings, rows, len(clients), outline)
        elif self._has_masks:
            sums = sum_up_for_masks(rows, len(clients), outline, minimum)
        else:
            sums = sum_up(rows, len(clients), outline, minimum)
        return Reply(sums.model_dump_json().encode(), encoders(sums, outline), is_noisy=is_noisy)

    def reply(self, clients: PreparedClients, ids: Sequence[str], work: pb.Work) -> Reply:
        """Before anything leaves, record the examples, and keep a copy of the statistics."""
        if work != pb.Work(kind=pb.Work.STATS, announce=work.announce):
            raise self._egress.refuse("approval: the master asks for work that the approved job does not have")
        job = self._egress.job
        digest = hashlib.sha256(self._reply.content)
        if not self._has_masks:  # `PinnedClient` counts what it holds
            self._meter.charge_statistics(digest.digest())
        self._examples.write()
        if digest.hexdigest() != job.received:
            job.runs.open(job.run, digest.hexdigest())  # puts earlier statistics aside
        write_file(job.stats, [self._reply.content])
        self._answered = digest.hexdigest()
        return self._reply

    def labels(self, settings: str, work: pb.Work, reply: Reply) -> SumLabels:
        offer = self._egress.job.id.encode()
        return SumLabels(settings=offer, job=offer, question=b"", content=self._answered.encode())

    def finish(self) -> None:
        """The master has all that it asked for."""
        job = self._egress.job
        if self._answered:
            job.runs.finish(job.run, self._answered)
            log.info("the master has finished. The site's part of its statistics is in %s", job.stats)


class _ExampleRecord:
    """A digest of each example behind the site's last answer, since the difference of two answers tells of the rest."""

    def __init__(self, job: SiteJob, rows: Rows) -> None:
        self._path = job.run.with_name(f"{job.id}.examples.json")
        self._digests = _digests(rows)

    def count_changed(self) -> int:
        """How many examples have come or gone since the last answer, whichever is more. 0 if there has been none."""
        earlier = self._read()
        if earlier is None:
            return 0
        before = _counted(earlier)
        now = _counted(self._digests)
        return max((before - now).total(), (now - before).total())

    def _read(self) -> bytes | None:
        try:
            digests = bytes.fromhex(read_sealed(self._path)["digests"])
            if not digests or len(digests) % _DIGEST_BYTES:
                raise ValueError("it is cut short")
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._path}, the record of the site's last statistics, is damaged. Restore it. If you delete it "
                "instead, the difference between that answer and the next may tell of a few examples."
            ) from None
        return digests

    def write(self) -> None:
        with writing(self._path):
            self._path.parent.mkdir(exist_ok=True)
        write_sealed(self._path, {"digests": self._digests.hex()})


def _digests(rows: Rows) -> bytes:
    """One for each example, of all that the sums can tell of it."""
    known = [part for part in (rows.labels, rows.cells) if part is not None]
    table = np.ascontiguousarray(np.vstack([np.zeros(rows.examples), *known]).T)
    return b"".join(hashlib.blake2b(row, digest_size=_DIGEST_BYTES).digest() for row in map(bytes, table))


def _counted(digests: bytes) -> Counter[int]:
    return Counter(np.frombuffer(digests, f"u{_DIGEST_BYTES}").tolist())
