"""What a round's clients sent, as an algorithm sees it."""

from dataclasses import dataclass, field
from typing import Any

from fedloom.tensors import Tensors


@dataclass
class ClientResult:
    id: str
    examples: int
    steps: int
    #: The client's mean training loss, and its other training metrics.
    metrics: dict[str, float] = field(default_factory=dict)
    #: The metric that softmax weighting reads.
    score: float = 0.0
    #: Its share of the round's mean. The shares add up to 1.
    weight: float = 0.0
    #: Its own uploads, those declared with `reduce="each"`.
    tensors: Tensors = field(default_factory=dict)


@dataclass
class Updates:
    #: The clients that count, in a fixed order.
    clients: list[ClientResult]
    #: The reduced uploads by name, valid until `Algorithm.update` returns. May be changed in place.
    tensors: Tensors

    def __getitem__(self, name: str) -> Any:
        return self.tensors[name]
