"""The sum of the gradients of single examples or persons, each clipped, with noise."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor

from fedloom.dpsgd.factors import Gradients, Whole
from fedloom.model.noise import add_noise
from fedloom.model.torch_private import hooks_suspended, tensor_hooks

#: For each parameter, the gradients of some examples. None stands for zeros.
ByParameter = Sequence[Gradients | None]


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Dense gradients. The parameters' own hooks are not called, since they are for a whole step's gradient."""
    with hooks_suspended(parameters):
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]


def dtype_of_sum(parameters: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(one.itemsize > 4 for one in parameters) else torch.float32


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """Its rounding could make a norm too small."""
    matmul = torch.backends.cuda.matmul
    if device.type != "cuda" or not matmul.allow_tf32:
        yield
        return
    matmul.allow_tf32 = False
    try:
        yield
    finally:
        matmul.allow_tf32 = True


class ClippedSum:
    """The sum is kept in units of `clip`, so that no value of `clip` can round the noise away."""

    def __init__(self, parameters: Sequence[Tensor], clip: float) -> None:
        self._clip = clip
        self._parameters = parameters
        self._sizes = [one.numel() for one in parameters]
        self._total = parameters[0].new_zeros(sum(self._sizes), dtype=dtype_of_sum(parameters))
        self._parts = self._total.split(self._sizes)
        #: The examples or persons that added nothing, since their gradient was not finite.
        self.dropped = 0

    def add_each(self, gradients: ByParameter, counts: Sequence[int]) -> None:
        """Clip the sum of the first `counts[0]` gradients, that of the next `counts[1]`, and so on, and add them."""
        if max(counts) == 1:
            self._add(gradients)
            return
        start = 0
        for count, equal in groupby(counts):
            stop = start + count * len(list(equal))
            self._add([one and one.joined(start, stop, count) for one in gradients])
            start = stop

    def add_one(self, passes: Iterable[tuple[ByParameter, int]]) -> None:
        """Clip the sum of all gradients of these passes, and add it. Each comes with its number of examples."""
        parts = torch.zeros_like(self._total).split(self._sizes)
        for gradients, examples in passes:
            for part, one in zip(parts, gradients, strict=True):
                if one:
                    one.add_to(part, part.new_ones(examples))
        self._add([Whole(part[None]) for part in parts])

    def _add(self, gradients: ByParameter) -> None:
        used = [(part, one) for part, one in zip(self._parts, gradients, strict=True) if one]
        if not used:
            return
        with _without_tf32(self._total.device):
            # The small term outweighs any square that underflows.
            norms = torch.stack([one.squared_norms() for _, one in used]).sum(0).sqrt() + 1e-12
            finite = norms.isfinite()
            if not finite.all():  # such a gradient would spoil the sum, and so show through any noise
                self.dropped += int((~finite).sum())
                used = [(part, one.only(finite)) for part, one in used]
                norms = norms[finite]
            # In units of `clip`, a gradient is divided by its norm or by `clip`, whichever is larger.
            factors = norms.clamp(min=min(self._clip, torch.finfo(norms.dtype).max)).reciprocal()
            for part, one in used:
                one.add_to(part, factors)

    def finish(self, noise: float, key: bytes, expected: int, padding_rows: Mapping[int, int]) -> None:
        """Leave the noisy mean in each parameter's `grad`. `expected` is the mean size of a batch."""
        add_noise(self._total, noise, key)
        self._total.mul_(self._clip / expected)
        for parameter, part in zip(self._parameters, self._parts, strict=True):
            gradient = part.view(parameter.shape)
            if gradient.dtype != parameter.dtype or gradient.stride() != parameter.stride():
                gradient = torch.empty_like(parameter).copy_(gradient)
            if id(parameter) in padding_rows:
                gradient[padding_rows[id(parameter)]] = 0
            if tensor_hooks(parameter):  # they must act on it as they do on a batch's gradient
                parameter.backward(gradient)
            else:
                parameter.grad = gradient
