"""A metric's value that is a curve, and not a number."""

from dataclasses import dataclass
from typing import Any

import torch

from fedloom.errors import InputError

#: Curves are part of each checkpoint.
MAX_POINTS = 2000


@dataclass(frozen=True, eq=False)
class Curve:
    """What a summed metric's `compute` may give in place of a number. The report draws it.

    `x` and `y` are lists, arrays or tensors of one length, and so are `low` and `high`, the edges of a band.
    """

    x: Any
    y: Any
    low: Any = None
    high: Any = None
    x_label: str = ""
    y_label: str = ""

    def plain(self, name: str) -> dict[str, Any]:
        """As JSON data, without the points that are not finite. `name` is the metric's."""
        has_band = self.low is not None or self.high is not None
        keys = ("x", "y", "low", "high") if has_band else ("x", "y")
        try:
            rows = torch.stack([torch.as_tensor(getattr(self, key), dtype=torch.float64).cpu() for key in keys])
        except (TypeError, ValueError, RuntimeError):
            rows = torch.empty(0)
        if rows.ndim != 2 or rows.shape[1] > MAX_POINTS:
            raise InputError(
                f"the metric '{name}' gave a Curve whose {', '.join(keys)} are not lists of numbers of one length, "
                f"up to {MAX_POINTS:,}."
            )
        finite = rows[:, rows.isfinite().all(0)].tolist()
        points = {key: [float(f"{value:.6g}") for value in row] for key, row in zip(keys, finite, strict=True)}
        return points | {"x_label": str(self.x_label), "y_label": str(self.y_label)}
