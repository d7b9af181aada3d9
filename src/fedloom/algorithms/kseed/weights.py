"""A model's trainable parameters as one vector, which the directions index."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedloom.algorithms.kseed import kernels
from fedloom.algorithms.kseed.directions import Combination
from fedloom.errors import InputError

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
#: On a CPU, a block or a slice has at most this many entries.
BLOCK = 2**21
#: A GPU waits for launches, so there they are shares of the model. The last bits of a loss may depend on the slices.
GPU_BLOCKS = 8
GPU_SLICES = 20


class BlockSizes(NamedTuple):
    """The sizes of a probe's copies, in entries."""

    #: What a probe copies at once.
    block: int
    #: The part of a large linear layer that it multiplies by.
    slice: int
    #: What vectors may add to a full block. A bias that is parted from its weight makes a layer hold two blocks.
    slack: int = 0


def sizes_on(device: torch.device, entries: int) -> BlockSizes:
    if device.type == "cpu":
        return BlockSizes(BLOCK, BLOCK)
    block = max(BLOCK, entries // GPU_BLOCKS)
    return BlockSizes(block, max(BLOCK, entries // GPU_SLICES), block // 16)


class PlaceInBlock(NamedTuple):
    """A layer's parameter, and where it lies in its block."""

    attributes: dict[str, Any]
    name: str
    view: tuple[torch.Size, tuple[int, ...], int]


@dataclass(eq=False)
class Block:
    """What one call of a kernel covers: parameters that lie end to end in memory, or a single one."""

    values: Tensor
    start: int
    parameters: list[Tensor]
    #: Of the parameters whose layers may be handed a perturbed copy ahead of time.
    places: list[PlaceInBlock] = field(default_factory=list)

    def take(self, parameter: Tensor) -> bool:
        """Add the parameter to the block, if it follows the block in memory."""
        values = self.values
        if not (values.is_contiguous() and parameter.is_contiguous()):
            return False
        one_buffer = values.untyped_storage().data_ptr() == parameter.untyped_storage().data_ptr()
        follows = parameter.data_ptr() == values.data_ptr() + values.nbytes and parameter.dtype == values.dtype
        if one_buffer and follows:
            self.values = values.as_strided((values.numel() + parameter.numel(),), (1,))
            self.parameters.append(parameter)
        return one_buffer and follows


def _is_plain(layer: nn.Module) -> bool:
    """Whether a layer only passes its weights to torch, as those of torch and transformers with no parts do.

    An embedding does not count, since it needs only some rows. Nor does an RNN, which keeps a list of its weights.
    """
    known = type(layer).__module__.startswith(("torch.nn.modules.", "transformers."))
    return known and not isinstance(layer, nn.Embedding | nn.RNNBase) and next(layer.children(), None) is None


class Weights:
    """The trainable parameters, in the order of `model.parameters()`. A tied one comes once."""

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
        offsets = list(itertools.accumulate((p.numel() for p in self.parameters), initial=0))
        self.starts = offsets[:-1]
        self.size = offsets[-1]
        self.devices = {p.device for p in self.parameters}
        scripts = (module for module in model.modules() if isinstance(module, torch.jit.ScriptModule))
        scripted = {id(p) for module in scripts for p in module.parameters()}
        self.start_of = dict(zip(map(id, self.parameters), self.starts, strict=True))
        self.sizes = {device: sizes_on(device, self.size) for device in self.devices}
        #: Those that a probe can give its own class, and the rest.
        self.ordinary = [p for p in self.parameters if type(p) is nn.Parameter and id(p) not in scripted]
        self.special = [p for p in self.parameters if type(p) is not nn.Parameter or id(p) in scripted]
        self._addresses: list[int] = []
        self._stretches: list[Block] = []
        self._block_of: dict[int, Block] = {}

    def block_of(self) -> dict[int, Block]:
        """By id, the block of each parameter that shares one."""
        self._follow_moves()
        return self._block_of

    def add(self, combination: Combination) -> None:
        """Add it to the weights in place, so that one call of the kernel can cover any number of entries."""
        self._follow_moves()
        copies = {device: combination.to(device) for device in self.devices}
        for stretch in self._stretches:
            kernels.add(stretch.values, stretch.values, copies[stretch.values.device], stretch.start)

    def _follow_moves(self) -> None:
        """Find the blocks anew if a parameter has moved, as cuDNN's RNNs and `p.data = ...` make it do."""
        addresses = [parameter.data_ptr() for parameter in self.parameters]
        if addresses == self._addresses:
            return
        self._addresses = addresses
        self._stretches = self._joined(lambda block, parameter: True)
        shared = [block for block in self._joined(self._fits) if len(block.parameters) > 1]
        self._block_of = {id(parameter): block for block in shared for parameter in block.parameters}
        ordinary = set(map(id, self.ordinary))
        for layer in filter(_is_plain, self.model.modules()):
            for name, parameter in layer.named_parameters(recurse=False):
                block = self._block_of.get(id(parameter))
                if block and id(parameter) in ordinary:
                    view = parameter.shape, parameter.stride(), self.start_of[id(parameter)] - block.start
                    block.places.append(PlaceInBlock(vars(layer), name, view))

    def _fits(self, block: Block, parameter: Tensor) -> bool:
        sizes = self.sizes[parameter.device]
        if max(block.parameters[0].numel(), parameter.numel()) > 2 * sizes.slice:  # it may be read in slices
            return False
        room = sizes.block + sizes.slack if parameter.ndim == 1 else sizes.block
        return block.values.numel() + parameter.numel() <= room

    def _joined(self, fits: Callable[[Block, Tensor], bool]) -> list[Block]:
        blocks: list[Block] = []
        for parameter, start in zip(self.parameters, self.starts, strict=True):
            if not (blocks and fits(blocks[-1], parameter) and blocks[-1].take(parameter)):
                blocks.append(Block(parameter.detach(), start, [parameter]))
        return blocks
