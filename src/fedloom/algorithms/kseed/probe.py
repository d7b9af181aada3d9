"""Run a model at y + εz without writing to y.

While a probe lasts, the trainable parameters have a class whose `__torch_function__` hands each
operation a perturbed copy. So it does not matter which module reads a weight, or how often, and
operations on activations alone cost nothing more. Weights are copied in blocks, and while a
block's copy lasts, the plain layers in it hold their parts of it: so a block costs one hook.

An embedding is copied only in the rows that are looked up, and a large linear layer slice by slice. TorchScript modules
and subclasses of `nn.Parameter` are copied whole, and a compiled model runs uncompiled. A view or a copy of a weight
that the model has kept from earlier is not perturbed.
"""

import itertools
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
        undo.callback(probe.drop_block)
        if torch_private.compiler_is_loaded():  # a compiled graph would read the weights directly
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for parameter in weights.special:  # out of reach of __torch_function__, so its copy lasts the whole probe
            undo.callback(setattr, parameter, "data", parameter.data)
            with torch.no_grad():
                parameter.data = probe.copy(parameter)
        undo.callback(_release, weights.ordinary)
        for parameter in weights.ordinary:
            _Probed.probes[id(parameter)] = probe
            parameter.__class__ = _Probed
        yield


def _release(parameters: list[nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.__class__ = nn.Parameter
        _Probed.probes.pop(id(parameter), None)


class _Probe:
    def __init__(self, weights: Weights, combination: Combination) -> None:
        self.starts = weights.start_of
        self.sizes = weights.sizes
        self.blocks = weights.block_of()
        self.combinations = {device: combination.to(device) for device in weights.devices}
        #: The latest block, and its perturbed copy. Its other parameters are likely to be read next.
        self.latest: tuple[Block, Tensor] | None = None
        self.pinned: dict[int, Tensor] = {}

    def copy(self, weight: Tensor) -> Tensor:
        start = self.starts[id(weight)]
        block = self.blocks.get(id(weight))
        if block is None:
            return self._moved(weight, start)
        if self.latest is None or self.latest[0] is not block:
            self.drop_block()
            self.latest = block, self._moved(block.values, block.start)
            # An attribute is found before a parameter of its name, so these layers now run with no hook.
            view_of = self.latest[1].as_strided
            for attributes, name, view in block.places:
                attributes[name] = view_of(*view)
        return self.latest[1].as_strided(weight.shape, weight.stride(), start - block.start)

    def drop_block(self) -> None:
        if self.latest:
            for attributes, name, _ in self.latest[0].places:
                attributes.pop(name, None)
        self.latest = None

    def _moved(self, values: Tensor, start: int) -> Tensor:
        out = torch.empty_like(values)
        kernels.add(out, values, self.combinations[values.device], start)
        return out

    def address(self, weight: Tensor) -> int:
        """The address of a perturbed copy that lasts the whole probe, for a kernel outside torch."""
        if self.latest:  # the caller may also hold an address inside this block's copy
            self.pinned[id(self.latest[1])] = self.latest[1]
        if id(weight) not in self.pinned:
            self.pinned[id(weight)] = self.copy(weight)
        return self.pinned[id(weight)].data_ptr()

    def embedding(self, weight: Tensor, tokens: Tensor) -> Tensor:
        rows = tokens.reshape(-1).long().contiguous()
        out = functional.embedding(rows, weight)
        kernels.add(out, out, self.combinations[weight.device], self.starts[id(weight)], rows)
        return out.view(*tokens.shape, weight.shape[1])

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        sizes = self.sizes[weight.device]
        combination = self.combinations[weight.device]
        if weight.numel() <= 2 * sizes.slice or weight.ndim != 2 or inputs.is_nested:
            return functional.linear(inputs, self.copy(weight), bias)
        self.drop_block()
        features, width = weight.shape
        step = max(64, sizes.slice // width // 64 * 64)
        at_once = step * (sizes.block // sizes.slice)
        biases = itertools.repeat(None) if bias is None else iter(bias.expand(features).split(step))
        buffer = weight.new_empty(min(at_once, features), width)
        results = []
        for first in range(0, features, at_once):
            rows = buffer[: features - first]
            kernels.add(rows, weight[first : first + at_once], combination, self.starts[id(weight)] + first * width)
            results += [functional.linear(inputs, part, next(biases)) for part in rows.split(step)]
        del buffer, rows
        return torch.cat(results, dim=-1)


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
            args = _copies(args)
            kwargs = _copies(kwargs)
        return func(*args, **kwargs)


def _copies(value: Any) -> Any:
    if type(value) is _Probed:
        return _Probed.probes[id(value)].copy(value)
    if type(value) in (tuple, list):
        return type(value)(map(_copies, value))
    if type(value) is dict:
        return {key: _copies(item) for key, item in value.items()}
    return value
