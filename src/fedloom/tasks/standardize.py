"""Standardise a table's columns without anyone seeing the pooled data."""

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """Scales the first `columns` inputs to mean 0 and variance 1, and puts the mean in place of NaN.

    It sums counts, values and squares while it trains. The server averages such buffers like
    BatchNorm's, so the moments become those of all sites together. Unlike BatchNorm's, they never
    decay, and so they do not follow one site's data during its local steps.
    """

    sums: Tensor

    def __init__(self, columns: int):
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, columns, dtype=torch.float64))

    def forward(self, inputs: Tensor) -> Tensor:
        columns = self.sums.shape[1]
        x = inputs[:, :columns].double()
        if self.training:
            self.sums += torch.stack([x.isfinite().sum(0), x.nansum(0), x.square().nansum(0)]).detach()
        mean, square = self.sums[1:] / self.sums[0]
        variance = square - mean.square()
        # A column that has been constant or absent so far tells nothing.
        scaled = torch.where(variance > 1e-12 * square, (x - mean) * variance.rsqrt(), 0).nan_to_num(0)
        return torch.cat([scaled.to(inputs.dtype), inputs[:, columns:]], dim=1)


class FillGaps(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.nan_to_num(0)
