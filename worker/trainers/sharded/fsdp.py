"""`cluster.parallel: fsdp`: each rank takes a part of the batch, and gathers one block's weights at a time.

Each device holds its slice of the weights, the gradients, the optimizer's state, the master's broadcast and any
reference model. It also holds one or two whole blocks, every vector, and all weights that belong to no block, such as a
language model's embedding and head.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model import torch_private
from fedloom.model.devices import autocast_dtype
from fedloom.model.layout import Layout
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.worker.trainers.sharded.ranks import Ranks

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Root(nn.Module):
    """FSDP's root. Its forward is the task's, which may call any of the models' methods, any number of times."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def _uses(module: nn.Module) -> Counter[int]:
    """By id, at how many places the module holds each parameter."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _unview(_block: nn.Module, _inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook with which FSDP gathers weights for the backward pass."""
    views = {id(tensor) for tensor in tensors_in(output) if tensor.requires_grad and torch_private.is_view(tensor)}
    return map_tensors(lambda tensor: tensor.clone() if id(tensor) in views else tensor, output) if views else output


class Fsdp:
    def __init__(self, models: Sequence[nn.Module], job: Job, ranks: Ranks) -> None:
        self._root: Any = _Root(models)
        self._ranks = ranks
        self._autocast = autocast_dtype(job)
        parameters = list(self._root.parameters())
        sizes: Counter[torch.dtype] = Counter()
        for parameter in parameters:
            sizes[parameter.dtype] += parameter.numel() if parameter.requires_grad else 0
        # FSDP takes one trainable dtype, so the commonest is sharded.
        self._dtype = sizes.most_common(1)[0][0]
        self.dims: dict[int, int | None] = {id(p): 0 for p in parameters if self._is_sharded(p)}
        self.pooled = {id(p): 1 / ranks.count for p in parameters if id(p) not in self.dims}
        # Stored buffers, such as BatchNorm's statistics, are functions of the whole batch.
        layout = Layout(models[0])
        self.splits_batches = not (layout.sizes["buffers"] or layout.sizes["counters"])
        self._blocks: list[Any] = list(dict.fromkeys(block for model in models for block in self._blocks_of(model)))
        self._trained = set(models[0].modules())
        self._in_forward = False

    def _is_sharded(self, parameter: Tensor) -> bool:
        if parameter.ndim <= 1:  # vectors are small, and norms need theirs at full precision
            return False
        return parameter.dtype == self._dtype if parameter.requires_grad else parameter.is_floating_point()

    def _size(self, module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if id(parameter) in self.dims)

    def _blocks_of(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose weights FSDP gathers together.

        They are the members of the model's lists of layers, and its other modules too if most weights lie in those.
        """
        uses = _uses(model)
        half = self._size(model) / 2

        def search(parent: nn.Module, anywhere: bool) -> Iterator[nn.Module]:
            for child in filter(self._size, parent.children()):
                has_forward = type(child).forward is not nn.Module.forward
                runs = has_forward and (anywhere or isinstance(parent, _LISTS))
                is_layer = next(child.parameters(recurse=False), None) is not None
                untied = all(uses[key] == count for key, count in _uses(child).items())
                if runs and untied and (is_layer or self._size(child) <= half):
                    yield child
                elif not (runs and is_layer):
                    yield from search(child, anywhere)

        listed = list(search(model, anywhere=False))
        return listed if sum(map(self._size, listed)) >= half else list(search(model, anywhere=True))

    def apply(self) -> None:
        whole = {parameter for parameter in self._root.parameters() if not parameter.is_meta}
        policy = MixedPrecisionPolicy()
        if self._autocast and self._dtype != torch.float64:
            # Autocast's own copies of the weights would all be kept for the backward pass.
            policy = MixedPrecisionPolicy(self._autocast, torch.float32, cast_forward_inputs=False)
        previous = None
        for index, block in enumerate(self._blocks):
            block.register_forward_hook(_unview)
            fully_shard(
                block, mesh=self._ranks.mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=whole
            )
            # By default FSDP prefetches what ran before, which may be another model's block on this rank alone.
            follows_own_block = previous is not None and block in self._trained
            block.set_modules_to_backward_prefetch([previous if follows_own_block else block])
            previous = block
            if self.splits_batches:
                block.register_forward_pre_hook(partial(self._before_block, index), prepend=True)
        fully_shard(self._root, mesh=self._ranks.mesh, reshard_after_forward=False, ignored_params=whole)
        self._root.set_modules_to_backward_prefetch([self._root])
        for unit in (*self._blocks, self._root):
            unit.set_force_sum_reduction_for_comms(self._ranks.device.type == "cpu")

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        def forward_and_wait() -> Tensor:
            self._in_forward = True
            loss = forward()
            self._in_forward = False
            if isinstance(loss, DTensor):
                raise InputError("with cluster.parallel, the loss cannot read the model's weights. Use weight_decay.")
            if self.splits_batches:
                self._wait_for_turn(2 * len(self._blocks))
            return loss

        loss = self._root(forward_and_wait)
        if not loss.requires_grad:  # no backward pass will free the root's weights, which would go stale
            self._root.reshard()
        return loss

    def _before_block(self, index: int, _block: nn.Module, _inputs: Any) -> None:
        if not self._in_forward:  # the backward pass is recomputing the block
            return
        offset = len(self._blocks) if torch.is_grad_enabled() else 0
        self._wait_for_turn(offset + index)

    def _wait_for_turn(self, turn: int) -> None:
        """Wait until no rank is at an earlier turn, and meanwhile help those ranks gather their blocks.

        So calls without gradients may depend on the data, as a cache's misses do. Turns number first the blocks without
        gradients, then those with gradients, and last the end of the pass.
        """
        while True:
            turns = self._ranks.poll(turn)
            first = min(turns)
            if first >= len(self._blocks) and first != max(turns):
                raise InputError(
                    "cluster.parallel: fsdp needs every part of a batch to train the same layers in the same order, "
                    "but the model's path depends on its data. Run this task without cluster.parallel."
                )
            if first == turn:
                return
            self._blocks[first].unshard()
            self._blocks[first].reshard()
