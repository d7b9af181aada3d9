"""QLoRA's frozen base (Dettmers et al. 2023): linear layers in 4 bits, through bitsandbytes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fedloom.errors import InputError, require
from fedloom.system.processes import return_freed_memory


def _library() -> Any:
    return require("bitsandbytes", "qlora")


def loading_options(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments that make `from_pretrained` load a model in 4 bits.

    Every process must get the same bits. So all round on the CPU, and none quantizes the scales too, which would take
    a mean in an order that depends on the CPU.
    """
    if getattr(config, "quantization_config", None):
        raise InputError("task.quantize: task.model is stored quantized. Name the model that it was made from.")
    in_use = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
    for device in in_use:
        _try_on(device, dtype)
    settings = require("transformers", "llm").BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=False
    )
    return {"quantization_config": settings, "device_map": {"": "cpu"}}


def _try_on(device: str, dtype: torch.dtype) -> None:
    """bitsandbytes imports even where it has no kernels, and would fail only in the first step."""
    bnb = _library()
    try:
        ones = torch.ones(64, 64, dtype=dtype, device=device)
        packed, state = bnb.functional.quantize_4bit(ones, quant_type="nf4")
        bnb.matmul_4bit(ones, packed, quant_state=state).cpu()
    except (RuntimeError, AttributeError, OSError) as error:
        raise InputError(
            f"task.quantize: bitsandbytes cannot run on this {device} in {str(dtype).removeprefix('torch.')}. Remove "
            f"the key, or see what `python -m bitsandbytes` advises. The cause: {' '.join(str(error).split()):.300}"
        ) from error


def _packed_layers(model: nn.Module) -> dict[str, Any]:
    kind = _library().nn.Linear4bit
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kind)}


def prepare(base: nn.Module, trained_whole: Sequence[str]) -> None:
    layers = _packed_layers(base)
    if not layers:
        raise InputError("task.quantize: this model has no linear layer that bitsandbytes can pack. Remove the key.")
    for name, layer in layers.items():
        if ending := next((ending for ending in trained_whole if f".{ending}." in f".{name}."), None):
            raise InputError(f"task.lora.modules_to_save: '{ending}' is in 4 bits, so it cannot train. Remove it.")
        # On a CPU with AVX-512, an evaluation would rewrite the weights, for a kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
    return_freed_memory()  # The scratch space of rounding can be several times the packed layers' size.


@torch.no_grad()
def unpacked(model: nn.Module, into: nn.Module) -> nn.Module:
    """Fill `into`, the same model without quantization, with the very weights that `model` computes with."""
    layers = _packed_layers(model)
    dequantize = _library().functional.dequantize_4bit
    for name, weight in model.named_parameters():
        owner, _, kind = name.rpartition(".")
        if owner in layers and kind == "weight":
            values = dequantize(weight.data, layers[owner].weight.quant_state)
            # GPT-2's layers keep their weights the other way round.
            into.get_parameter(name).copy_(values if isinstance(into.get_submodule(owner), nn.Linear) else values.T)
        elif weight.requires_grad:
            into.get_parameter(name).copy_(weight)
    return into
