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
from fedloom.model.torch_private import set_deterministic_mode

#: What torch does at an operation that has no deterministic kernel.
_OFF = 0
_WARN = 1
_ERROR = 2
_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: The backends that have an `fp32_precision`, each before those that inherit from it.
_PRECISIONS: list[Any] = [
    attrgetter(f"backends{name}")(torch)
    for name in ("", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".cuda.matmul", ".mkldnn.matmul", ".mkldnn.conv")
]


def parse_device(name: str) -> torch.device | None:
    """None stands for `auto`. Any accelerator will do that has a module in torch, as `torch.xpu` is."""
    if name == "auto":
        return None
    if re.fullmatch(r"cpu|(?!cpu:)\w+(:[1-9]?[0-9])?", name):  # torch would wrap a large index around
        with contextlib.suppress(RuntimeError):
            device = torch.device(name)
            torch.get_device_module(device)
            return device
    raise InputError(
        f"cluster.device: '{name}' is no device. Use auto, cpu, cuda or cuda:N, or another accelerator that torch "
        "knows, such as mps or xpu. If a package adds it to torch, import that in the task's file."
    )


def count_devices(name: str) -> int:
    """How many accelerators of the kind that `name` asks for this process can use. `auto` asks for CUDA."""
    device = parse_device(name) or torch.device("cuda")
    backend = torch.get_device_module(device)
    # device_count() alone would include GPUs whose driver is too old to use.
    if device.type == "cpu" or not backend.is_available():
        return 0
    return backend.device_count()


def pick_device(name: str, local_index: int, gpus: int) -> torch.device:
    """The device of a host's `local_index`th worker. With more workers than GPUs, they share."""
    device = parse_device(name) or torch.device("cuda" if gpus else "cpu")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= gpus:
        raise InputError(f"cluster.device is {name}, but this process sees {gpus} GPUs of that kind. Use auto or cpu.")
    if device.index is None:
        return torch.device(device.type, local_index % gpus)
    return device


def claim_device(name: str, local_index: int) -> torch.device:
    # cuBLAS reads this when it starts, and needs it for deterministic kernels.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    device = pick_device(name, local_index, count_devices(name))
    if device.type == "cuda":
        torch.cuda.set_device(device)
        make_attention_strict()
    elif device.index:
        torch.accelerator.set_device_index(device.index)
    return device


def configure_torch(job: Job) -> None:
    deterministic = job.client.deterministic
    backends = torch.backends
    torch.set_num_threads(job.cluster.threads)
    set_deterministic_mode(_WARN if deterministic else _OFF)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    backends.cudnn.benchmark = not deterministic
    backends.cuda.enable_cudnn_sdp(not deterministic)  # the one attention kernel with no deterministic gradient
    # torch has an old and a new set of precision switches, and raises an error where they disagree.
    for owner in _PRECISIONS:
        owner.fp32_precision = "none"
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = job.client.tf32


def _switch(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The functions that read and write one of torch's settings."""
    return partial(getattr, owner, name), partial(setattr, owner, name)


@contextlib.contextmanager
def torch_settings_restored() -> Iterator[None]:
    """Give a program that calls fedloom its own threads, kernels and random streams back."""
    backends = torch.backends
    switches: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_deterministic_debug_mode, set_deterministic_mode),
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


def autocast_dtype(job: Job) -> torch.dtype | None:
    """The 16-bit type of the forward pass. None if it runs in the weights' own types."""
    return _AUTOCAST[job.client.autocast] if job.client.autocast else None


def autocast(job: Job, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    dtype = autocast_dtype(job)
    if dtype is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype)


def platform_of(device: torch.device) -> str:
    """What the bits depend on, beside the job."""
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        kind = f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    else:
        kind = device.type
    return f"torch {torch.__version__} on {kind}"


def peak_memory(device: torch.device) -> tuple[int, int]:
    """Bytes allocated and reserved on a GPU since the last call. On a CPU, the peak resident size, twice."""
    if device.type == "cuda":
        peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peaks
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return resident, resident


_ATTENTION = ("_scaled_dot_product_flash_attention_backward", "_scaled_dot_product_efficient_attention_backward")


def make_strict(library: torch.library.Library, operator: str, backend: str) -> None:
    """While `library` lives, this operator of aten sees the strict mode in place of the one that warns."""
    kernel = torch.library.get_kernel(f"aten::{operator}", backend)

    def strictly(keys: Any, *arguments: Any, **options: Any) -> Any:
        mode = torch.get_deterministic_debug_mode()
        set_deterministic_mode(_ERROR if mode == _WARN else mode)
        try:
            return kernel.call_boxed(keys, *arguments, **options)
        finally:
            set_deterministic_mode(mode)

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
