"""What DP-SGD refuses once the model or the clients' sizes are known. What a job's keys decide is in `refusals/`."""

from collections.abc import Iterable

from torch import nn

from fedloom.errors import InputError, UnskippableError
from fedloom.model import torch_private

KEY = "privacy.unit: example or person"


class UnfitError(UnskippableError):
    """What a task does rules out DP-SGD, whatever its data."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"with {KEY}, {problem}")


def check_layers(model: nn.Module) -> None:
    """Refuse the layers whose class shows that they mix examples. A worker finds the others by trying the model."""
    for name, layer in model.train().named_modules():
        statistics = getattr(layer, "running_mean", None) is not None
        if isinstance(layer, torch_private.BatchNorm) and (layer.training or not statistics):
            raise InputError(
                f"with {KEY}, no layer may mix examples, as the BatchNorm '{name}' does. Use GroupNorm or LayerNorm "
                "(for a built-in task, task.model: resnet18-gn), or keep a pretrained one in eval mode."
            )
        if layer.training and statistics:
            raise InputError(
                f"with {KEY}, no noise would cover the statistics of the layer '{name}'. "
                "Give it track_running_stats=False."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.scale_grad_by_freq:
            raise InputError(
                f"with {KEY}, no layer may mix examples, and '{name}' counts each word over the whole batch. "
                "Remove its scale_grad_by_freq."
            )


def loose_delta(key: str, delta: float, sizes: Iterable[int], hidden: bool) -> str:
    """Why this δ protects nobody among clients of these sizes, if so: it would allow some example to be published.

    Where sizes are `hidden`, their sum is rounded up to a power of two. Else a master could find it by trying each δ.
    """
    examples = 0
    for size in sizes:
        examples += size
        bound = 1 << (examples - 1).bit_length() if hidden and examples else examples
        if delta * bound >= 1:
            return (
                f"{key}: a δ of {delta:g} would allow some example to be published whole. Set it well below 1 over "
                f"the site's number of examples, such as {min(delta / 100, 1e-6):.0e}."
            )
    return ""
