"""One rank's slice of the model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from fedloom.model.flat import FlatModel
from fedloom.model.layout import named_tensors
from fedloom.worker.trainers.sharded.ranks import Ranks
from fedloom.worker.trainers.sharded.slices import slice_of


class Strategy(Protocol):
    """A way to spread models over the ranks. Made from whole models, and keyed by their parameters' ids."""

    #: The parameters that become DTensors, and the dimension along which each is cut, if any. The others stay whole.
    dims: dict[int, int | None]
    #: For whole parameters whose gradients differ between ranks, what their sum is multiplied by.
    pooled: dict[int, float]
    #: Whether each rank takes a part of a batch. If not, each takes all of it.
    splits_batches: bool

    def apply(self) -> None:
        """Hook the models, whose sharded parameters are on the meta device by now."""

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call a function that uses the models, and gives a loss."""


class ShardedModel(FlatModel):
    """To an algorithm or an optimizer, an ordinary smaller model: `parameters` and `layout` are the rank's slices.

    The module computes with DTensors that lie in the same memory.
    """

    def __init__(self, models: Sequence[nn.Module], strategy: Strategy, ranks: Ranks) -> None:
        """`models` are whole and on the host: the task's model, and then any that the task keeps beside it."""
        self._ranks = ranks
        self._strategy = strategy
        self.splits_batches = strategy.splits_batches
        self.dims = {name: strategy.dims.get(id(tensor)) for name, tensor in named_tensors(models[0]).items()}
        for module in nn.ModuleList(models).modules():
            if isinstance(module, nn.RNNBase):  # for cuDNN it would move its weights, which are slices now
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]
        all_places = _places_of(models)
        slices: dict[int, nn.Parameter] = {}
        for whole, places in all_places:
            if id(whole) not in slices:
                part = slice_of(whole.detach(), strategy.dims.get(id(whole)), ranks.rank, ranks.count)
                slices[id(whole)] = nn.Parameter(part.clone(memory_format=torch.contiguous_format), whole.requires_grad)
            _assign(places, slices[id(whole)])
        super().__init__(models[0], ranks.device)
        for model in models[1:]:
            model.to(ranks.device)

        sharded = [(whole, places) for whole, places in all_places if id(whole) in strategy.dims]
        for whole, places in sharded:
            outline = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
            _assign(places, nn.Parameter(outline, whole.requires_grad))
        strategy.apply()
        #: Each sharded parameter that trains: its slice, and its DTensor.
        self._dtensors: list[tuple[Tensor, DTensor]] = []
        for whole, places in sharded:
            dtensor = self._as_dtensor(slices[id(whole)], whole)
            _assign(places, dtensor)
            if whole.requires_grad:
                self._dtensors.append((slices[id(whole)], dtensor))
        self._pooled = [(slices[key], factor) for key, factor in strategy.pooled.items() if slices[key].requires_grad]

        with torch.no_grad():
            strategy.run(lambda: torch.zeros(()))
            # In its first run, FSDP has moved each slice that is too short into padded memory.
            locals_ = [(own, dtensor.to_local()) for own, dtensor in self._dtensors]
        self._moved = [(own, local) for own, local in locals_ if own.data_ptr() != local.data_ptr()]

    def _as_dtensor(self, own: Tensor, whole: Tensor) -> DTensor:
        stride = torch.empty(whole.shape, device="meta").stride()
        dim = self._strategy.dims[id(whole)]
        cut = Replicate() if dim is None else Shard(dim)
        spread = DTensor.from_local(own.detach(), self._ranks.mesh, [cut], shape=whole.shape, stride=stride)
        return nn.Parameter(spread, whole.requires_grad)  # type: ignore[return-value]

    def run(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call a function that uses the module, and gives a loss. All ranks must."""
        for own, local in self._moved:
            local.detach().copy_(own.detach())
        return self._strategy.run(forward)

    @torch.no_grad()
    def collect_gradients(self) -> None:
        """After backward passes, leave in `parameters` the slices of the mean of the ranks' gradients."""
        for own, dtensor in self._dtensors:
            if isinstance(dtensor.grad, DTensor):
                own.grad = dtensor.grad.redistribute(placements=dtensor.placements).to_local().contiguous()
                dtensor.grad = None
        if not self._pooled:
            return
        used = self._ranks.exchange(bytes(own.grad is not None for own, _ in self._pooled))
        # A parameter that no rank used keeps no gradient.
        pooled = [pair for pair, *flags in zip(self._pooled, *used, strict=True) if any(flags)]
        parts = [(torch.zeros_like(own) if own.grad is None else own.grad).reshape(-1) for own, _ in pooled]
        if parts:
            sums = self._ranks.total(torch.cat(parts).to(self.layout.dtype())).split([len(part) for part in parts])
            for (own, factor), total in zip(pooled, sums, strict=True):
                own.grad = (total * factor).view_as(own).to(own.dtype)

    def gradient_norm(self) -> Tensor:
        """The norm of the whole model's gradient, in which a parameter that every rank has counts once."""
        squares = torch.zeros((), dtype=self.layout.dtype(), device=self.device)
        for entry, own in zip(self.layout.entries["parameters"], self.parameters, strict=True):
            if own.grad is not None and (self.dims[entry.name] is not None or not self._ranks.rank):
                squares += torch.linalg.vector_norm(own.grad, dtype=squares.dtype).square()
        return self._ranks.total(squares).sqrt()


_Places = list[tuple[nn.Module, str]]


def _places_of(models: Sequence[nn.Module]) -> list[tuple[nn.Parameter, _Places]]:
    """Each model's parameters, with the places that are tied to them. One that two models share comes twice."""
    found: dict[tuple[int, int], tuple[nn.Parameter, _Places]] = {}
    seen: set[nn.Module] = set()
    for index, model in enumerate(models):
        for _, owner in model.named_modules(memo=seen):
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                found.setdefault((index, id(parameter)), (parameter, []))[1].append((owner, name))
    return list(found.values())


def _assign(places: _Places, parameter: Tensor) -> None:
    for owner, name in places:
        setattr(owner, name, parameter)
