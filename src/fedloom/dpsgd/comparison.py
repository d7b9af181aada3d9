"""Whether a batch's gradient is made of its examples' own. DP-SGD has only those, so it could not learn the rest."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

#: A prime, so that no layer's rows line up in it and cancel.
_WIDTH = 1021
#: A gradient with a smaller norm may be nothing but rounding.
_NEGLIGIBLE = 1e-5
_LEAST_SHARE = 1e-4


def folded(gradients: Iterable[Tensor]) -> Tensor:
    """A short vector that is linear in the gradient, so that several of a large model's fit in memory."""
    total = torch.zeros(_WIDTH, dtype=torch.float64)
    for gradient in gradients:
        values = gradient.flatten().float()
        rows = functional.pad(values, (0, -len(values) % _WIDTH)).view(-1, _WIDTH)
        total = total.roll(len(values) % _WIDTH) + rows.sum(0).cpu().double()
    return total


def is_close(one: Tensor, other: Tensor, scale: Tensor, tolerance: float) -> bool:
    return bool((one - other).norm() <= tolerance * scale + _NEGLIGIBLE)


def vanishes_alone(whole: Tensor, singles: Sequence[Tensor]) -> bool:
    """Whether the batch has a gradient, and none of its examples has one by itself."""
    return bool(whole.norm() > _NEGLIGIBLE and all(one.norm() <= _NEGLIGIBLE * whole.norm() for one in singles))


def is_mean_or_sum(whole: Tensor, singles: Sequence[Tensor], tolerance: float) -> bool:
    """The mean may leave out the examples that have no gradient, as it does those with an ignored label."""
    rows = torch.stack(list(singles))
    norms = rows.norm(dim=1)
    with_gradient = max(1, int(norms.count_nonzero()))
    divisors = {1, *range(with_gradient, len(rows) + 1)}
    return any(is_close(whole * divisor, rows.sum(0), norms.sum(), tolerance) for divisor in divisors)


def is_weighted_mean(whole: Tensor, singles: Sequence[Tensor], tolerance: float) -> bool:
    """Whether `whole` is a mean with a share for each example, as a mean over all of a batch's tokens is."""
    rows = torch.stack(list(singles))
    scale = rows.norm(dim=1).mean()
    even = torch.full((len(rows),), 1 / len(rows), dtype=rows.dtype)
    # The shares nearest to even ones, which also add up to one, since the centred rows add up to zero.
    centred = rows - rows.mean(0)
    shares = even + torch.linalg.pinv(centred.T, rtol=1e-6) @ (whole - rows.mean(0))
    all_count = bool((shares[rows.any(1)] > _LEAST_SHARE).all() and (shares > -tolerance).all())
    return all_count and is_close(whole, shares @ rows, scale, tolerance)
