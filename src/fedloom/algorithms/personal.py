"""Algorithms that give each client a whole model of its own."""

from typing import Annotated

from pydantic import Field

from fedloom.algorithm import Client
from fedloom.algorithms.fedprox import FedProx
from fedloom.correction import Correction
from fedloom.model.flat import FlatModel
from fedloom.model.tensors import Tensors


class Ditto(FedProx):
    """Li et al. 2021. Beside its part in FedAvg, a client trains its own model, which is pulled towards the global."""

    keeps_client_state = True

    def __init__(self, mu: Annotated[float, Field(ge=0)] = 0.1) -> None:
        super().__init__(mu)

    def personalize(self, model: FlatModel, state: Tensors) -> None:
        model.load(state)  # a client's own model starts as the global one of its first round

    def train(self, client: Client) -> None:
        self.personalize(client.model, client.state)
        own = client.fresh_copy()
        own.scratch["pulled"] = True
        super().train(own)
        client.state |= client.model.weights()
        # Now its part in FedAvg, from the global model.
        client.model.reset()
        self.load(client.model, client.message)
        super().train(client)

    def gradient_correction(self, client: Client) -> Correction:
        return super().gradient_correction(client) if "pulled" in client.scratch else Correction()
