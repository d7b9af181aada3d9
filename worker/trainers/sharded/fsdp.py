"""`cluster.parallel: fsdp`: each rank takes a part of the batch, and gathers one block's weights at a time."""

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
from fedloom.model.layout import Layout
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.worker.trainers.sharded.ranks import Ranks

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Root(nn.Module):
    """FSDP's root. Its forward is the task's, which may call any of the models' methods, any number of times."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, function: Callable[[], Tensor]) -> Tensor:
        return function()


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _unview(_block: nn.Module, _inputs: Any, output: Any) -> Any:
    """An in-place operation on a view would drop the hook with which FSDP gathers weights for the backward pass."""
    views = {id(tensor) for tensor in tensors_in(output) if tensor.requires_grad and torch_private.is_view(tensor)}
    return map_tensors(lambda tensor: tensor.clone() if id(tensor) in views else tensor, output) if views else output


class Fsdp:
    def __init__(self, models: Sequence[nn.Module], job: Job, ranks: Ranks) -> None:
        self._root: Any = _Root(models)
        self._ranks, self._autocast = ranks, job.client.autocast
        parameters = list(self._root.parameters())
        sizes: Counter[torch.dtype] = Counter()
        for parameter in parameters:
            sizes[parameter.dtype] += parameter.numel() * parameter.requires_grad
        # FSDP takes one trainable dtype. Vectors are small, and norms need theirs at full precision.
        self._dtype = sizes.most_common(1)[0][0]
        self.dims: dict[int, int | None] = {
            id(p): 0
            for p in parameters
            if p.ndim > 1 and (p.dtype == self._dtype if p.requires_grad else p.is_floating_point())
        }
        self.pooled = {id(p): 1 / ranks.count for p in parameters if id(p) not in self.dims}
        # Stored buffers, such as BatchNorm's statistics, are functions of the whole batch.
        layout = Layout(models[0])
        self.splits_batches = not (layout.sizes["buffers"] or layout.sizes["counters"])
        self._blocks: list[Any] = list(dict.fromkeys(block for model in models for block in self._blocks_of(model)))
        self._trained = set(models[0].modules())
        self._in_forward = False

    def _size(self, module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if id(parameter) in self.dims)

    def _blocks_of(self, model: nn.Module) -> list[nn.Module]:
        """The members of the model's lists of layers. If most weights lie outside those, its other modules too."""
        uses, half = _uses(model), self._size(model) / 2

        def search(parent: nn.Module, anywhere: bool) -> Iterator[nn.Module]:
            for child in filter(self._size, parent.children()):
                runs = type(child).forward is not nn.Module.forward and (anywhere or isinstance(parent, _LISTS))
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
            policy = MixedPrecisionPolicy(_AUTOCAST[self._autocast], torch.float32, cast_forward_inputs=False)
        before = None
        for index, block in enumerate(self._blocks):
            block.register_forward_hook(_unview)
            fully_shard(
                block, mesh=self._ranks.mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=whole
            )
            # By default FSDP prefetches what ran before, which may be another model's block on this rank alone.
            block.set_modules_to_backward_prefetch([before if before is not None and block in self._trained else block])
            before = block
            if self.splits_batches:
                block.register_forward_pre_hook(partial(self._before_block, index), prepend=True)
        fully_shard(self._root, mesh=self._ranks.mesh, reshard_after_forward=False, ignored_params=whole)
        self._root.set_modules_to_backward_prefetch([self._root])
        for unit in (*self._blocks, self._root):
            unit.set_force_sum_reduction_for_comms(self._ranks.device.type == "cpu")

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        def forward_and_lend() -> Tensor:
            self._in_forward = True
            loss = forward()
            self._in_forward = False
            if isinstance(loss, DTensor):
                raise InputError("with cluster.parallel, the loss cannot read the model's weights. Use weight_decay.")
            if self.splits_batches:
                self._agree(2 * len(self._blocks))
            return loss

        loss = self._root(forward_and_lend)
        if not loss.requires_grad:  # no backward pass will free the root's weights, which would go stale
            self._root.reshard()
        return loss

    def _before_block(self, index: int, _block: nn.Module, _inputs: Any) -> None:
        if self._in_forward:  # and not recomputed in the backward pass
            self._agree(index + len(self._blocks) * torch.is_grad_enabled())

    def _agree(self, wish: int) -> None:
        """Wait for this rank's turn, and meanwhile lend its slices to the others.

        So calls without gradients may depend on the data, as a cache's misses do. Wishes count first the
        blocks without gradients, then those with, and last the end of the pass.
        """
        while True:
            wishes = self._ranks.poll(wish)
            first = min(wishes)
            if first >= len(self._blocks) and first != max(wishes):
                raise InputError(
                    "cluster.parallel: fsdp needs every part of a batch to train the same layers in the same order, "
                    "but the model's path depends on its data. Run this task without cluster.parallel."
                )
            if first == wish:
                return
            self._blocks[first].unshard()
            self._blocks[first].reshard()
