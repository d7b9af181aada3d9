"""The end of a run at a site: it fetches the final model, and puts its clients' own tensors into it."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import quote

import torch
from safetensors.torch import load

from fedloom.analysis import MAX_RESULT_BYTES
from fedloom.config.jobfile import flatten
from fedloom.errors import FedloomError, user_code
from fedloom.federation import site_report
from fedloom.federation.calls import FetchRequest, PollReply
from fedloom.federation.jobs import SiteJob
from fedloom.federation.pseudonyms import file_names
from fedloom.federation.runs import MODEL
from fedloom.master.store.model import needs_broadcast
from fedloom.model.build import build_model, read_model, saved_extras, saved_roles
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Tensors, payload, safetensors_pieces, under
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.report.analysis import AnalysisReport
from fedloom.system.files import write_file, writing
from fedloom.system.results import ANALYSIS_FILE
from fedloom.task import Task
from fedloom.tasks.description import describe
from fedloom.worker.states import SiteStates, site_dir

Fetch = Callable[[FetchRequest], Iterator[bytes]]
#: Beside its tensors, a model file has a header with an entry for each.
_HEADER_BYTES = 64 << 10
_ENTRY_BYTES = 256
_LIST_BYTES = 64 << 20
#: A state or a broadcast may be this many times the model, and more for small models. They are only held in memory.
_STATE_FACTOR = 64
_STATE_EXTRA = 256 << 20


def take_model(job: SiteJob, program: Program, reply: PollReply, fetch: Fetch) -> None:
    """The site's last model stays in its place until this one is whole."""
    task = program.build_task()
    folder = job.folder_for(reply.run)
    fetched = folder / "global.safetensors"
    try:
        shared, is_whole = _fetch_model(job.id, program, task, reply, fetch, fetched)
        clients = _fetch_clients(job.id, task, fetch)
        limit = _STATE_FACTOR * payload(shared) + _STATE_EXTRA
        fetch_tensors = partial(_fetch_tensors, job.id, fetch, limit)
        own_models = _own_models(program, task, shared, clients, reply.run, fetch_tensors)
        if len(clients) == 1:  # the client's own model is the site's
            describe(task, folder)
            [(_, own)] = own_models
            write_file(folder / MODEL, safetensors_pieces(own))
        else:
            if is_whole:
                describe(task, folder)
            if clients:
                _write_own_models(job, reply.run, task, own_models, folder / "clients")
            with writing(folder / MODEL):
                fetched.replace(folder / MODEL)
    except BaseException:
        fetched.unlink(missing_ok=True)
        raise
    job.audit.note("model", sha256=reply.model)
    job.record_failure(None)
    job.runs.finish(folder, reply.model)


def take_report(job: SiteJob, reply: PollReply, fetch: Fetch) -> None:
    """Call it before `take_model`, after which the master need not stay."""
    content = b""
    with suppress(FedloomError):  # whatever keeps the model away is told when that is fetched
        content = b"".join(_at_most(site_report.MAX_BYTES, fetch(FetchRequest(job=job.id, part="figures")), "figures"))
    site_report.draw_report(content, job.offer().job, job.id, job.folder_for(reply.run))


def take_analysis(job: SiteJob, reply: PollReply, fetch: Fetch) -> None:
    """The site draws the report itself, so that it opens no page or table that the master has made."""
    pieces = fetch(FetchRequest(job=job.id, part="model"))
    content = b"".join(_at_most(MAX_RESULT_BYTES, pieces, "the analysis's result"))
    if hashlib.sha256(content).hexdigest() != reply.model:
        raise FedloomError("the result that came is not the one that the master announced")
    folder = job.folder_for(reply.run)
    offer = job.offer()
    settings = flatten(offer.job.plain()) | {"about.title": offer.title}
    AnalysisReport.read(content, settings, "what the master has sent").write(folder)
    write_file(folder / ANALYSIS_FILE, [content])
    job.audit.note("result", sha256=reply.model)
    job.record_failure(None)
    job.runs.finish(folder, reply.model)


