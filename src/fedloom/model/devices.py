"""Choosing a device, and setting up torch so that the same job gives the same bits."""

import contextlib
import functools
import os
import random
import re
import resource
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from fedloom.config.job import Job
from fedloom.errors import InputError

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: What has an `fp32_precision`, each before those that inherit from it.
_PRECISIONS: list[Any] = [
    attrgetter(f"backends{name}")(torch)
    for name in ("", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn.matmul", ".mkldnn.conv")
]


def parse_device(name: str) -> torch.device | None:
    """None stands for `auto`."""
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[1-9]?[0-9])?", name):
        raise InputError(f"cluster.device: '{name}' is no device. Use auto, cpu, cuda or cuda:N.")
    return None if name == "auto" else torch.device(name)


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
    # The count alone includes GPUs whose driver is too old to use.
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    device = pick_device(name, local_index, gpus)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        make_attention_strict()
    elif device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError("cluster.device is mps, which this host lacks. Use auto or cpu.")
    return device


def configure_torch(job: Job) -> None:
    deterministic, backends = job.client.deterministic, torch.backends
    torch.set_num_threads(job.cluster.threads)
    # The debug mode is use_deterministic_algorithms(warn_only=True), without its slow import of inductor.
    torch.set_deterministic_debug_mode("warn" if deterministic else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    backends.cudnn.benchmark = not deterministic
    backends.cuda.enable_cudnn_sdp(not deterministic)  # it has no deterministic gradient, and the others have
    # torch has an old and a new set of precision switches, and raises an error where they disagree.
    for owner in _PRECISIONS:
        owner.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = job.client.tf32


def _switch(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


@contextlib.contextmanager
def torch_settings_restored() -> Iterator[None]:
    """Give a program that calls fedloom its own threads, kernels and random streams back."""
    backends = torch.backends
    switches: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        _switch(torch.utils.deterministic, "fill_uninitialized_memory"),
        _switch(backends.cudnn, "benchmark"),
        (backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _switch(backends.cudnn, "allow_tf32"),
        *(_switch(owner, "fp32_precision") for owner in _PRECISIONS),
        (torch.get_rng_state, torch.set_rng_state),
        (np.random.get_state, np.random.set_state),
        (random.getstate, random.setstate),
    ]
    if torch.cuda.is_initialized():
        switches += [(torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all)]
        switches += [(torch.cuda.current_device, torch.cuda.set_device)]
    saved = []
    for read, write in switches:
        with contextlib.suppress(RuntimeError):  # an old precision switch, where the program uses the new ones
            saved.append((write, read()))
    try:
        yield
    finally:
        for write, value in saved:
            write(value)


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


_ATTENTION = ("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_efficient_attention_backward")
_WARN, _ERROR = 1, 2


def make_strict(library: torch.library.Library, operator: str, backend: str) -> None:
    """While `library` lives, this operator of aten sees the strict mode in place of the one that warns."""
    kernel = torch.library.get_kernel(f"aten::{operator}", backend)

    def strictly(keys: Any, *arguments: Any, **options: Any) -> Any:
        mode = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode(_ERROR if mode == _WARN else mode)
        try:
            return kernel.call_boxed(keys, *arguments, **options)
        finally:
            torch.set_deterministic_debug_mode(mode)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        library.impl(operator, strictly, backend, with_keyset=True)


@functools.cache
def make_attention_strict() -> torch.library.Library:
    """Deterministic gradients for attention on a GPU.

    We ask torch only to warn of an operation that has no deterministic kernel, so that the job still runs. But in
    that mode its fused attention warns too, and leaves unused the deterministic kernels that it has.
    """
    library = torch.library.Library("aten", "IMPL")
    for operator in _ATTENTION:
        make_strict(library, operator, "CUDA")
    return library
