"""Deterministic gradients for attention on a GPU.

We ask torch only to warn of an operation that has no deterministic kernel, so that the job still runs. But in
that mode its fused attention warns too, and leaves unused the deterministic kernels that it has.
"""

import functools
import warnings
from typing import Any

import torch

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
    library = torch.library.Library("aten", "IMPL")
    for operator in _ATTENTION:
        make_strict(library, operator, "CUDA")
    return library
