"""The server optimizers of Reddi et al. 2021, Adaptive Federated Optimization.

Unlike torch's they have no bias correction, and v starts at τ².
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class FedAdam(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[Tensor], lr: float = 0.01, betas: tuple[float, float] = (0.9, 0.99), tau: float = 1e-3
    ) -> None:
        if not (lr >= 0 and tau > 0 and len(betas) == 2 and all(0 <= beta < 1 for beta in betas)):
            raise ValueError(f"needs lr >= 0, tau > 0 and betas in [0, 1), not {lr}, {tau} and {betas}")
        super().__init__(params, {"lr": lr, "betas": betas, "tau": tau})

    def _advance(self, v: Tensor, square: Tensor, beta2: float) -> None:
        v.lerp_(square, 1 - beta2)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (beta1, beta2), tau = group["betas"], group["tau"]
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state.update(m=torch.zeros_like(parameter), v=torch.full_like(parameter, tau**2))
                state["m"].lerp_(parameter.grad, 1 - beta1)
                self._advance(state["v"], parameter.grad.square(), beta2)
                parameter.addcdiv_(state["m"], state["v"].sqrt().add_(tau), value=-group["lr"])


class FedYogi(FedAdam):
    def _advance(self, v: Tensor, square: Tensor, beta2: float) -> None:
        v.addcmul_(square, (v - square).sign_(), value=beta2 - 1)


class FedAdagrad(FedAdam):
    def __init__(self, params: Iterable[Tensor], lr: float = 0.01, beta1: float = 0.0, tau: float = 1e-3) -> None:
        super().__init__(params, lr, (beta1, 0.0), tau)

    def _advance(self, v: Tensor, square: Tensor, beta2: float) -> None:
        v.add_(square)
