"""A site's half of `fedloom stats`: its answer to the work `STATS`, within `policy.min_examples`."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from fedloom.errors import InputError
from fedloom.evaluation.metrics import Totals
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob
from fedloom.federation.pinned import Meter
from fedloom.federation.site_rules import ReleaseAudit
from fedloom.privacy.releases import Subject, declare
from fedloom.protos import control_pb2 as pb
from fedloom.secure.client import Input, SecAggClient
from fedloom.secure.messages import Answer
from fedloom.stats.rows import Outline, Rows, joined
from fedloom.stats.secure import encoders
from fedloom.stats.summing import sum_up, sum_up_for_masks
from fedloom.stats.sums import Sums
from fedloom.system.files import read_sealed, write_file, write_sealed, writing
from fedloom.worker.door import Door, Released
from fedloom.worker.secure import answer_step
from fedloom.worker.work import WorkOutput

_DIGEST_BYTES = 8

log = logging.getLogger("fedloom")


class SiteStats:
    """The statistics of all the site's clients together. Making them refuses data that the policy does not release."""

    def __init__(
        self,
        egress: EgressFilter,
        clients: Mapping[str, Rows],
        outline: Outline,
        minimum: int,
        with_noise: Callable[[Rows, int, Outline], Sums] | None = None,
    ) -> None:
        """`with_noise` pays for noisy sums of the rows of so many clients, and gives those."""
        self._egress = egress
        self._job = egress.job
        self._outline = outline
        self._door = Door(declare(egress.job.offer().job, stats=True), [ReleaseAudit(egress)])
        rows = joined(clients.values())
        if rows.examples < minimum:
            raise egress.refuse(f"policy.min_examples: the statistics would come from fewer than {minimum} examples")
        self._examples = _ExampleRecord(egress.job, rows)
        if not with_noise and 0 < self._examples.count_changed() < minimum:
            raise egress.refuse(
                f"policy.min_examples: fewer than {minimum} examples have changed since the site's last answer, and "
                "the difference of the two would tell of them"
            )
        self._is_noisy = with_noise is not None
        if with_noise:
            self._sums = with_noise(rows, len(clients), outline)
        elif self._door.masks(Subject.STATISTICS):
            self._sums = sum_up_for_masks(rows, len(clients), outline, minimum)
        else:
            self._sums = sum_up(rows, len(clients), outline, minimum)
        self._content = self._sums.model_dump_json().encode()
        self._digest = hashlib.sha256(self._content).hexdigest()
        self._has_answered = False

    def answer_openly(self, work: pb.Work) -> Released:
        Meter(self._egress).charge_statistics(bytes.fromhex(self._digest))
        self._begin_answer(work)
        return self._door.release(work, self._output())

    def _output(self) -> WorkOutput:
        return WorkOutput(pb.Result(figures=self._content), Totals(), {}, noisy=self._is_noisy)

    def answer_under_masks(self, client: SecAggClient, data: str, work: pb.Work) -> Released:
        """The site holds its statistics, and adds them to the sums that follow. `data` says where the data lies."""
        if work.kind == pb.Work.SUM:
            return answer_step(client, work.step)
        self._begin_answer(work)
        held = Input(
            run=self._egress.run,
            round=0,
            cohort=(),
            data=data,
            model=b"",
            settings=self._job.id.encode(),
            content=[self._digest.encode()],
            encoders=encoders(self._sums, self._outline),
            job=self._job.id.encode(),
        )

        def mask(_: WorkOutput) -> pb.Result:
            return pb.Result(answer=Answer(member=client.hold(held)).pack())

        return self._door.release(work, self._output(), mask)

    def _begin_answer(self, work: pb.Work) -> None:
        """Refuse any other work. Before anything leaves, record the examples, and keep a copy of the statistics."""
        if work != pb.Work(kind=pb.Work.STATS, announce=work.announce):
            raise self._egress.refuse("approval: the master asks for work that the approved job does not have")
        job = self._job
        self._examples.write()
        if self._digest != job.received:
            job.runs.open(job.run, self._digest)  # puts earlier statistics aside
        write_file(job.stats, [self._content])
        self._has_answered = True

    def finish(self) -> None:
        """The master has all that it asked for."""
        if self._has_answered:
            self._job.runs.finish(self._job.run, self._digest)
            log.info("the master has finished. The site's part of its statistics is in %s", self._job.stats)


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
