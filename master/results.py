"""What a worker's result must look like before any of its tensors is read."""

import math

from fedloom.algorithms.recipe import Recipe, mismatch
from fedloom.master.work import Assignment
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Faulty
from fedloom.transport.wire import Spec, read_specs

MAX_EXAMPLES = 1_000_000_000
_Report = pb.ClientReport


def check_result(result: pb.Result, assignment: Assignment, recipe: Recipe) -> dict[str, Spec]:
    """Gives the tensors that will follow."""
    reported = [report.client for report in result.clients]
    training = assignment.kind == pb.Work.TRAIN
    if training and reported != list(assignment.clients):
        raise Faulty("it answered for other clients than it was given")
    if assignment.kind == pb.Work.VALIDATION and not set(reported) <= set(assignment.clients):
        raise Faulty("it evaluated a client that it was not given")
    for report in result.clients:
        if report.outcome not in _Report.Outcome.values():
            raise Faulty(f"it gave the client {report.client!r:.80} an unknown outcome")
        if training and report.outcome == _Report.DONE:
            _check_weight(report, assignment, recipe)

    if training and not math.isfinite(result.totals.sums.get("loss", 0)):
        raise Faulty("its training loss is not finite")

    specs = read_specs(result.tensors)
    counting = sum(report.outcome == _Report.DONE for report in result.clients) if training else 0
    if problem := mismatch(recipe.wire(assignment.round, counting), specs):
        raise Faulty(f"its update has the wrong size or type: {problem}")
    return specs


def _check_weight(report: pb.ClientReport, assignment: Assignment, recipe: Recipe) -> None:
    client, examples = report.client, report.examples
    if not (0 < examples <= MAX_EXAMPLES and 0 <= report.steps <= 1 << 40):
        raise Faulty(f"it claims {examples} examples and {report.steps} steps for {client!r}")
    if (announced := assignment.site.sizes.get(client, -1)) not in (examples, -1):  # -1: it could not be read
        raise Faulty(f"it claims {examples} examples for {client!r}, which was announced with {announced}")
    if not math.isfinite(report.score / recipe.weighting.temperature):
        raise Faulty(f"it claims a score of {report.score} for {client!r}")
