"""FedNova (Wang et al. 2020): a client that takes more steps does not pull the model further its way.

Each client divides its delta by its step length, and the master multiplies the mean delta by the mean step length.
"""

import torch

from fedloom.algorithm import Algorithm, Client, Server, Updates, Upload, sliceable
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors

#: Uploaded only where the master cannot work it out from each client's number of steps.
_STEP_LENGTH = "step-length"


class FedNova(Algorithm):
    needs_plain_mean = "fednova rescales the mean by step counts that no bound or median covers"
    needs_steps = True

    def check(self, job: Job) -> None:
        for key, optimizer in job.client.optimizers().items():
            options = optimizer.options
            if optimizer.name != "sgd" or options.get("nesterov") or options.get("dampening"):
                raise InputError(f"{key}: fednova's correction is defined for sgd with plain momentum alone")
            if not 0 <= options.get("momentum", 0) < 1:
                raise InputError(f"{key}: fednova needs a momentum below 1")

    def _step_length(self, steps: int, round: int) -> float:
        """The paper's ‖a‖₁: how many gradients' worth the client has moved."""
        rho = self.job.client.optimizer_at(round).options.get("momentum", 0)
        length = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
        return max(1.0, length)

    @sliceable
    def uploads(self) -> dict[str, Upload]:
        if self.sees_only_sums:
            return super().uploads() | {_STEP_LENGTH: Upload(1, "mean", self.layout.dtype())}
        return super().uploads()

    @sliceable
    def upload(self, client: Client) -> Tensors:
        changes = super().upload(client)
        delta = changes["parameters"]
        length = self._step_length(client.steps, client.round)
        delta.div_(length)
        if self.sees_only_sums:
            changes[_STEP_LENGTH] = torch.tensor([length], dtype=delta.dtype, device=delta.device)
        return changes

    def update(self, server: Server, updates: Updates) -> None:
        if self.sees_only_sums:
            mean_length = float(updates[_STEP_LENGTH])
        else:
            mean_length = sum(one.weight * self._step_length(one.steps, server.round) for one in updates.clients)
        updates["parameters"].mul_(mean_length)
        super().update(server, updates)
