"""FedNova (Wang et al. 2020): a client that takes more steps does not pull the model further its way."""

from fedloom.algorithm import Algorithm, Client, Server, Updates
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors


class FedNova(Algorithm):
    _needs_plain_mean = "fednova rescales the mean by step counts that no bound or median covers"
    _needs_steps = True

    def check(self, job: Job) -> None:
        if job.secure:
            raise InputError("fednova reads each client's number of steps, which server.aggregate: secure hides.")
        for key, optimizer in job.client.optimizers().items():
            options = optimizer.options
            if optimizer.name != "sgd" or options.get("nesterov") or options.get("dampening"):
                raise InputError(f"{key}: fednova's correction is defined for sgd with plain momentum alone")
            if not 0 <= options.get("momentum", 0) < 1:
                raise InputError(f"{key}: fednova needs a momentum below 1")
            if options.get("momentum") and job.client.state != "reset":
                raise InputError("fednova's correction assumes that momentum starts at zero: use client.state: reset")

    def _length(self, steps: int, round: int) -> float:
        """The paper's ‖a‖₁: how many gradients' worth the client has moved."""
        rho = self.job.client.optimizer_at(round).options.get("momentum", 0)
        return max(1.0, (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho))

    def upload(self, client: Client) -> Tensors:
        changes = super().upload(client)
        changes["parameters"].div_(self._length(client.steps, client.round))
        return changes

    def update(self, server: Server, updates: Updates) -> None:
        updates["parameters"].mul_(sum(c.weight * self._length(c.steps, server.round) for c in updates.clients))
        super().update(server, updates)
