"""`fedloom run --check`: one training step by a worker's own code, and the sizes that a run would have."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path

from fedloom.algorithm import Server
from fedloom.algorithms.master_recipe import MasterRecipe
from fedloom.algorithms.recipe import bytes_of
from fedloom.config.job import Job
from fedloom.errors import FedloomError, InputError, user_code
from fedloom.evaluation.stopping import check_settings
from fedloom.launch.load import load_program
from fedloom.master.groups import cut
from fedloom.model.build import read_model
from fedloom.model.devices import claim_device
from fedloom.model.loader import size_of
from fedloom.model.seeding import sample
from fedloom.model.tensors import Tensors, payload
from fedloom.program import Program
from fedloom.protos import control_pb2 as pb
from fedloom.report.tracking import build_trackers
from fedloom.report.wording import byte_size, counted, number
from fedloom.system.text import some_of
from fedloom.worker.executors.client import LocalClient
from fedloom.worker.executors.serial import carry_out
from fedloom.worker.job import Site

#: Clients may be made lazily, so only this many are measured.
_MEASURED = 200


class _NoMaster:
    """Stands where a worker's connection would, and notes how much state a client keeps."""

    def __init__(self, job: Job) -> None:
        # Only the check's single step makes a job with epochs keep its position in the data.
        self._unkept = () if job.client.steps else ("position",)
        self.state_bytes = 0

    def begin(self, client: str) -> Tensors:
        return {}

    def store(self, client: str, state: Tensors) -> None:
        self.state_bytes = payload({name: tensor for name, tensor in state.items() if name not in self._unkept})

    def stepped(self, client: LocalClient) -> None:
        pass


def _one_step_site(program: Program) -> Site:
    job = program.job
    changes = {"client.epochs": None, "client.steps": 1, "round.on_error": "stop"}
    named = {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
    # A model that is to be sharded may not fit on one GPU.
    device = claim_device("cpu" if job.cluster.parallel else job.cluster.device, 0)
    return Site(program, json.dumps(job.replace(changes).plain() | named), 0, device)


def _start(program: Program, site: Site) -> MasterRecipe:
    """Give the site what a master would send it before round 1."""
    job = program.job
    if job.init:
        site.model.load_named(read_model(job.init), f"init ({job.init})", ("parameters",))
    site.start({})
    recipe = MasterRecipe(job, program.algorithm.build(), lambda: site.model.layout)
    server = Server(job, lambda: site.model, lambda: site.model.layout)
    with user_code("the algorithm's start()"):
        recipe.check_model(server)
        recipe.algorithm.start(server)
        server.round, server.clients = 1, site.ids
        site.message = {name: tensor.to(site.model.device) for name, tensor in recipe.broadcast(server).items()}
    return recipe


def _clients_text(site: Site, sizes: dict[str, int]) -> str:
    among = f" (among {len(sizes)} of them)" if len(sizes) < len(site.ids) else ""
    low, middle, high = min(sizes.values()), statistics.median_low(sizes.values()), max(sizes.values())
    return f"{len(site.ids):,}, with {low:,} to {high:,} examples, median {middle:,}{among}: {some_of(site.ids)}"


def _model_text(site: Site) -> str:
    entries = site.model.layout.entries
    size = sum(entry.size * entry.dtype.itemsize for role in entries.values() for entry in role)
    trainable, frozen = (sum(entry.size for entry in entries[role]) for role in ("parameters", "frozen"))
    return f"{trainable:,} trainable and {frozen:,} frozen parameters, {byte_size(size)}, on {site.model.device}"


def _test_text(site: Site) -> str:
    with user_code("the task's test_data()"):
        data = site.evaluator.test_data
        if data is None:
            return "none"
        if isinstance(data, Mapping):
            if len(data) > _MEASURED:
                return counted(len(data), "client")
            examples = sum(size_of(dataset, "test_data()") for dataset in data.values())
            return f"{counted(examples, 'example')} of {counted(len(data), 'client')}"
        return counted(size_of(data, "test_data()"), "example")


def _round_text(job: Job, site: Site, recipe: MasterRecipe, state_bytes: int) -> str:
    cohort = job.cohort_size(len(site.ids))
    if cohort > len(site.ids):
        return f"clients_per_round is {cohort}, so other workers must bring more clients"
    groups = [clients for _, clients in cut({0: site.ids[:cohort]}, recipe.group_size)]
    up = sum(recipe.wire_bytes(1, len(clients)) for clients in groups) + cohort * state_bytes
    # From round 2 on, averaged optimizer state comes down with the model. It is the largest of what is added.
    added = [upload for name, upload in recipe.uploads(1).items() if name not in recipe.algorithm.uploads()]
    message = payload(site.message) + max(map(bytes_of, added), default=0)
    down = min(max(1, job.cluster.workers), len(groups)) * message + cohort * state_bytes
    limit = "at most " if any(upload.reduce == "each" for upload in recipe.uploads(1).values()) else ""
    return f"{counted(cohort, 'client')}, {limit}{byte_size(up)} up and {byte_size(down)} down"


def check_job(path: Path, overrides: list[str]) -> Iterator[str]:
    """Lines to print, each as soon as it is known. Writes nothing to the run folder."""
    program = load_program(path, overrides)
    job = program.job
    check_settings(job)
    build_trackers(job)
    task, algorithm = (section.name.rpartition(":")[2] for section in (job.task, job.algorithm))
    yield f"job:       {task} with {algorithm}, for {counted(job.rounds, 'round')}"

    site = _one_step_site(program)
    with user_code("the task's clients()"):
        measured = sample(site.ids, min(_MEASURED, len(site.ids)), job.seed)
        sizes = {client: size_of(site.data(client), client) for client in measured}
    yield f"clients:   {_clients_text(site, sizes)}"
    yield f"test data: {_test_text(site)}"
    yield f"model:     {_model_text(site)}"

    if (client := next((client for client in sizes if sizes[client]), None)) is None:
        raise InputError("no client has an example to train on. Check the task's clients() and its data.")
    recipe, master = _start(program, site), _NoMaster(job)
    result, _ = carry_out(site, pb.Work(kind=pb.Work.TRAIN, round=1, clients=[client]), master)
    loss = result.clients[0].metrics.get("loss", math.nan)
    if result.clients[0].outcome != pb.ClientReport.DONE:
        raise FedloomError(f"one step on the client {client!r} gave values that are not finite. Check its data.")
    yield f"one step:  loss {number(loss)} on the client {client!r}"
    yield f"a round:   {_round_text(job, site, recipe, master.state_bytes)}"
