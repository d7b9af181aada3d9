"""FedDyn (Acar et al. 2021): a regulariser that changes until each client's optimum is the global one."""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from fedloom.algorithm import Client, Correction, Server, Updates
from fedloom.algorithms.corrected import Corrected
from fedloom.algorithms.fedprox import pull
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors


class FedDyn(Corrected):
    _needs_plain_mean = "feddyn's corrections reach the model past any bound or median"
    _like_parameters = ("parameters", "variate")

    def __init__(self, alpha: Annotated[float, Field(gt=0)] = 0.01) -> None:
        self.alpha = alpha

    def check(self, job: Job) -> None:
        super().check(job)
        if job.compression:
            raise InputError("feddyn's master must add up the very deltas that its clients do. Remove compression.")

    def train(self, client: Client) -> None:
        client.scratch["corrections"] = self.layout.split(self._own(client))
        super().train(client)

    def gradient(self, client: Client, batch: Any) -> Tensor:
        loss = super().gradient(client, batch)
        pull(client, self.alpha)
        for parameter, correction in zip(client.model.parameters, client.scratch["corrections"], strict=True):
            if parameter.grad is not None:
                parameter.grad.sub_(correction)
            elif correction.any():  # unused in this round, but not in an earlier one
                parameter.grad = correction.to(parameter.dtype).neg()
        return loss

    def _correction(self, client: Client) -> Correction:
        return Correction(self.alpha, -self._own(client))

    def upload(self, client: Client) -> Tensors:
        changes = super().upload(client)
        self._own(client).add_(changes["parameters"], alpha=self.alpha)
        return changes

    def update(self, server: Server, updates: Updates) -> None:
        if any(client.repeats > 1 for client in updates.clients):
            raise InputError("feddyn cannot count a client twice in a round. Have select() name each one once.")
        # Each correction has grown by α times its client's delta, so their sum follows from the mean delta.
        uniform = self._weight(2) == 1  # it then needs no sizes, which secure aggregation hides
        weight = len(updates.clients) if uniform else sum(client.examples for client in updates.clients)
        server.state[self._sum].add_(updates["parameters"], alpha=self.alpha * weight)
        updates["parameters"].add_(self._mean(server), alpha=1 / self.alpha)
        super().update(server, updates)
