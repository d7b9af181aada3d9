"""The serial trainer, which trains one client after another. The other trainers build on it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from fedloom.algorithm import replaces
from fedloom.evaluation.evaluator import Evaluator
from fedloom.model.flat import FlatModel
from fedloom.model.loader import Loader
from fedloom.model.seeding import seed_all
from fedloom.model.tensors import Tensors, under
from fedloom.plan import Plan
from fedloom.protos import control_pb2 as pb
from fedloom.task import is_built_in
from fedloom.worker.job import Workload
from fedloom.worker.trainers.batch_plan import BatchPlan
from fedloom.worker.trainers.capture import Compiled, Graphs
from fedloom.worker.trainers.client import LocalClient, tolerate_single_values
from fedloom.worker.trainers.context import TrainingContext
from fedloom.worker.trainers.personal import PersonalModels
from fedloom.worker.work import (
    ClientGroup,
    ClientOutput,
    MasterProxy,
    PreparedClient,
    Trained,
)

#: The algorithm's methods that may look into a client's batches.
_SEE_BATCHES = ("choose", "train", "step", "gradient", "gradient_correction", "after_corrected_steps", "upload")


def needs_only_mean_delta(plan: Plan, model: FlatModel) -> bool:
    """Whether all that the job takes from a trained client's model is its delta, and only for the group's mean."""
    return needs_only_delta(plan, model) and not (plan.format.single_updates or plan.format.encodes)


def needs_only_delta(plan: Plan, model: FlatModel) -> bool:
    if replaces(plan.algorithm, "load", "after_corrected_steps", "upload", "uploads", "message", "choose", "models"):
        return False
    if plan.keeps_client_state or plan.optimizer_state.lasts:
        return False
    if plan.weighting.metric or (plan.adversary and plan.adversary.scales_deltas):
        return False
    layout = model.layout
    if layout.entries["buffers"] or layout.entries["counters"]:
        return False
    dtypes = [buffer.dtype for _, buffer in model.runs]
    return dtypes == [layout.dtype()]


class Trainer:
    """A trainer owns the resident model, and decides how a list of clients is trained on it. It makes no upload."""

    #: Whether the executor should validate a work's clients in shared passes.
    validates_together = False
    #: How the model is split over the worker's ranks. None if this process holds it whole.
    sharding: str | None = None
    #: The most clients that `try_lockstep` would batch as a group. 0 leaves the choice to other sites.
    group_width = 1

    def __init__(self, workload: Workload, plan: Plan, model: FlatModel) -> None:
        job, task, device = workload.job, workload.task, model.device
        self.workload = workload
        self.job = job
        self.plan = plan
        self.algorithm = plan.algorithm
        self.optimizer_state = plan.optimizer_state
        self.evaluator = Evaluator(job, task, model)
        self.context = TrainingContext(
            job,
            task,
            workload.metrics,
            model,
            Loader(task, device, job.cluster.loader_workers),
            compiled=Compiled(model.module, job.client) if job.client.compile else None,
            graphs=Graphs(model) if job.client.cuda_graphs and device.type == "cuda" else None,
            position_by_round=plan.private,
            extra_loss=self.algorithm.extra_loss if replaces(self.algorithm, "extra_loss") else None,
            shows_batches=not all(is_built_in(getattr(self.algorithm, name)) for name in _SEE_BATCHES),
        )
        #: What the clients see of the master's broadcast.
        self.message: Tensors = {}
        self._loaded_parameters: weakref.ref[Tensor] | None = None

    @property
    def model(self) -> FlatModel:
        return self.context.model

    @contextmanager
    def starting(self, tensors: Tensors) -> Iterator[Tensors]:
        """Inside, the executor makes `model` the job's starting model, from the tensors that this gives."""
        yield tensors
        self.personal = PersonalModels(self.context, self.algorithm)
        self.needs_only_mean_delta = needs_only_mean_delta(self.plan, self.model)

    def try_lockstep(self) -> None:
        """With `client.lockstep: auto`: find out on the starting model whether this trainer can batch its clients."""

    @contextmanager
    def working(self, work: pb.Work, broadcast: Tensors, master: MasterProxy) -> Iterator[MasterProxy]:
        """Inside, the executor does one piece of work, and talks to the master through what this gives."""
        self.message = broadcast
        try:
            yield master
        finally:
            self.message = {}  # the next broadcast reuses this one's memory, if nothing holds on to it

    def new_client(self, data: Any, batch_plan: BatchPlan, stored: Tensors, master: MasterProxy) -> LocalClient:
        return LocalClient(self.context, self.message, data, batch_plan, master.stepped)

    def train(self, group: ClientGroup) -> Iterator[Trained]:
        """Give each client once it has trained, while the resident model holds its weights."""
        for id in group.work.clients:
            prepared = group.prepare(id)
            if prepared:
                yield from self.train_guarded(prepared, group)
            del prepared  # frees its optimizer before the next client makes one

    def train_guarded(self, prepared: PreparedClient, group: ClientGroup) -> Iterator[PreparedClient]:
        """Train one client, and give it unless it is skipped for an error."""
        with group.guard(prepared.report):
            self.train_client(prepared.client, prepared.batch_plan, prepared.stored)
        if prepared.report.outcome != pb.ClientReport.RAISED:
            yield prepared

    def train_client(self, client: LocalClient, batch_plan: BatchPlan, stored: Tensors) -> None:
        """Train one client from the global model, and leave its weights in the resident model."""
        seed_all(batch_plan.seed, self.model.device)
        self.load_global()
        self.personal.load_local(stored)
        client.state = under("algorithm", stored)
        self.personal.load_chosen(client, stored)
        self.model.set_training(True)
        client.watch_message()
        with tolerate_single_values(self.model.module, batch_plan.has_single()):
            self.optimizer_state.before(client, stored)
            self.take_steps(client, batch_plan)

    def take_steps(self, client: LocalClient, batch_plan: BatchPlan) -> None:
        self.algorithm.train(client)

    def gather(self, client: LocalClient, output: ClientOutput) -> ClientOutput | None:
        """The client's output for the whole model, or None in a process that does not talk to the master."""
        return output

    def load_global(self) -> None:
        """Make the resident model the global one."""
        loaded = self._loaded_parameters() if self._loaded_parameters else None
        self._loaded_parameters = None
        self.model.reset()
        if loaded is None or loaded is not self.message["parameters"]:
            self.algorithm.load(self.model, self.message)

    def note_loaded(self, parameters: Tensor) -> None:
        """The resident model holds these global parameters again, so the next `load_global` need not copy them."""
        self._loaded_parameters = weakref.ref(parameters)
