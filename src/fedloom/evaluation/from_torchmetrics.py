"""A torchmetrics object as a `SummedMetric`. Imported only for a task that has one."""

import copy
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from fedloom.errors import InputError

_USUAL_FIX = "Write it with stats() and compute(), from sums."


class FromTorchmetrics:
    """`stats` is what one batch adds to the metric's states, end to end."""

    def __init__(self, name: str, metric: Metric) -> None:
        self._name = name
        _check(f"the metric '{name}' ({type(metric).__name__})", metric)
        self._empty = metric.clone().cpu()
        self._empty.reset()
        self._start: dict[str, Any] = self._empty.metric_state
        self._running = self._empty.clone()

    def stats(self, output: Any, target: Any) -> Tensor:
        metric = self._running
        if isinstance(output, Tensor) and output.device != metric.device:
            metric.to(output.device)
        metric.reset()
        metric.update(output, target)
        added = []
        for key, start in self._start.items():
            state = torch.as_tensor(getattr(metric, key))
            if state.numel() != start.numel():
                raise InputError(
                    f"the metric '{self._name}' changes the size of its state '{key}' as it runs. "
                    "Give it one output, or write it with stats() and compute()."
                )
            added.append(state.cpu().double().flatten() - start.flatten())
        return torch.cat(added)

    def compute(self, total: Tensor) -> Any:
        metric = copy.copy(self._empty)
        parts = total.split([start.numel() for start in self._start.values()])
        for (key, start), part in zip(self._start.items(), parts, strict=True):
            state = start + part.view(start.shape)
            fractions = not start.is_floating_point() and bool(state.frac().any())  # as after `0 + loss`
            # A state may have grown to float64, and a difference of sums, as in R², needs all of those digits.
            setattr(metric, key, state if fractions or start.is_floating_point() else state.to(start.dtype))
        # The class's own method: that of the object would also gather the states of all ranks.
        return type(metric).compute(metric)


def _check(what: str, metric: Metric) -> None:
    if any(isinstance(inner, Metric) for inner in list(metric.modules())[1:]) or not metric.metric_state:
        raise InputError(
            f"{what} is made of other metrics, or has no state. Give each metric its own name in metrics(). "
            "To change what a metric is given, subclass it and override update()."
        )
    for key, state in metric.metric_state.items():
        if isinstance(state, list):
            fix = _USUAL_FIX
            if hasattr(metric, "thresholds"):
                fix = "Give it thresholds=, such as thresholds=1000."
            elif getattr(metric, "multidim_average", None) == "samplewise":
                fix = "Give it multidim_average='global'."
            raise InputError(f"{what} keeps every example in its state '{key}', which sites cannot add up. {fix}")
        if metric._reductions[key] is not dim_zero_sum:  # torchmetrics has no public way to ask
            raise InputError(f"{what} has the state '{key}', which is not a sum over batches. {_USUAL_FIX}")
