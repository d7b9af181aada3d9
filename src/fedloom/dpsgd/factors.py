"""One parameter's gradient for each of some examples, held in whichever form is smaller.

A linear layer's gradient is a product of two thin factors: its inputs, and the gradients of its outputs. The norm
follows from the factors (ghost clipping, Li et al. 2022), and so does the clipped sum, with no second backward pass
(book-keeping, Bu et al. 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

#: It outweighs all the squares that underflow in one sum.
_UNDERFLOW = 1e-30
#: What rounding may take from a sum whose terms cancel, in units of the terms' size and the dtype's epsilon.
_ROUNDING = 8
_SHORT_ROW = 1024


@dataclass(frozen=True)
class Whole:
    """A flat gradient in each row."""

    rows: Tensor

    def joined(self, start: int, stop: int, count: int) -> "Whole":
        """The sums of each `count` successive gradients between `start` and `stop`."""
        return Whole(self.rows[start:stop].unflatten(0, (-1, count)).sum(1))

    def only(self, chosen: Tensor) -> "Whole":
        return Whole(self.rows[chosen])

    def squared_norms(self) -> Tensor:
        return _squares(self.rows)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        total.addmv_(self.rows.T, weights)


class Product(NamedTuple):
    """One use of a matrix. Example i's gradient is `left[i].T @ right[i]`, with a row in each for every position.

    For an embedding, `left` has the ids, each of which stands for a one-hot row.
    """

    left: Tensor
    right: Tensor

    @property
    def looks_up(self) -> bool:
        return not self.left.is_floating_point()

    def to(self, dtype: torch.dtype) -> "Product":
        return Product(self.left if self.looks_up else self.left.to(dtype), self.right.to(dtype))


@dataclass(frozen=True)
class Factored:
    """The sum of a matrix's uses. A tied or reused one has several."""

    uses: Sequence[Product]
    height: int

    @property
    def _positions(self) -> int:
        return sum(use.right.shape[1] for use in self.uses)

    @property
    def _size(self) -> int:
        return self.height * self.uses[0].right.shape[2]

    def smallest(self) -> "Factored | Whole":
        """With many positions, as a convolution or LoRA has, the gradients take less room than their factors."""
        held = sum(use.left[0].numel() + use.right[0].numel() for use in self.uses)
        return self if max(held, self._positions**2) < self._size else self._whole()

    def _whole(self) -> Whole:
        total = None
        for left, right in self.uses:
            if left.is_floating_point():
                one = left.mT @ right
            else:
                starts = self.height * torch.arange(len(left), device=left.device)
                one = right.new_zeros(len(left) * self.height, right.shape[2])
                one.index_add_(0, (left + starts[:, None]).flatten(), right.flatten(0, 1))
            one = one.reshape(len(left), -1)
            total = one if total is None else total.add_(one)
        assert total is not None
        return Whole(total)

    def joined(self, start: int, stop: int, count: int) -> "Factored | Whole":
        """The sums of each `count` successive gradients between `start` and `stop`."""

        def join(factor: Tensor) -> Tensor:
            return factor[start:stop].unflatten(0, (-1, count)).flatten(1, 2)

        return Factored([Product(*map(join, use)) for use in self.uses], self.height).smallest()

    def only(self, chosen: Tensor) -> "Factored":
        return Factored([Product(left[chosen], right[chosen]) for left, right in self.uses], self.height)

    def squared_norms(self) -> Tensor:
        """Never too small, whatever the factors are. Else a master could craft weights that get past the clip."""
        rights = torch.cat([_squares(use.right) for use in self.uses], 1) + _UNDERFLOW
        lefts = torch.cat([_squares_of_left(use) for use in self.uses], 1) + _UNDERFLOW
        if self._positions == 1:
            return (lefts * rights)[:, 0]
        # Positions may cancel, and a long dot product is rounded once for each term, so these are in float64.
        wide = rights.dtype if rights.device.type == "mps" else torch.float64
        terms = self.height + self.uses[0].right.shape[2] + self._positions
        lost = _ROUNDING * torch.finfo(rights.dtype).eps + terms * torch.finfo(wide).eps
        rounding = (lefts * rights).sqrt().sum(1).square() * lost
        squares = (rounding + (lefts + rights).sum(1) * (self._positions * _UNDERFLOW)).to(wide)
        for one, other in product([use.to(wide) for use in self.uses], repeat=2):
            squares += (_left_products(one, other) * (one.right @ other.right.mT)).sum((1, 2))
        return squares.to(rights.dtype)

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        matrix = total.view(self.height, -1)
        for use in self.uses:
            right = (use.right * weights[:, None, None]).flatten(0, 1)
            if use.looks_up:
                matrix.index_add_(0, use.left.flatten(), right)
            else:
                matrix.addmm_(use.left.flatten(0, 1).T, right)


Gradients = Whole | Factored


def _squares(rows: Tensor) -> Tensor:
    if rows.shape[-1] <= _SHORT_ROW:
        return torch.linalg.vector_norm(rows, dim=-1).square_()
    return rows.square().sum(-1)  # vector_norm is quicker, but its own sum loses digits on long rows


def _squares_of_left(use: Product) -> Tensor:
    return use.right.new_ones(use.left.shape) if use.looks_up else _squares(use.left)


def _left_products(one: Product, other: Product) -> Tensor:
    """The dot products of the rows of one use's left factor with those of the other's."""
    if one.looks_up and other.looks_up:
        return one.left[:, :, None] == other.left[:, None, :]
    if one.looks_up:
        return _left_products(other, one).mT
    if other.looks_up:
        return one.left.gather(2, other.left[:, None, :].expand(-1, one.left.shape[1], -1))
    return one.left @ other.left.mT
