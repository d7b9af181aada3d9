"""Choosing an executor's parts for a job: its trainer, and its site rules."""

from typing import TYPE_CHECKING, Protocol

import torch

from fedloom.dpsgd.held_out import check_test_persons
from fedloom.errors import user_code
from fedloom.model.build import build_model
from fedloom.plan import Plan
from fedloom.program import Program
from fedloom.system.state_folder import site_privacy_folder
from fedloom.task import overrides
from fedloom.worker.budget import FolderBudget, PrivacyLedgerRule, RequestDigests
from fedloom.worker.executor import Executor
from fedloom.worker.job import Workload
from fedloom.worker.noisy_figures import NoisyFigures
from fedloom.worker.rules import SiteRule
from fedloom.worker.states import site_dir
from fedloom.worker.trainers.lockstep.auto import AutoTrainer
from fedloom.worker.trainers.lockstep.trainer import LockstepTrainer
from fedloom.worker.trainers.own_loop import OwnLoopTrainer
from fedloom.worker.trainers.private import PrivateTrainer
from fedloom.worker.trainers.serial import Trainer

if TYPE_CHECKING:
    from fedloom.worker.trainers.sharded.orders import Orders


class SiteSetup(Protocol):
    """What differs between a plain worker and a site of a federation."""

    #: Whether DP-SGD may try the task on real examples. A refusal that follows from them has no noise.
    may_try_real_examples: bool
    #: Whether opening writes files that the other ranks of a sharded worker read, so that they must wait for it.
    opens_first: bool

    def workload(self, own: Program, settings: str, index: int, run: str) -> Workload: ...

    def rules(self, own: Program, index: int, trainer: Trainer) -> list[SiteRule]: ...


class PlainSite:
    """A worker outside a federation. Its only rules are those of DP-SGD."""

    may_try_real_examples = True
    opens_first = False

    def workload(self, own: Program, settings: str, index: int, run: str) -> Workload:
        return Workload(own, settings, index, run)

    def rules(self, own: Program, index: int, trainer: Trainer) -> list[SiteRule]:
        if not isinstance(trainer, PrivateTrainer):
            return []
        if trainer.workload.unit:
            check_test_persons(trainer.workload.task)
        digests = RequestDigests(trainer.workload, own.task.portable())
        folder = site_privacy_folder(site_dir(own.job, index), own.job.out)
        budget = FolderBudget(folder, trainer.job.seed, trainer.dp_sgd, digests)
        return [
            PrivacyLedgerRule(trainer.workload, trainer.dp_sgd, digests, budget),
            NoisyFigures(trainer, digests, budget),
        ]


def open_executor(
    own: Program,
    settings: str,
    index: int,
    device: torch.device,
    run: str = "",
    site: SiteSetup | None = None,
    orders: "Orders | None" = None,
) -> Executor:
    """`own` is from the worker's job file. `settings` are the master's, and `run` is its name for the run.

    With `orders`, this process is one rank of a sharded worker. Rank 0 has the other ranks call this function too.
    """
    site = site or PlainSite()
    if orders is None:
        return _assemble(own, index, site.workload(own, settings, index, run), device, site, None)
    with orders.opening(settings, index, run, leader_first=site.opens_first):
        # The model is built whole in host memory, and moves to the devices once it has started.
        executor = _assemble(own, index, site.workload(own, settings, index, run), torch.device("cpu"), site, orders)
    orders.compare_ranks([executor.trainer.sharding, executor.fingerprint], executor.workload)
    return executor


def _assemble(
    own: Program, index: int, workload: Workload, device: torch.device, site: SiteSetup, orders: "Orders | None"
) -> Executor:
    job = workload.job
    with user_code("preparing the model"):
        model = build_model(job, workload.task, device)
    layout = model.layout
    plan = Plan(job, workload.algorithm, lambda: layout)

    trainer: Trainer
    if orders:
        # Imported only here, since importing FSDP takes a second.
        from fedloom.worker.trainers.sharded.trainer import ShardedTrainer

        trainer = ShardedTrainer(workload, plan, model, orders)
    elif plan.dp_sgd:
        trainer = PrivateTrainer(workload, plan, model, plan.dp_sgd, site.may_try_real_examples)
    elif plan.in_lockstep:
        trainer = LockstepTrainer(workload, plan, model)
    elif overrides(workload.task, "train_client"):
        trainer = OwnLoopTrainer(workload, plan, model)
    elif plan.chooses_lockstep:
        trainer = AutoTrainer(workload, plan, model)
    else:
        trainer = Trainer(workload, plan, model)
    return Executor(workload, plan, trainer, site.rules(own, index, trainer))
