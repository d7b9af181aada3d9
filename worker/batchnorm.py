"""BatchNorm on a batch of one example, for which torch would raise."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedloom.errors import InputError


@contextmanager
def tolerate_single_values(model: nn.Module) -> Iterator[None]:
    """A layer that sees one value a channel has no variance to measure, so it uses its running statistics."""
    switched: set[nn.Module] = set()

    def before(layer: nn.Module, inputs: Any) -> None:
        if layer.training and inputs and inputs[0].numel() == inputs[0].shape[1]:
            if layer.running_mean is None:
                raise InputError("BatchNorm needs track_running_stats=True for a batch of one example")
            layer.training = False
            switched.add(layer)

    def after(layer: nn.Module, _inputs: Any, _output: Any) -> None:
        if layer in switched:
            layer.training = True
            switched.remove(layer)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(before))
                hooks.enter_context(layer.register_forward_hook(after))
        yield
