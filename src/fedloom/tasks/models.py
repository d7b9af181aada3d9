"""The usual networks of federated experiments, and layers that standardise a table without pooling its data."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

ImageModel = Literal["mlp", "lenet", "cnn", "resnet18", "resnet18-gn"]


def image_model(name: ImageModel, channels: int, side: int, classes: int) -> nn.Module:
    """A classifier of square images."""
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), *dense([channels * side * side, 200, 200, classes]))
    if name in ("resnet18", "resnet18-gn"):
        return _resnet18(channels, side, classes, group_norm=name == "resnet18-gn")
    make = _lenet if name == "lenet" else _cnn
    model = make(channels, side, classes)
    # A step of these two is quicker in this layout on a CPU. ResNet's is not.
    return model.to(memory_format=torch.channels_last)


def dense(widths: Sequence[int]) -> list[nn.Module]:
    """Linear layers with ReLUs between them."""
    layers: list[nn.Module] = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return layers[:-1]


def _lenet(channels: int, side: int, classes: int) -> nn.Module:
    """LeNet-5 (LeCun et al. 1998), with ReLU and max pooling. It pads 28 pixels to its 32."""
    padding = 2 if side < 32 else 0
    side = ((side + 2 * padding - 4) // 2 - 4) // 2
    return nn.Sequential(
        *_block(channels, 6, padding),
        *_block(6, 16, 0),
        nn.Flatten(),
        *dense([16 * side**2, 120, 84, classes]),
    )


def _cnn(channels: int, side: int, classes: int) -> nn.Module:
    """The CNN of the FedAvg paper (McMahan et al. 2017)."""
    return nn.Sequential(
        *_block(channels, 32, 2),
        *_block(32, 64, 2),
        nn.Flatten(),
        *dense([64 * (side // 4) ** 2, 512, classes]),
    )


def _block(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
    # Pooling first gives the same values, and leaves the ReLU a quarter of the work.
    return [nn.Conv2d(inputs, outputs, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()]


def _resnet18(channels: int, side: int, classes: int, *, group_norm: bool) -> nn.Module:
    from torchvision.models import resnet18  # The import takes seconds, and other models do not need it.

    model = resnet18(num_classes=classes, norm_layer=partial(nn.GroupNorm, 2) if group_norm else None)
    if side <= 64:
        # The ImageNet stem would leave a sixteenth of the pixels of an image that is small already.
        model.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    else:
        model.conv1 = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


class Standardize(nn.Module):
    """Scales the first `columns` inputs to mean 0 and variance 1, and puts the mean in place of NaN.

    It sums counts, values and squares while it trains. The server averages such buffers like
    BatchNorm's, so the moments become those of all sites together. Under weights by examples, a large
    site's rows then count for more, except in a secure sum. Unlike BatchNorm's, the moments never
    decay, and so they do not follow one site's data during its local steps.
    """

    sums: Tensor
    #: A secure sum adds up what the clients have added, since a weighted mean of counts would tell their sizes.
    fedloom_tallies = ("sums",)

    def __init__(self, columns: int):
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, columns, dtype=torch.float64))
        #: False under DP-SGD, where the sums are noisy ones that the trainer puts in.
        self.adds_up = True

    def forward(self, inputs: Tensor) -> Tensor:
        columns = self.sums.shape[1]
        x = inputs[:, :columns].to(self.sums.device).double()  # on the CPU, if the device has no float64
        if self.training and self.adds_up:
            self.sums += torch.stack([x.isfinite().sum(0), x.nansum(0), x.square().nansum(0)]).detach()
        mean, square = self.sums[1:] / self.sums[0]
        variance = square - mean.square()
        # A column that has been constant or absent so far tells nothing.
        scaled = torch.where(variance > 1e-12 * square, (x - mean) * variance.rsqrt(), 0).nan_to_num(0)
        return torch.cat([scaled.to(inputs.dtype).to(inputs.device), inputs[:, columns:]], dim=1)


class Scale(nn.Module):
    """Scales the inputs from `first` on by a known centre and spread for each, and puts the centre in place of NaN."""

    def __init__(self, first: int, pairs: Sequence[Sequence[float]]):
        super().__init__()
        self.first = first
        # These are no buffers, since they follow from the job and need not travel.
        self.centres = [centre for centre, _ in pairs]
        self.spreads = [spread for _, spread in pairs]

    def forward(self, inputs: Tensor) -> Tensor:
        end = self.first + len(self.centres)
        centres = torch.tensor(self.centres, dtype=inputs.dtype, device=inputs.device)
        spreads = torch.tensor(self.spreads, dtype=inputs.dtype, device=inputs.device)
        scaled = ((inputs[:, self.first : end] - centres) / spreads).nan_to_num(0)
        return torch.cat([inputs[:, : self.first], scaled, inputs[:, end:]], dim=1)


class FillGaps(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.nan_to_num(0)
