"""A model's trainable parameters as one vector, which the directions index."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedloom.algorithms.kseed import kernels
from fedloom.algorithms.kseed.directions import Combination
from fedloom.errors import InputError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
#: A block has at most this many entries. A GPU needs larger ones to stay busy, and gets a share of the model.
BLOCK, GPU_SHARE = 2**21, 20


@dataclass(eq=False)
class Block:
    """What one call of a kernel covers: parameters that lie end to end in memory, or a single one."""

    values: Tensor
    start: int
    parameters: list[Tensor]

    def take(self, parameter: Tensor, limit: int) -> bool:
        values, size = self.values, self.values.numel() + parameter.numel()
        if size > limit or not (values.is_contiguous() and parameter.is_contiguous()):
            return False
        one_buffer = values.untyped_storage().data_ptr() == parameter.untyped_storage().data_ptr()
        follows = parameter.data_ptr() == values.data_ptr() + values.nbytes and parameter.dtype == values.dtype
        if one_buffer and follows:
            self.values = values.as_strided((size,), (1,))
            self.parameters.append(parameter)
        return one_buffer and follows


class Weights:
    """In the order of `model.parameters()`, which names a tied one once."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, parameter in named.items():
            if parameter.dtype not in DTYPES:
                raise InputError(
                    f"fedkseed trains real numbers of 16, 32 or 64 bits, but '{name}' is {parameter.dtype}. "
                    "Freeze or convert it."
                )
            if type(parameter.data) is not Tensor or parameter.layout != torch.strided:
                raise InputError(f"fedkseed needs whole, dense weights, but '{name}' is sharded, sparse or packed")
        self.parameters = list(named.values())
        *self.starts, self.size = itertools.accumulate((p.numel() for p in self.parameters), initial=0)
        self.devices = {p.device for p in self.parameters}
        scripts = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
        self.scripted = {id(p) for module in scripts for p in module.parameters()}
        self._addresses: list[int] = []
        self._blocks: list[Block] = []

    def block_size(self, tensor: Tensor) -> int:
        return BLOCK if tensor.is_cpu else max(BLOCK, self.size // GPU_SHARE)

    def blocks(self) -> list[Block]:
        addresses = [parameter.data_ptr() for parameter in self.parameters]
        if addresses != self._addresses:  # cuDNN's RNNs and `p.data = ...` move parameters
            self._addresses, self._blocks = addresses, []
            for parameter, start in zip(self.parameters, self.starts, strict=True):
                if not (self._blocks and self._blocks[-1].take(parameter, self.block_size(parameter))):
                    self._blocks.append(Block(parameter.detach(), start, [parameter]))
        return self._blocks

    def add(self, combination: Combination) -> None:
        copies = {device: combination.to(device) for device in self.devices}
        for block in self.blocks():
            kernels.add(block.values, block.values, copies[block.values.device], block.start)
