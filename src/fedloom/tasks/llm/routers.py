"""The loss that keeps the experts of a mixture evenly used (Fedus et al. 2021), as transformers adds it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Balanced(NamedTuple):
    """A task's output, for a model that has a balancing loss."""

    values: Tensor
    penalty: Tensor


Output = Tensor | Balanced


def values_of(output: Output) -> Tensor:
    return output.values if isinstance(output, Balanced) else output


def with_penalty(loss: Tensor, output: Output) -> Tensor:
    return loss + output.penalty if isinstance(output, Balanced) else loss


def balancing_weight(config: Any) -> float:
    """The balancing loss's factor, or 0 if the config does not ask for it."""
    config = config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return 0.0
    if config.model_type == "dbrx":
        return config.ffn_config.moe_loss_weight
    return getattr(config, "router_aux_loss_coef", None) or getattr(config, "aux_loss_coef", None) or 0.0


def _up_to_last(wanted: Tensor) -> Tensor:
    """True in each row up to its last true place."""
    return wanted.flip(1).cumsum(1).flip(1) > 0


class Passes:
    """The forward passes of one batch. It keeps their balancing losses, if `weight` is not 0."""

    def __init__(self, model: nn.Module, weight: float = 0.0):
        self.model = model
        self.weight = weight
        self._losses: list[Tensor] = []
        self._sizes: list[Tensor] = []

    def logits(self, ids: Tensor, wanted: Tensor, **options: Any) -> Tensor:
        """One forward pass. Whatever follows a row's last `wanted` place is padding."""
        # Only the balancing loss needs to know the padding. A mask of ones costs nothing, and stops a warning.
        # It is not made from `ids`, or under vmap the model could not look at its values.
        mask = _up_to_last(wanted).long() if self.weight else torch.ones(ids.shape, dtype=ids.dtype, device=ids.device)
        result = self.model(input_ids=ids, attention_mask=mask, use_cache=False, **options)
        if self.weight and getattr(result, "aux_loss", None) is not None:
            self._losses.append(result.aux_loss.float())
            self._sizes.append(mask.sum())
        return result.logits

    def output(self, values: Tensor) -> Output:
        if not self._losses:
            return values
        sizes = torch.stack(self._sizes)
        return Balanced(values, self.weight * (torch.stack(self._losses) * sizes).sum() / sizes.sum())
