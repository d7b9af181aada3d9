"""Which executor a worker of one process uses."""

import torch

from fedloom.program import Program
from fedloom.system.state_folder import site_privacy_folder
from fedloom.worker.executors.fused import FusedExecutor
from fedloom.worker.executors.lockstep.executor import LockstepExecutor
from fedloom.worker.executors.private import PrivateExecutor
from fedloom.worker.executors.serial import Executor
from fedloom.worker.job import ServedJob
from fedloom.worker.states import site_dir


def open_executor(own: Program, settings: str, index: int, device: torch.device) -> Executor:
    served = ServedJob(own, settings, index)
    if served.job.protects_examples():
        folder = site_privacy_folder(site_dir(own.job, index), own.job.out)
        return PrivateExecutor(served, device, folder=folder, task=own.task.portable())
    return (LockstepExecutor if served.job.client.lockstep else FusedExecutor)(served, device)