def _at_most(limit: int, pieces: Iterable[bytes], what: str) -> Iterator[bytes]:
    size = 0
    for piece in pieces:
        size += len(piece)
        if size > limit:
            raise FedloomError(f"the master sends over {limit:,} bytes as {what}, more than the approved job can have")
        yield piece


def _fetch_model(
    job: str, program: Program, task: Task, reply: PollReply, fetch: Fetch, path: Path
) -> tuple[Tensors, bool]:
    """The global model, and whether it is whole. It must be the announced file, and fit the approved model."""
    model = build_model(program.job, task, torch.device("cpu"), outline=task.frozen_base)
    extras = {name: value for name, value in saved_extras(model, task).items() if torch.is_tensor(value)}
    expected = model.named(*saved_roles(task)) | extras
    limit = _HEADER_BYTES + payload(expected) + sum(_ENTRY_BYTES + len(json.dumps(name)) for name in expected)

    def checked() -> Iterator[bytes]:
        digest = hashlib.sha256()
        for piece in _at_most(limit, fetch(FetchRequest(job=job, part="model")), "the final model"):
            digest.update(piece)
            yield piece
        if digest.hexdigest() != reply.model:
            raise FedloomError("the final model that came is not the one that the master announced")

    write_file(path, checked())
    shared = read_model(path)
    model.load_named(shared, "the final model", SEGMENTS)
    return shared, model.layout.is_whole


def _fetch_clients(job: str, task: Task, fetch: Fetch) -> list[str]:
    """The clients that have models of their own. Each gets a file, so the master must not make them up."""
    pieces = fetch(FetchRequest(job=job, part="clients"))
    clients = json.loads(b"".join(_at_most(_LIST_BYTES, pieces, "a list of clients")))
    if not (isinstance(clients, list) and all(isinstance(client, str) for client in clients)):
        raise FedloomError("the master's list of this site's clients makes no sense")
    with user_code("the task's clients()"):
        if len(clients) > 1 and len(clients) > len(task.clients()):
            raise FedloomError(f"the master has models for {len(clients):,} clients, more than this site holds")
    return clients


def _fetch_tensors(
    job: str, fetch: Fetch, limit: int, part: Literal["state", "broadcast"], client: str = ""
) -> Tensors:
    content = b"".join(_at_most(limit, fetch(FetchRequest(job=job, part=part, client=client)), f"a {part}"))
    return load(content) if content else {}


def _write_own_models(job: SiteJob, run: str, task: Task, models: Iterable[tuple[str, Tensors]], folder: Path) -> None:
    names = file_names(job, run)
    for client, own in models:
        name = names.get(client, client.removeprefix(f"{job.site.name}/"))
        with writing(folder):
            folder.mkdir(exist_ok=True)
        write_file(folder / f"{quote(name, safe='')}.safetensors", safetensors_pieces(own))
    describe(task, folder)


def _own_models(
    program: Program, task: Task, shared: Tensors, clients: list[str], run: str, fetch_tensors: Callable[..., Tensors]
) -> Iterator[tuple[str, Tensors]]:
    """Each client with its model: the global one, with the client's local layers and the algorithm's changes."""
    if not clients:
        return
    job = program.job
    model = build_model(job, task, torch.device("cpu"))
    plan = Plan(job, program.algorithm.build(), lambda: model.layout)
    broadcast = fetch_tensors("broadcast") if needs_broadcast(plan.algorithm) else None
    for client in clients:
        stored = fetch_tensors("state", client)
        if plan.state_stays_at_site:
            stored = SiteStates(site_dir(job), run, federated=True).read(client, stored)
        model.load_named(shared, "the final model")
        if broadcast is not None:
            with user_code("the algorithm's load()"):
                plan.algorithm.load(model, broadcast)
        model.load_named(under("local", stored), "the client's state")
        with user_code("the algorithm's personalize()"):
            plan.algorithm.personalize(model, under("algorithm", stored))
        yield client, shared | model.named(*SEGMENTS, "local")
