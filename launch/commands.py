"""What `fedloom run`, `master` and `worker` do."""

import signal
from pathlib import Path

import torch

from fedloom.launch.local import run_locally
from fedloom.launch.prepare import load_program
from fedloom.launch.roles import run_in_process, run_master
from fedloom.launch.working import Placement, run_worker
from fedloom.transport.access import token_from_environment
from fedloom.transport.addresses import split_address


def run_job(job: Path, overrides: list[str], overwrite: bool) -> None:
    torch.set_num_threads(1)  # a fork is safe only while torch has started no threads
    program = load_program(job, overrides)
    if program.job.cluster.workers:
        run_locally(program, overwrite, token_from_environment(), fresh=True)
    else:
        run_in_process(program, overwrite)


def be_master(job: Path, overrides: list[str], listen: str, overwrite: bool) -> None:
    split_address(listen)
    run_master(load_program(job, overrides), listen, token_from_environment(), overwrite)


def be_worker(job: Path, overrides: list[str], master: str, index: int | None) -> None:
    split_address(master)
    program = load_program(job, overrides)
    placement = Placement(index or 0, index or 0)
    leave_on = (signal.SIGTERM, signal.SIGINT)
    run_worker(program, placement, lambda: (master, token_from_environment()), leave_on=leave_on)
