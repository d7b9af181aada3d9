"""A client in training, as an algorithm sees it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from fedloom.flat import FlatModel
from fedloom.tensors import Tensors


class Client(Protocol):
    id: str
    round: int
    examples: int
    #: The steps begun so far in this round.
    steps: int
    #: The worker's resident model: `model.module` is the `nn.Module`, `model.parameters` what trains.
    model: FlatModel
    #: What `Algorithm.broadcast` sent, on the model's device. All clients share it: do not change it.
    message: Tensors
    #: Kept by the master from round to round if the algorithm sets `keeps_client_state`. Empty at first.
    state: Tensors
    #: Anything to carry from one of the algorithm's methods to the next. Gone with the client.
    scratch: dict[str, Any]
    #: Events to count. The round's totals go into its metrics line under "counts".
    counts: Counter[str]

    @property
    def optimizer(self) -> Optimizer:
        """The job's client optimizer, at this round's learning rate. Made at first use."""

    @property
    def lr(self) -> float:
        """This round's learning rate."""

    def batches(self) -> Iterator[Any]:
        """One batch for each local step, to hand to `backward` or `loss`. Seeds the step."""

    def backward(self, batch: Any) -> Tensor:
        """Replace the gradients with this batch's, clipped if the job says so, and give its loss."""

    def loss(self, batch: Any) -> Tensor:
        """The batch's loss, with no gradients. The first pass over a batch is the one in the metrics."""

    def discard(self) -> None:
        """Keep the current batch out of the training metrics."""
