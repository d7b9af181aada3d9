"""`fedloom run --check`: a step and an evaluation by a worker's own code, and the sizes that a run would have."""

import json
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from fedloom.algorithm import check_load, message_for
from fedloom.dpsgd.spending import DpSgd
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.launch.check_analysis import check_analysis
from fedloom.launch.check_scoring import NoMaster, check_scoring
from fedloom.launch.check_traffic import describe_round
from fedloom.launch.load import load_program
from fedloom.master.schedules.clock import check_seconds_file
from fedloom.master.store.arrivals import check_replay
from fedloom.master.store.fork import check_fork
from fedloom.model.build import read_init
from fedloom.model.devices import claim_device
from fedloom.model.loader import size_of
from fedloom.model.seeding import sample
from fedloom.model.tensors import Tensors, payload, to_device
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.report.tracking import build_trackers
from fedloom.report.wording import byte_size, number
from fedloom.system.text import counted, some_of
from fedloom.worker.executor import Executor
from fedloom.worker.parts import open_executor
from fedloom.worker.trainers.lockstep.hint import hint

#: Clients may be made lazily, so only this many are measured.
_MEASURED = 200


def _one_step_executor(program: Program, site: str) -> Executor:
    job = program.job
    changes = {"client.epochs": None, "client.min_epochs": None, "client.steps": 1, "round.on_error": "stop"}
    named = {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
    device = claim_device(job.cluster.device_for_whole_model, 0)
    own = replace(program, job=job.replace({"cluster.site_dir": site}), overridden=())
    return open_executor(own, json.dumps(job.replace(changes).plain() | named), 0, device)


def _start(program: Program, executor: Executor) -> tuple[Plan, Callable[[str], Tensors]]:
    """Give the executor what a master would send it before round 1. The function gives each client's message."""
    job = program.job
    if job.init:
        executor.model.load_named(read_init(job.init), f"init ({job.init})", ("parameters",))
    executor.start({})
    plan = Plan(job, program.algorithm.build(), lambda: executor.model.layout)
    server = plan.server(lambda: executor.model, lambda _: dict.fromkeys(executor.workload.ids, 1))
    with user_code("the algorithm's start()"):
        plan.check_model(server.model)
        plan.algorithm.start(server)
        server.round = 1
        server.clients = executor.workload.ids
        executor.broadcast = {
            name: tensor.to(executor.model.device) for name, tensor in plan.algorithm.broadcast(server).items()
        }
    check_load(executor.plan.algorithm, executor.model, executor.broadcast)

    def message(client: str) -> Tensors:
        return to_device(message_for(plan.algorithm, server, client), executor.model.device)

    return plan, message


def _clients_text(ids: list[str], sizes: dict[str, int], unit: str) -> str:
    among = f" (among {len(sizes)} of them)" if len(sizes) < len(ids) else ""
    low = min(sizes.values())
    middle = statistics.median_low(sizes.values())
    high = max(sizes.values())
    return f"{len(ids):,}, with {low:,} to {high:,} {unit}, median {middle:,}{among}: {some_of(ids)}"


def _model_text(executor: Executor) -> str:
    entries = executor.model.layout.entries
    size = sum(entry.size * entry.dtype.itemsize for role in entries.values() for entry in role)
    trainable = sum(entry.size for entry in executor.model.layout if entry.trainable)
    frozen = sum(entry.size for entry in entries["frozen"])
    return f"{trainable:,} trainable and {frozen:,} frozen parameters, {byte_size(size)}, on {executor.model.device}"


def _test_text(executor: Executor) -> str:
    with user_code("the task's test_data()"):
        data = executor.evaluator.test_data
        if data is None:
            return "none"
        if isinstance(data, Mapping):
            if len(data) > _MEASURED:
                return counted(len(data), "client")
            examples = sum(size_of(dataset, "test_data()") for dataset in data.values())
            return f"{counted(examples, 'example')} of {counted(len(data), 'client')}"
        return counted(size_of(data, "test_data()"), "example")


def _privacy_text(dp_sgd: DpSgd, examples: int) -> str:
    cost = dp_sgd.round_cost(examples)
    spent = dp_sgd.epsilon_of_run(examples)
    size = counted(examples, dp_sgd.settings.unit)
    return f"noise {number(cost.noise)}, and epsilon {number(spent)} after all rounds, for a client of {size}"


def check_job(path: Path, overrides: list[str]) -> Iterator[str]:
    """Lines to print, each as soon as it is known. Writes nothing to the run folder."""
    with tempfile.TemporaryDirectory() as site:  # for a privacy ledger: the step is sent nowhere, so it costs nothing
        yield from _check(load_program(path, overrides), site)


def _check(program: Program, site: str) -> Iterator[str]:
    job = program.job
    build_trackers(job)
    if program.analysis:
        yield from check_analysis(program)
        return
    if job.fork:
        check_fork(program)
    check_replay(job)
    check_seconds_file(job)
    task = job.task.name.rpartition(":")[2]
    algorithm = job.algorithm.name.rpartition(":")[2]
    yield f"job:       {task} with {algorithm}, for {counted(job.rounds, 'round')}"

    executor = _one_step_executor(program, site)
    if not job.fork and not any((job.out / "checkpoints").glob("round-*")):
        executor.plan.reducer.check_new_run()
    with user_code("the task's clients()"):
        measured = sample(executor.workload.ids, min(_MEASURED, len(executor.workload.ids)), job.seed)
        sizes = {client: size_of(executor.workload.data(client), client) for client in measured}
    unit = "persons" if executor.workload.unit else "examples"
    yield f"clients:   {_clients_text(executor.workload.ids, sizes, unit)}"
    if not job.fork:
        job.check_delta(len(executor.workload.ids))
    yield f"test data: {_test_text(executor)}"
    yield f"model:     {_model_text(executor)}"

    with_examples = [client for client, size in sizes.items() if size]
    if not with_examples:
        raise InputError("no client has an example to train on. Check the task's clients() and its data.")
    client = with_examples[0]
    plan, messages = _start(program, executor)
    master = NoMaster(job, messages)
    work = pb.Work(kind=pb.Work.TRAIN, round=1, clients=[client], announce=plan.sends_messages)
    result = executor.run(work, master).result
    loss = result.clients[0].metrics.get("loss", math.nan)
    if result.clients[0].outcome != pb.ClientReport.DONE:
        raise FedloomError(f"one step on the client {client!r} gave values that are not finite. Check its data.")
    if plan.dp_sgd:
        plan.dp_sgd.scaled_columns = getattr(executor.plan.dp_sgd, "scaled_columns", 0)
        yield f"one step:  with noise, on the client {client!r}"
        smallest = min(sizes[one] for one in with_examples)  # it spends the most
        yield f"privacy:   {_privacy_text(plan.dp_sgd, smallest)}"
    else:
        yield f"one step:  loss {number(loss)} on the client {client!r}"
    if job.eval.every:
        yield from check_scoring(executor, messages)
    with user_code("trying client.lockstep"):
        said = hint(executor, plan, list(sizes.values()))
    message_bytes = sum(payload(messages(one)) for one in sizes) // len(sizes)
    traffic = describe_round(plan, executor.workload.ids, executor.broadcast, master.state_bytes, message_bytes)
    yield f"a round:   {traffic}"
    if said:
        yield f"lockstep:  {said}"
