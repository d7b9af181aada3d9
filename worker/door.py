"""A site's one door. All that depends on its data passes `Door.release`, and leaves only as the job has declared it.

The door copies what may leave into a new message. So a field that it does not know stays at the site.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fedloom.errors import UnskippableError
from fedloom.evaluation.metrics import Totals
from fedloom.model.tensors import Tensors
from fedloom.privacy.releases import Declaration, Declarations, Kind, Subject
from fedloom.protos import control_pb2 as pb
from fedloom.worker.rules import SiteRule
from fedloom.worker.work import WorkOutput

SUBJECTS = {
    pb.Work.TRAIN: Subject.UPDATE,
    pb.Work.COUNT: Subject.SIZES,
    pb.Work.VALIDATION: Subject.VALIDATION,
    pb.Work.PERSONAL: Subject.PERSONAL,
    pb.Work.PERSONAL_TEST: Subject.PERSONAL_TEST,
    pb.Work.HOLDOUT: Subject.HOLDOUT,
    pb.Work.TEST: Subject.TEST,
    pb.Work.TESTS: Subject.TEST,
    pb.Work.STATS: Subject.STATISTICS,
}

#: The fields of a client's report that may leave.
_REPORTED = {"client", "outcome", "examples", "steps", "score", "metrics", "error", "model"}

#: Keeps an output for the secure sums that follow, and gives the result that says so. That tells nothing of the data.
Mask = Callable[[WorkOutput], pb.Result]


class Released(NamedTuple):
    """What may go to the master."""

    result: pb.Result
    totals: Totals
    upload: Tensors


class Door:
    def __init__(self, declarations: Declarations, rules: Sequence[SiteRule] = ()) -> None:
        self._declarations = declarations
        self._rules = rules

    def masks(self, subject: Subject) -> bool:
        return subject in self._declarations and Kind.MASKED in self._declarations[subject].kind

    @property
    def tells_progress(self) -> bool:
        """Whether the master may hear a client's loss within a round. Two reports would give one batch's loss."""
        training = self._declarations.get(Subject.TRAINING)
        is_plain = training is not None and training.kind is Kind.PLAIN
        return is_plain and not any(rule.keeps_progress for rule in self._rules)

    def release(
        self, work: pb.Work, output: WorkOutput, mask: Mask | None = None, subject: Subject | None = None
    ) -> Released:
        """Check, charge and audit one release. It is the work's answer, unless it has a `subject` of its own."""
        declared = self._declaration(subject or SUBJECTS[work.kind])
        if subject is None:
            for rule in self._rules:
                output = rule.release(work, output)
        if Kind.NOISY in declared.kind and not output.noisy:
            raise UnskippableError(f"the job declares noise for the site's {declared.subject}, and none was paid for")

        leaving = [declared]
        if declared.subject is Subject.UPDATE and Subject.TRAINING in self._declarations:
            leaving.append(self._declarations[Subject.TRAINING])
        elif declared.subject is Subject.UPDATE:
            output = _without_metrics(output)

        if Kind.MASKED not in declared.kind:
            released = _unmasked(output)
        elif mask:
            released = Released(mask(output), Totals(), {})
        else:
            raise UnskippableError(f"the job declares masks for the site's {declared.subject}, and the site has none")
        for rule in self._rules:
            rule.audit(work, leaving)
        return released

    def _declaration(self, subject: Subject) -> Declaration:
        if subject not in self._declarations:
            raise UnskippableError(f"the master asks for the site's {subject}, and the job declares no such release")
        return self._declarations[subject]


def _without_metrics(output: WorkOutput) -> WorkOutput:
    output.result.counts.clear()
    for report in output.result.clients:
        report.metrics.clear()
        report.score = 0
    return output._replace(totals=Totals())


def _unmasked(output: WorkOutput) -> Released:
    given = output.result
    result = pb.Result(
        counts=given.counts, figures=given.figures, epsilon=given.epsilon, budget_spent=given.budget_spent
    )
    result.clients.extend(given.clients)  # it copies them, in a tenth of the time that field by field takes
    for field in pb.ClientReport.DESCRIPTOR.fields:
        if field.name not in _REPORTED:
            for report in result.clients:
                report.ClearField(field.name)
    return Released(result, output.totals, output.upload)
