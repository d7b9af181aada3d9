"""The sum of single examples' gradients, each clipped, with noise."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.model.noise import add_noise
from fedloom.model.tensors import map_tensors
from fedloom.model.torch_private import hooks_suspended

#: The most values of gradients that are held at once.
_AT_ONCE = 1 << 23

LossOf = Callable[[Any], Tensor]


class _WithLoss(nn.Module):
    """`functional_call` swaps a module's parameters only while that module runs, and a task's loss may read them."""

    def __init__(self, model: nn.Module, loss_of: LossOf) -> None:
        super().__init__()
        self.model = model
        self.forward = loss_of


def most_together(parameters: Iterable[Tensor]) -> int:
    """How many examples' gradients may be held at once."""
    return max(1, _AT_ONCE // sum(parameter.numel() for parameter in parameters))


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Dense gradients. The parameters' own hooks are not called, since they are for a whole step's gradient."""
    with hooks_suspended(parameters):
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]


class ClippedSum:
    """Each example goes through the model as a batch of one, so none can change another's gradient.

    The sum is kept in units of `clip`, so that no value of `clip` can round the noise away.
    """

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], loss_of: LossOf, clip: float) -> None:
        self._model = model
        self._loss_of = loss_of
        self._clip = clip
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        sizes = [one.numel() for one in self._parameters]
        wide = any(one.itemsize > 4 for one in self._parameters)
        self._total = parameters[0].new_zeros(sum(sizes), dtype=torch.float64 if wide else torch.float32)
        self._parts = self._total.split(sizes)
        #: The examples that added nothing, since their gradient was not finite.
        self.dropped = 0

    def add_together(self, batch: Any) -> None:
        """Add a batch whose tensors have a row for each example. `vmap` raises for code that it cannot follow."""
        whole = _WithLoss(self._model, self._loss_of)
        names = {id(parameter): name for name, parameter in whole.named_parameters()}

        def loss(weights: dict[str, Tensor], example: Any) -> Tensor:
            return torch.func.functional_call(whole, weights, (map_tensors(lambda row: row[None], example),))

        weights = {names[id(parameter)]: parameter.detach() for parameter in self._parameters}
        for_each = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0), randomness="different")
        gradients, losses = for_each(weights, batch)
        if losses.requires_grad:  # that part of the gradient would be lost
            raise RuntimeError("the loss reaches a parameter by another way than through its module")
        self._add(gradients[name] for name in weights)

    def add_alone(self, example: Any) -> None:
        """Add a batch of one example."""
        gradients = gradients_of(self._loss_of(example), self._parameters)
        self._add(gradient[None] for gradient in gradients)

    def _add(self, gradients: Iterable[Tensor]) -> None:
        rows = [gradient.reshape(len(gradient), -1).to(self._total.dtype) for gradient in gradients]
        # vector_norm's own sum loses digits on long rows. The small term outweighs any square that underflows.
        norms = torch.stack([row.square().sum(1) for row in rows]).sum(0).sqrt() + 1e-12
        finite = norms.isfinite()
        if not finite.all():  # such a gradient would spoil the sum, and so show through any noise
            self.dropped += int((~finite).sum())
            rows = [row[finite] for row in rows]
            norms = norms[finite]
        # In units of `clip`, a gradient is divided by its norm or by `clip`, whichever is larger.
        factors = norms.clamp(min=min(self._clip, torch.finfo(norms.dtype).max)).reciprocal()
        for part, row in zip(self._parts, rows, strict=True):
            part.addmv_(row.T, factors)

    def finish(self, noise: float, key: bytes, expected: int, padding_rows: Mapping[int, int]) -> None:
        """Leave the noisy mean in each parameter's `grad`. `expected` is the mean size of a batch."""
        add_noise(self._total, noise, key)
        self._total.mul_(self._clip / expected)
        gradients = []
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            gradient = torch.empty_like(parameter).copy_(part.view(parameter.shape))
            if id(parameter) in padding_rows:
                gradient[padding_rows[id(parameter)]] = 0
            gradients.append(gradient)
        # Through autograd, so that the parameters' hooks act on it as they do on a batch's gradient.
        torch.autograd.backward(self._parameters, gradients)
