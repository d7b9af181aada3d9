"""Carrying out one piece of work: training a group of clients, or evaluating a shard."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

import torch

from fedloom.algorithm import ClientResult
from fedloom.algorithms.group_upload import GroupUpload
from fedloom.errors import FedloomError, InputError, UnskippableError, explain, suggest
from fedloom.evaluation.evaluator import Scores
from fedloom.evaluation.metrics import Totals
from fedloom.model import torch_private
from fedloom.model.seeding import seed_all
from fedloom.model.tensors import Tensors, is_finite
from fedloom.protos import control_pb2 as pb
from fedloom.transport.channel import Disconnected
from fedloom.transport.wire import pack_totals
from fedloom.worker.executors.client import LocalClient, Plan, tolerate_single_values
from fedloom.worker.job import Site

_Report = pb.ClientReport
_POSITION = "position"


class Master(Protocol):
    """What work needs from the connection."""

    def begin(self, client: str) -> Tensors:
        """Say which client comes next, and get its stored state."""

    def store(self, client: str, state: Tensors) -> None: ...

    def stepped(self, client: LocalClient) -> None: ...


def _failure(error: Exception, doing: str, size_key: str) -> FedloomError:
    if torch_private.is_out_of_memory(error):
        return FedloomError(
            f"{doing} ran out of memory. Lower {size_key} (client.accumulate keeps a training step's size), "
            "set client.autocast: bf16, or put fewer workers on the device."
        )
    if isinstance(error, FedloomError):
        return type(error)(f"{doing}: {error}")
    return explain(error, doing)


@contextlib.contextmanager
def _guarded(site: Site, report: pb.ClientReport, doing: str, size_key: str, may_skip: bool = True) -> Iterator[None]:
    """An error ends the run, or with `round.on_error: skip` only leaves the client out."""
    try:
        yield
    except Disconnected:
        raise
    except Exception as error:
        failure = _failure(error, doing, size_key)
        if not (may_skip and site.job.round.on_error == "skip") or isinstance(error, UnskippableError):
            raise failure from error
        report.outcome, report.error = _Report.RAISED, str(failure)[-4000:].encode(errors="replace").decode()


def carry_out(site: Site, work: pb.Work, master: Master) -> tuple[pb.Result, Tensors]:
    with site.working(work, master) as master:
        return (_train_group if work.kind == pb.Work.TRAIN else _evaluate)(site, work, master)


def _train_group(site: Site, work: pb.Work, master: Master) -> tuple[pb.Result, Tensors]:
    result, totals, counts = pb.Result(), Totals(), Counter[str]()
    group = site.recipe.group(work.round, len(work.clients))
    for client in work.clients:
        stored = master.begin(client) if work.announce else {}
        report = result.clients.add(client=client)
        tally = None
        with _guarded(site, report, f"the client {client!r} in round {work.round}", "client.batch_size"):
            tally = _train_client(site, work.round, report, stored, master, group)
        if tally is not None:
            totals.add(tally[0])
            counts.update(tally[1])
    result.totals.CopyFrom(pack_totals(totals))
    result.counts.update(counts)
    return result, group.tensors()


def _train_client(
    site: Site, round: int, report: pb.ClientReport, stored: Tensors, master: Master, group: GroupUpload
) -> tuple[Totals, Counter[str]] | None:
    """Gives the client's metrics and counted events, if it counts."""
    data = site.data(report.client)
    if not (examples := len(data)):  # type: ignore[arg-type]
        report.outcome = _Report.EMPTY
        return None
    plan = Plan(site.job, round, report.client, examples, int(stored.get(_POSITION, 0)))
    client = site.client_type(site, report.client, round, data, plan, master.stepped)
    seed_all(plan.seed, site.model.device)
    site.load_global()
    site.train_mode()
    with tolerate_single_values(site.model.module) if plan.has_single() else contextlib.nullcontext():
        upload, state = site.recipe.train(client, stored)
    if site.job.client.steps:
        state[_POSITION] = torch.tensor(plan.end)

    score = _score(site, client.id) if site.recipe.weighting.metric else 0.0
    totals = client.totals()
    finite = math.isfinite(score / site.recipe.weighting.temperature) and math.isfinite(totals.sums.get("loss", 0))
    if not (finite and all(map(is_finite, (*upload.values(), *state.values())))):
        report.outcome = _Report.NOT_FINITE
        return None
    report.examples, report.steps, report.score = examples, client.steps, score
    # A summed metric, such as AUC, may have no value on one client, so it is computed only when asked for.
    wanted = site.metrics if site.job.eval.per_client else {name: None for name in totals.sums if name != "loss"}
    report.metrics.update(totals.values(wanted))
    if site.recipe.keeps_client_state:
        master.store(client.id, state)
    group.add(ClientResult(client.id, examples, client.steps, score=score), upload)
    return totals, client.counts


def _score(site: Site, client: str) -> float:
    """The weighting metric of the model that the client just trained, on its own validation data."""
    metric = site.recipe.weighting.metric
    if metric not in ("loss", *site.metrics):
        hint = suggest(metric, ["loss", *site.metrics])
        raise InputError(f"server.weighting.metric: the task has no metric '{metric}'. {hint}")
    values = site.evaluator.validate(client, site.key(client)).totals.values(site.metrics)
    if not values:
        raise InputError("softmax weighting needs validation data for every client. Define validation_data().")
    return values[metric]


def _evaluate(site: Site, work: pb.Work, master: Master) -> tuple[pb.Result, Tensors]:
    result, scores = pb.Result(), Scores()
    if work.kind == pb.Work.TEST:
        with _guarded(site, _Report(), f"testing round {work.round}", "eval.batch_size", may_skip=False):
            site.load_global()
            scores = site.evaluator.test(work.shard)
    for client in work.clients:
        if work.announce:
            master.begin(client)
        report = _Report(client=client)
        with _guarded(site, report, f"validating the client {client!r} in round {work.round}", "eval.batch_size"):
            site.load_global()
            scores.add(site.evaluator.validate(client, site.key(client)))
        if report.outcome == _Report.RAISED:
            result.clients.append(report)
    for client, values in scores.by_client.items():
        result.clients.add(client=client, metrics=values)
    result.totals.CopyFrom(pack_totals(scores.totals))
    return result, {}
