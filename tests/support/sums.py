"""Sums with no network: a reducer's round, and one attempt at a secure sum."""

from types import SimpleNamespace

import fedloom
from fedloom.aggregation.reducer import GroupSum, RunAccess
from fedloom.aggregation.work import Request, Result, Work
from fedloom.algorithm import ClientResult
from fedloom.config.job import Job
from fedloom.model.tensors import Recycler
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.secure.server import SecAggServer
from fedloom.site import Site


def reduced(folder, rows, repeats=None, **keys):
    """Take each client's row of each of these tensors through a job's transforms and its reducer."""
    algorithm = fedloom.Algorithm()
    algorithm.uploads = lambda: {
        name: fedloom.Upload(matrix.shape[1], "max" if name == "counters" else "mean", matrix.dtype)
        for name, matrix in rows.items()
    }
    plan = Plan(Job(task="any", rounds=1, **keys), algorithm, None)
    plan.reducer.open(RunAccess("run", folder, folder, 0, {}))
    site = Site("", [], {})
    repeats = repeats or [1] * len(rows["parameters"])
    work = [Work(pb.Work.TRAIN, 1, site, clients=[str(at)], repeats=times) for at, times in enumerate(repeats)]

    def collect(request, count, early=None):
        for at, piece in enumerate(request.work):
            group = GroupSum(plan.format, 1, 1, Recycler())
            group.add(ClientResult(str(at), at + 1, 1), {name: matrix[at] for name, matrix in rows.items()}, {})
            message = pb.Result(clients=[pb.ClientReport(client=str(at), examples=at + 1)])
            result = Result(piece, message=message, upload=plan.reducer.staging.copy(group.encode()))
            assert count(result)
            result.release()
        return []

    total = plan.reducer.collect(1, [Request(work)], SimpleNamespace(collect=collect))
    updates = plan.reducer.updates(total, SimpleNamespace(round=1, state={}, log={}))
    return updates and updates.tensors


def open_sum(terms, ask):
    """`ask(step, take)` has each member answer the step, and calls `take` with the answer and the upload."""
    server = SecAggServer(terms)
    for _ in range(3):
        ask(server.next_step(), server.receive)
    return server.unmask()
