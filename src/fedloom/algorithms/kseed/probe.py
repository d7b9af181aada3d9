"""Run a model at y + εz without writing to y.

While a probe lasts, the trainable parameters have a class whose `__torch_function__` hands each
operation a perturbed copy. So it does not matter which module reads a weight, or how often, and
operations on activations alone cost nothing more.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedloom.algorithms.kseed import kernels
from fedloom.algorithms.kseed.directions import Combination
from fedloom.algorithms.kseed.weights import Block, Weights
from fedloom.model import torch_private

_ATTRIBUTES = "device dtype is_cpu is_cuda is_meta is_nested is_sparse layout ndim requires_grad shape"
_METHODS = "__len__ dim element_size get_device is_contiguous is_floating_point numel size stride"
_READS_NO_VALUES = {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()} | {
    getattr(Tensor, name) for name in _METHODS.split()
}


@contextmanager
def perturbed(weights: Weights, combination: Combination) -> Iterator[None]:
    """Inside, the model computes as if the combination had been added to its weights."""
    probe = _Probe(weights, combination)
    with ExitStack() as undo:
        undo.callback(_release, probe.marked)
        if torch_private.compiler_is_loaded():  # a compiled graph would read the weights directly
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in weights.parameters:
            if type(parameter) is nn.Parameter and id(parameter) not in weights.scripted:
                _Probed.probes[id(parameter)] = probe
                probe.marked.append(parameter)
                parameter.__class__ = _Probed
            else:  # out of reach of __torch_function__, so its copy lasts the whole probe
                undo.callback(setattr, parameter, "data", parameter.data)
                with torch.no_grad():
                    parameter.data = probe.copy(parameter)
        yield


def _release(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.__class__ = nn.Parameter
        del _Probed.probes[id(parameter)]


class _Probe:
    def __init__(self, weights: Weights, combination: Combination) -> None:
        self.starts = dict(zip(map(id, weights.parameters), weights.starts, strict=True))
        self.combinations = {device: combination.to(device) for device in weights.devices}
        self.block_size = weights.block_size
        self.blocks = {id(p): block for block in weights.blocks() if block.parameters[1:] for p in block.parameters}
        #: The latest block's perturbed copy. Its other parameters are likely to be read next.
        self.latest: dict[Block, Tensor] = {}
        self.pinned: dict[int, Tensor] = {}
        self.marked: list[nn.Parameter] = []

    def copy(self, weight: Tensor) -> Tensor:
        start, block = self.starts[id(weight)], self.blocks.get(id(weight))
        if block is None:
            return self._moved(weight, start)
        if block not in self.latest:
            self.latest.clear()
            self.latest[block] = self._moved(block.values, block.start)
        return self.latest[block].as_strided(weight.shape, weight.stride(), start - block.start)

    def _moved(self, values: Tensor, start: int) -> Tensor:
        out = torch.empty_like(values)
        kernels.add(out, values, self.combinations[values.device], start)
        return out

    def address(self, weight: Tensor) -> int:
        """For a kernel outside torch, which reads the memory after this has returned."""
        if id(weight) not in self.pinned:
            self.pinned[id(weight)] = self.copy(weight)
        return self.pinned[id(weight)].data_ptr()

    def embedding(self, weight: Tensor, tokens: Tensor) -> Tensor:
        rows = tokens.reshape(-1).long().contiguous()
        out = functional.embedding(rows, weight)
        kernels.add(out, out, self.combinations[weight.device], self.starts[id(weight)], rows)
        return out.view(*tokens.shape, weight.shape[1])

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        limit = self.block_size(weight)
        if weight.numel() <= 2 * limit or weight.ndim != 2 or inputs.is_nested:
            return functional.linear(inputs, self.copy(weight), bias)
        self.latest.clear()
        features, width = weight.shape
        step = max(64, limit // width // 64 * 64)
        buffer = weight.new_empty(step, width)
        for first in range(0, features, step):
            part = slice(first, first + step)
            rows = buffer[: min(step, features - first)]
            start = self.starts[id(weight)] + first * width
            kernels.add(rows, weight[part], self.combinations[weight.device], start)
            result = functional.linear(inputs, rows, None if bias is None else bias.expand(features)[part])
            if first == 0:  # only now is the dtype known, under autocast
                out = result.new_empty(*result.shape[:-1], features)
            out[..., part] = result
        return out


class _Probed(nn.Parameter):
    probes: ClassVar[dict[int, _Probe]] = {}

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_subclass_dispatch():
            if func in _READS_NO_VALUES:
                return func(*args, **kwargs)
            if func is Tensor.data_ptr:
                return cls.probes[id(args[0])].address(args[0])
            if len(args) > 1 and type(args[1]) is cls and type(args[0]) is Tensor:
                inputs, weight, *others = args
                if func is functional.linear:
                    return cls.probes[id(weight)].linear(inputs, weight, *_copies(others), **_copies(kwargs))
                if func is functional.embedding and kwargs.get("max_norm") is None:
                    return cls.probes[id(weight)].embedding(weight, inputs)
            args, kwargs = _copies(args), _copies(kwargs)
        return func(*args, **kwargs)


def _copies(value: Any) -> Any:
    if type(value) is _Probed:
        return _Probed.probes[id(value)].copy(value)
    if type(value) in (tuple, list):
        return type(value)(map(_copies, value))
    if type(value) is dict:
        return {key: _copies(item) for key, item in value.items()}
    return value
