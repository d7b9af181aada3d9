"""Algorithms that give each client a whole model of its own."""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from fedloom.algorithm import Client
from fedloom.algorithms.fedprox import FedProx
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors


class Ditto(FedProx):
    """Li et al. 2021. Beside its part in FedAvg, a client trains its own model, which is pulled towards the global."""

    keeps_client_state = True

    def __init__(self, mu: Annotated[float, Field(ge=0)] = 0.1) -> None:
        super().__init__(mu)

    def check(self, job: Job) -> None:
        super().check(job)
        if job.client.local:
            raise InputError("with ditto, each client has a whole model of its own already. Remove client.local.")

    def personalize(self, model: FlatModel, state: Tensors) -> None:
        model.load(state)  # a client's own model starts as the global one of its first round

    def train(self, client: Client) -> None:
        self.personalize(client.model, client.state)
        own = client._twin()
        own.scratch["pulled"] = True
        super().train(own)
        client.state |= client.model.weights()
        client.model.reset()
        self.load(client.model, client.message)
        super().train(client)

    def gradient(self, client: Client, batch: Any) -> Tensor:
        return super().gradient(client, batch) if "pulled" in client.scratch else client.backward(batch)
