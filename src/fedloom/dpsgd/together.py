"""Many examples' gradients from one pass.

The forward pass runs under `vmap`, where each example is a batch of one and none can change another's gradient. The
functions in `layers.py` get their weights detached, and are *tapped*: their inputs are kept, and autograd gives the
gradients of their outputs. Any other parameter gets a view of its own for each example, and so a whole gradient.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, disable_saved_tensors_hooks, get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedloom.dpsgd.factors import Factored, Gradients, Product, Whole
from fedloom.dpsgd.layers import RULES, Call
from fedloom.model import torch_private
from fedloom.model.batched import Slots, for_each_row
from fedloom.model.tensors import tensors_in
from fedloom.model.vmap_rules import UnbatchableError

LossOf = Callable[[Any], Tensor]
_NEEDS_GRADIENT = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class _Tap(NamedTuple):
    call: Call
    #: The call's input for each example, and its version at the time.
    inputs: Tensor
    version: int
    output: GradientEdge


class _Tapping(TorchFunctionMode):
    """Make it inside the vmap."""

    def __init__(self, tapped: Collection[int], examples: int, anchor: Tensor) -> None:
        """`tapped` has the parameters' ids. `anchor` is a zero that needs a gradient."""
        self._tapped = tapped
        self._examples = examples
        self._anchor = anchor
        self._level = torch_private.transform_level()
        self.taps: list[_Tap] = []
        #: How many values the pass has computed for one example.
        self.values = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == _NEEDS_GRADIENT:  # a batched tensor denies it, and a model would then skip its hooks
            return torch_private.behind(args[0]).requires_grad
        call = RULES[function](*args, **kwargs) if function in RULES else None
        result = self._tap(call, function, args, kwargs) if call and self._may_tap(call) else function(*args, **kwargs)
        if isinstance(result, Tensor) and not torch_private.is_view(torch_private.behind(result)):
            self.values += result.numel()
        return result

    def _may_tap(self, call: Call) -> bool:
        if not torch.is_grad_enabled() or torch_private.transform_level() != self._level:
            return False
        return id(call.weight) in self._tapped or id(call.bias) in self._tapped

    def _tap(self, call: Call, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        def detached(value: Any) -> Any:
            is_ours = value is call.weight or value is call.bias
            return value.detach() if is_ours and id(value) in self._tapped else value

        output = function(*map(detached, args), **{name: detached(value) for name, value in kwargs.items()})
        is_usual = call.bias is None or call.bias.shape == (output.shape[call.features],)
        if not is_usual or call.input is call.weight or not output.is_floating_point():
            return function(*args, **kwargs)
        with torch_private.without_function_dispatch(), torch_private.outside_transform():
            inputs = self._rows(call.input).detach()
            # The sum is no view, so its place in the graph stays if the model goes on to change it in place.
            outputs = self._rows(output) + self._anchor
            self.taps.append(_Tap(call, inputs, torch_private.version(inputs), get_gradient_edge(outputs)))
        return torch_private.as_batched(outputs, 0, self._level)

    def _rows(self, tensor: Tensor) -> Tensor:
        rows = torch_private.rows_of(tensor, self._level)
        return tensor.expand(self._examples, *tensor.shape) if rows is None else rows


@contextmanager
def _only_what_vmap_batches() -> Iterator[None]:
    """A checkpoint would repeat its pass outside the vmap. Fused attention has no batched form on a CPU."""
    no_checkpoints = disable_saved_tensors_hooks("it does not follow a checkpoint")
    with warnings.catch_warnings(), no_checkpoints, sdpa_kernel(SDPBackend.MATH):
        warnings.filterwarnings("error", "There is a performance drop")
        yield


class Together:
    """It raises for code that `vmap` cannot follow. It learns which parameters have uses that cannot be tapped."""

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], dtype: torch.dtype) -> None:
        self._model = model
        self._parameters = parameters
        self._dtype = dtype
        self._leave_untapped([])
        #: How many values the latest pass has computed for each example.
        self.values = 0

    def _leave_untapped(self, parameters: list[Tensor]) -> None:
        self._untapped = parameters
        self._slots = Slots(self._model, parameters)
        untapped = set(map(id, parameters))
        self._tapped = {id(one): one for one in self._parameters if id(one) not in untapped}

    @property
    def whole_values(self) -> int:
        """The size of an example's gradient for the parameters that are not tapped."""
        return sum(parameter.numel() for parameter in self._untapped)

    def gradients(self, loss_of: LossOf, batches: Any, weights: Tensor) -> list[Gradients | None]:
        """For each parameter, each example's gradient times its weight. None for one that the loss does not use.

        Row i of each tensor in `batches` belongs to example i's batch of one.
        """
        while True:
            copies = [one.detach().expand(len(weights), *one.shape).requires_grad_() for one in self._untapped]
            losses, taps = self._forward(loss_of, batches, copies, len(weights))
            wanted: list[Any] = [*self._parameters, *copies, *(tap.output for tap in taps)]
            with torch_private.hooks_suspended(self._parameters):
                found = iter(torch.autograd.grad(losses, wanted, weights.to(losses), allow_unused=True))
            # A parameter itself gets a gradient only from a use that is neither tapped nor given a copy.
            missed = [parameter for parameter in self._parameters if next(found) is not None]
            if not missed:
                break
            if any(id(parameter) not in self._tapped for parameter in missed):
                raise UnbatchableError("the loss reaches a parameter by another way than through its module")
            self._leave_untapped([*self._untapped, *missed])
        whole = {id(parameter): next(found) for parameter in self._untapped}
        gradients = self._from_taps([(tap, outward) for tap, outward in zip(taps, found, strict=True)])
        gradients |= {key: Whole(self._flat(rows)) for key, rows in whole.items() if rows is not None}
        return [gradients.get(id(parameter)) for parameter in self._parameters]

    def _forward(self, loss_of: LossOf, batches: Any, copies: list[Tensor], examples: int) -> tuple[Tensor, list[_Tap]]:
        if any(tensor.shape[:1] != (examples,) for tensor in tensors_in(batches)):
            raise UnbatchableError("a tensor of the batch has no row for each example")
        anchor = torch.zeros((), device=self._parameters[0].device, requires_grad=True)
        modes = []

        def loss(given: Any) -> Tensor:
            batch, own = given
            modes.append(_Tapping(self._tapped, examples, anchor))
            with self._slots.holding(own), modes[0]:
                return loss_of(batch)

        with _only_what_vmap_batches():
            losses = for_each_row(loss, (batches, copies), anchor.device)
        self.values = modes[0].values
        return losses, modes[0].taps

    def _flat(self, rows: Tensor) -> Tensor:
        return rows.to_dense().reshape(len(rows), -1).to(self._dtype)

    def _from_taps(self, taps: list[tuple[_Tap, Tensor | None]]) -> dict[int, Gradients]:
        uses = defaultdict(list)
        sums: dict[int, Tensor] = {}
        for tap, outward in taps:
            if outward is None:
                continue
            outward = outward.movedim(tap.call.features, -1).to(self._dtype)
            outward = outward.reshape(len(outward), -1, outward.shape[-1])
            if id(tap.call.weight) in self._tapped:
                uses[id(tap.call.weight)].append((tap, outward))
            if (key := id(tap.call.bias)) in self._tapped:
                rows = outward[:, 0] if outward.shape[1] == 1 else outward.sum(1)
                sums[key] = sums[key] + rows if key in sums else rows
        gradients: dict[int, Gradients] = {key: Whole(rows) for key, rows in sums.items()}
        for key, own in uses.items():  # one by one, since a convolution's patches are large until this drops them
            gradients[key] = Factored([self._product(*use) for use in own], len(self._tapped[key])).smallest()
        return gradients

    def _product(self, tap: _Tap, outward: Tensor) -> Product:
        if torch_private.version(tap.inputs) != tap.version:
            raise UnbatchableError("the model changes a layer's input in place, after the layer has read it")
        inputs = tap.inputs.to(self._dtype) if tap.inputs.is_floating_point() else tap.inputs
        return tap.call.product(inputs, outward)
