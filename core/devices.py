"""Choosing a device, and setting up torch so that the same job gives the same bits."""

import contextlib
import os
import random
import resource
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fedloom.errors import InputError
from fedloom.job import Job

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def parse_device(name: str) -> torch.device | None:
    """None stands for `auto`."""
    try:
        return None if name == "auto" else torch.device(name)
    except RuntimeError:
        raise InputError(f"cluster.device: '{name}' is no device. Use auto, cpu, cuda or cuda:N.") from None


def pick_device(name: str, local_index: int, gpus: int) -> torch.device:
    """The device of a host's `local_index`th worker. With more workers than GPUs, they share."""
    device = parse_device(name) or torch.device("cuda" if gpus else "cpu")
    if device.type != "cuda":
        return device
    if not gpus or (device.index or 0) >= gpus:
        raise InputError(f"cluster.device is {name}, but this process sees {gpus} GPUs. Use auto or cpu.")
    return torch.device("cuda", local_index % gpus) if device.index is None else device


def claim_device(name: str, local_index: int) -> torch.device:
    # cuBLAS reads this when it starts, and needs it for deterministic kernels.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device = pick_device(name, local_index, 0 if name == "cpu" else torch.cuda.device_count())
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def configure_torch(job: Job) -> None:
    torch.set_num_threads(job.cluster.threads)
    # The debug mode is use_deterministic_algorithms(warn_only=True), without its slow import of inductor.
    torch.set_deterministic_debug_mode("warn" if job.client.deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not job.client.deterministic
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = job.client.tf32


@contextlib.contextmanager
def torch_settings_restored() -> Iterator[None]:
    """Give a program that calls fedloom its own threads, kernels and random streams back."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    threads, mode = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    flags = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    streams = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = flags
        torch.set_rng_state(streams[0])
        np.random.set_state(streams[1])
        random.setstate(streams[2])


def autocast(job: Job, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if job.client.autocast is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, _AUTOCAST[job.client.autocast])


def platform_of(device: torch.device) -> str:
    """What the bits depend on, beside the job."""
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{device.type} ({torch.backends.cpu.get_cpu_capability()})"
    return f"torch {torch.__version__} on {kind}"


def peak_memory(device: torch.device) -> tuple[int, int]:
    """Bytes allocated and reserved on a GPU since the last call. On a CPU, the peak resident size, twice."""
    if device.type == "cuda":
        peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peaks
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return resident, resident
