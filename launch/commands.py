"""What `fedloom run`, `master` and `worker` do."""

import logging
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from fedloom.config.jobfile import load_job
from fedloom.errors import FedloomError
from fedloom.launch.exit_file import read_exit
from fedloom.launch.load import load_program
from fedloom.launch.local import run_locally
from fedloom.launch.master import run_in_process, run_master
from fedloom.launch.ranks import be_master_rank, be_worker_rank, supervise
from fedloom.launch.srun import SrunWorld
from fedloom.launch.torchrun import TorchrunWorld
from fedloom.launch.worker import Placement, run_worker
from fedloom.launch.world import World, number_in
from fedloom.transport.access import token_from_environment
from fedloom.transport.addresses import split_address
from fedloom.worker.connection import Leave

log = logging.getLogger("fedloom")


def find_world() -> World | None:
    """The launcher that has started this process, if any. torchrun comes first, since srun may have started it."""
    if TorchrunWorld.launched():
        return TorchrunWorld()
    return SrunWorld() if SrunWorld.launched() else None


def _restarted(world: World | None) -> bool:
    """Whether a launcher has started this command again, where no master rank keeps a record of that."""
    if world is not None and world.size > 1:
        return not isinstance(world, SrunWorld) and number_in("SLURM_RESTART_COUNT", 0) > 0
    return any(number_in(count, 0) for count in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _has_ranks(job: Path, overrides: list[str]) -> bool:
    """Whether each of the job's workers is several processes."""
    return not load_job(job, overrides).job.cluster.one_process_per_worker


def run_job(job: Path, overrides: list[str], overwrite: bool) -> None:
    torch.set_num_threads(1)  # a fork is safe only while torch has started no threads
    if world := find_world():
        world.hide()
        # A worker of several ranks needs processes of its own, even in a world of one.
        sharded = world.size == 1 and _has_ranks(job, overrides)
        workers = 1 if sharded else world.size - 1
        overrides = [*overrides, f"cluster.workers={workers}"]
    overwrite = overwrite and not _restarted(world)
    load = partial(load_program, job, overrides)
    if world and world.rank:
        be_worker_rank(world, load)
    elif world and world.size > 1:
        be_master_rank(world, load, overwrite)
    else:
        program = load()
        if program.job.cluster.workers:
            run_locally(program, overwrite, token_from_environment(), fresh=True)
        else:
            run_in_process(program, overwrite)


def be_master(job: Path, overrides: list[str], listen: str, overwrite: bool, metrics: str | None) -> None:
    split_address(listen)
    run_master(load_program(job, overrides), listen, token_from_environment(), overwrite, metrics=metrics)


def be_worker(job: Path, overrides: list[str], master: str, index: int | None, exit_file: Path | None) -> bool:
    """True when the job has finished, and False when a signal made the worker leave."""
    split_address(master)
    world = find_world()
    locate = partial(_locate, master, exit_file)
    if world is None or (isinstance(world, TorchrunWorld) and _has_ranks(job, overrides)):
        placement = Placement(index or 0, index or 0)
        return run_worker(load_program(job, overrides), placement, locate, leave_on=(signal.SIGTERM, signal.SIGINT))
    world.hide()
    torch.set_num_threads(1)
    if index is None:
        index = world.rank
    return supervise(partial(_work, job, overrides, locate, world.local_rank), index)


def _locate(master: str, exit_file: Path | None) -> tuple[str, str]:
    code = read_exit(exit_file) if exit_file else None
    if code == 0:
        log.info("the master has finished the run, says %s", exit_file)
        raise Leave
    if code is not None:
        raise FedloomError(f"the master has failed, says {exit_file}. Its own output tells why.")
    return master, token_from_environment()


def _work(
    job: Path,
    overrides: list[str],
    locate: Callable[[], tuple[str, str]],
    local_index: int,
    index: int,
    on_join: Callable[[], None],
) -> bool:
    return run_worker(load_program(job, overrides), Placement(index, local_index), locate, on_join)
