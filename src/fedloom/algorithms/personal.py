"""Algorithms that give each client a model of its own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field, PositiveInt
from torch import Tensor

from fedloom.algorithm import Algorithm, Client
from fedloom.algorithms.fedprox import FedProx
from fedloom.correction import Correction
from fedloom.errors import InputError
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


@contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True


class FedRep(Algorithm):
    """Collins et al. 2021. A client trains its own head on the shared body, and then the body under that head.

    The head is `client.local`. Loading a job that has none sets that key to the last layer.
    """

    def __init__(self, head_passes: PositiveInt = 1) -> None:
        """The head goes through the round's batches `head_passes` times, and the body once."""
        self.head_passes = head_passes

    def train(self, client: Client) -> None:
        body = client.model.parameters
        head = client.model.trained[len(body) :]
        if not head:
            raise InputError("fedrep needs a trainable head, and client.local matches only buffers. Name a layer.")
        own = client.fresh_copy()
        with _frozen(body):
            for _ in range(self.head_passes):
                super().train(own)
        with _frozen(head):
            super().train(client)
