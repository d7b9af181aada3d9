"""The end of a run at a site: it fetches the final model, and puts its clients' own tensors into it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote

import torch
from safetensors.torch import load

from fedloom.aggregation.combination import build_pipeline
from fedloom.errors import FedloomError, user_code
from fedloom.federation.jobs import SiteJob
from fedloom.federation.visits import Notice, Wish
from fedloom.model.build import build_module, read_model
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Tensors, safetensors_pieces, under
from fedloom.program import Program
from fedloom.system.files import write_file, writing
from fedloom.task import Task
from fedloom.tasks.description import describe
from fedloom.worker.states import SiteStates, site_dir

Fetch = Callable[[Wish], Iterator[bytes]]


def take_model(job: SiteJob, program: Program, notice: Notice, fetch: Fetch) -> None:
    def checked() -> Iterator[bytes]:
        digest = hashlib.sha256()
        for piece in fetch(Wish(job=job.id, part="model")):
            digest.update(piece)
            yield piece
        if digest.hexdigest() != notice.model:
            raise FedloomError("the final model that came is not the one that the master announced")

    job.make_room(notice.run)
    write_file(fetched := job.run / "global.safetensors", checked())
    shared = read_model(fetched)
    clients = json.loads(b"".join(fetch(Wish(job=job.id, part="clients"))))
    task = program.build_task()
    for client, own in _own_models(program, task, shared, clients, notice.run, lambda c: _state(job, c, fetch)):
        path = job.model if len(clients) == 1 else _place(job.run, client.removeprefix(f"{job.site.name}/"))
        write_file(path, safetensors_pieces(own))
    if len(clients) > 1:
        describe(task, job.run / "clients")
    if len(clients) == 1 or not program.job.client.local:  # else the global model lacks the local layers
        describe(task, job.run)
    if len(clients) != 1:
        with writing(job.model):
            fetched.replace(job.model)
    job.audit.note("model", sha256=notice.model)
    job.note_trouble(None)
    job.note_received(notice.model)


def _state(job: SiteJob, client: str, fetch: Fetch) -> Tensors:
    content = b"".join(fetch(Wish(job=job.id, part="state", client=client)))
    return load(content) if content else {}


def _place(run: Path, client: str) -> Path:
    with writing(run):
        (run / "clients").mkdir(exist_ok=True)
    return run / "clients" / f"{quote(client, safe='')}.safetensors"


def _own_models(
    program: Program, task: Task, shared: Tensors, clients: list[str], run: str, state_of: Callable[[str], Tensors]
) -> Iterator[tuple[str, Tensors]]:
    if not clients:
        return
    job = program.job
    model = FlatModel(build_module(task, job.seed), torch.device("cpu"), job.client.local)
    pipeline = build_pipeline(job, program.algorithm.build(), lambda: model.layout)
    for client in clients:
        stored = state_of(client)
        if pipeline.state_at == "site":
            stored = SiteStates(site_dir(job), run).read(client, stored)
        model.load_named(shared, "the final model")
        model.load_named(under("local", stored), "the client's state")
        with user_code("the algorithm's personalize()"):
            pipeline.algorithm.personalize(model, under("algorithm", stored))
        yield client, shared | model.named(*SEGMENTS, "local")
