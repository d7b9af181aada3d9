"""What a worker may say in a result. One that breaks these rules is refused, and another worker gets its work."""

import math
from collections.abc import Mapping, Sequence

import torch

from fedloom.aggregation.formats import mismatch
from fedloom.aggregation.work import Result, Work
from fedloom.model.tensors import payload
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.system.state_files import RECEIPT
from fedloom.transport.channel import Faulty
from fedloom.transport.wire import BUNDLE_BYTES, Spec, read_specs

_MAX_EXAMPLES = 1_000_000_000
_MAX_STEPS = 1 << 40
#: A client's state may be this many times the broadcast, and a little more for small models.
_STATE_FACTOR = 16
_STATE_EXTRA_BYTES = 256 << 20
_OUTCOMES = frozenset(pb.ClientReport.Outcome.values())
_OTHER_CLIENTS = "it answered for other clients than it was given"


def check_state(client: str, specs: Mapping[str, Spec], result: Result, only_a_receipt: bool) -> None:
    work = result.work
    limit = _STATE_FACTOR * work.version.nbytes + _STATE_EXTRA_BYTES
    is_due = work.stateful and work.kind == pb.Work.TRAIN and client not in result.states
    has_its_form = specs == {RECEIPT: Spec(torch.int64, (2,))} if only_a_receipt else payload(specs) <= limit
    if not (is_due and has_its_form):
        raise Faulty(f"it sent a state for {client!r} that was not due, or is over {limit:,} bytes")


def check_bundle(clients: Sequence[str], specs: Mapping[str, Spec], result: Result, only_a_receipt: bool) -> None:
    check_state(clients[0], specs, result, only_a_receipt)
    due = set(result.work.clients) - result.states.keys()
    if len(set(clients) & due) < len(clients) or len(clients) * payload(specs) > BUNDLE_BYTES:
        raise Faulty(f"it sent a bundle of states that were not due, or are over {BUNDLE_BYTES:,} bytes")


def check_results(
    plan: Plan, messages: Sequence[pb.Result], results: Sequence[Result], as_sum: bool
) -> list[dict[str, Spec]]:
    """Check the messages that answer a batch. Gives the tensors that will follow for each."""
    if len(messages) != len(results):
        raise Faulty(_OTHER_CLIENTS)
    trained = [_check_reports(plan, message, result) for message, result in zip(messages, results, strict=True)]
    if as_sum:
        if any(report.outcome == pb.ClientReport.RAISED for message in messages for report in message.clients):
            raise Faulty("it skipped a client, which the job does not allow")
        expected = [plan.uploads(results[0].work.round) if any(trained) else {}] + [{}] * len(messages[1:])
    else:
        expected = [
            plan.reducer.expected_upload(result.work, message, clients)
            for result, message, clients in zip(results, messages, trained, strict=True)
        ]

    uploads = [read_specs(message.tensors) for message in messages]
    for declared, specs in zip(expected, uploads, strict=True):
        if problem := mismatch(declared, specs):
            raise Faulty(f"its update has the wrong size or type: {problem}")
    return uploads


def _check_reports(plan: Plan, message: pb.Result, result: Result) -> int:
    """Gives the number of clients that it has trained."""
    work = result.work
    reported = [report.client for report in message.clients]
    if work.kind in (pb.Work.TRAIN, pb.Work.COUNT) and reported != list(work.clients):
        raise Faulty(_OTHER_CLIENTS)
    if work.kind != pb.Work.TEST and not set(reported) <= set(work.clients):
        raise Faulty("it evaluated a client that it was not given")
    for report in message.clients:
        if work.kind == pb.Work.COUNT and not 0 <= report.examples <= _MAX_EXAMPLES:
            raise Faulty(f"it claims {report.examples} examples for {report.client!r}")
        if report.outcome not in _OUTCOMES:
            raise Faulty(f"it gave the client {report.client!r:.80} an unknown outcome")
    if work.kind != pb.Work.TRAIN:
        return 0

    trained = [report for report in message.clients if report.outcome == pb.ClientReport.DONE]
    if plan.reducer.sees_clients:
        for report in trained:
            _check_weight(report, work, plan.weighting.temperature)
    if not math.isfinite(message.totals.sums.get("loss", 0)):
        raise Faulty("its training loss is not finite")
    if work.stateful and result.states.keys() != {report.client for report in trained}:
        raise Faulty("the states that it sent are not those of the clients that it trained")
    return len(trained)


def _check_weight(report: pb.ClientReport, work: Work, temperature: float) -> None:
    client = report.client
    examples = report.examples
    if not (0 < examples <= _MAX_EXAMPLES and 0 <= report.steps <= _MAX_STEPS):
        raise Faulty(f"it claims {examples} examples and {report.steps} steps for {client!r}")
    announced = work.site.sizes.get(client, -1)  # -1 also stands for one that could not be read
    if announced not in (examples, -1):
        raise Faulty(f"it claims {examples} examples for {client!r}, which was announced with {announced}")
    if not math.isfinite(report.score / temperature):
        raise Faulty(f"it claims a score of {report.score} for {client!r}")
