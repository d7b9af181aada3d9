"""The interface of every federated algorithm. As it stands, it is FedAvg."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fedloom import optimizers
from fedloom.client import Client
from fedloom.flat import FlatModel, sendable
from fedloom.job import Job
from fedloom.layout import SEGMENTS, Layout
from fedloom.server import Server
from fedloom.tensors import Tensors
from fedloom.updates import Updates


@dataclass(frozen=True)
class Upload:
    """A flat tensor that each client sends. The master refuses any other size or dtype.

    `mean` uses the job's weighting. With `each`, `size` is a limit, and every client's own
    tensor reaches the master, so keep it small.
    """

    size: int
    reduce: Literal["mean", "sum", "max", "each"] = "mean"
    dtype: torch.dtype = torch.float32


class Algorithm:
    """Override what differs from FedAvg. The constructor gets the job's `algorithm.*` keys.

    The master and each worker have an instance of their own. Nothing kept on it is checkpointed
    or shared: what must last belongs in `server.state` or `client.state`.
    """

    #: The default of `server.weighting`.
    weighting: Literal["examples", "uniform"] = "examples"
    #: Whether the master keeps each client's `state` between rounds.
    keeps_client_state = False
    #: False when weights never travel. Each worker then makes the starting model, proven by a checksum.
    sends_weights = True

    #: Set before any method is called.
    job: Job
    _layout: Callable[[], Layout]

    @property
    def layout(self) -> Layout:
        """The model's flat layout. On the master, its first use builds the model."""
        return self._layout()

    def check(self, job: Job) -> None:
        """Raise `InputError` for settings that have no meaning with this algorithm."""

    def uploads(self) -> dict[str, Upload]:
        """What `upload` gives, by name."""
        layout = self.layout
        return {
            role: Upload(layout.sizes[role], "max" if role == "counters" else "mean", layout.dtype(role))
            for role in SEGMENTS
            if layout.sizes[role]
        }

    # On the master

    def start(self, server: Server) -> None:
        """Fill `server.state` before round 1. A resumed run gets its state back instead."""
        server.state.update({role: flat.cpu() for role, flat in server.model().weights().items()})

    def select(self, server: Server, count: int) -> Sequence[str]:
        """The round's cohort. `count` is what `clients_per_round` asks for."""
        return server.sample(count)

    def broadcast(self, server: Server) -> Tensors:
        """What each worker receives once in the round. It must define the global model for `load`."""
        return {role: server.state[role] for role in SEGMENTS if role in server.state}

    def update(self, server: Server, updates: Updates) -> None:
        """Make the next global model. Not called for a round in which no client counts."""
        server.step(updates["parameters"])
        if "buffers" in server.state:
            old, mean = server.state["buffers"], updates["buffers"]
            server.state["buffers"] = torch.where(mean == sendable(old), old, mean)
        if "counters" in server.state:
            server.state["counters"] = updates["counters"].clone()

    # Wherever the model runs

    def load(self, model: FlatModel, message: Tensors) -> None:
        """Make `model` the global model: before each client, and before it is evaluated or saved."""
        model.load(message)

    # On a worker

    def train(self, client: Client) -> None:
        for batch in client.batches():
            self.step(client, batch)

    def step(self, client: Client, batch: Any) -> None:
        if isinstance(client.optimizer, torch.optim.LBFGS):
            client.optimizer.step(lambda: self.gradient(client, batch))
        else:
            self.gradient(client, batch)
            optimizers.step(client.optimizer)

    def gradient(self, client: Client, batch: Any) -> Tensor:
        """Leave in each parameter's `grad` what the optimizer should step on, and give the loss."""
        return client.backward(batch)

    def upload(self, client: Client) -> Tensors:
        """What the trained client sends. Under "parameters" is its delta: global minus local."""
        return client.model.changes(client.message)
