"""FedKSeed (Qin et al. 2024): the global model is x₀ − Σ aⱼzⱼ, and only the K scalars aⱼ travel.

Every process has the starting weights x₀, and can generate the K random directions zⱼ.

1. In each round, a worker receives the scalars and rebuilds the model, in fp32 and with one rounding.
2. In each step, the client draws a direction j and probes one batch's loss L on both sides of its weights y. It
   estimates the slope as g = (L(y + εzⱼ) − L(y − εzⱼ)) / 2ε, and moves y by −ηg·zⱼ.
3. The client sends j and ηg for each step. The master multiplies each ηg by the client's weight, and adds it to aⱼ.

The model runs in eval mode, so dropout is off and BatchNorm keeps its starting statistics. Steps on 16-bit weights are
rounded stochastically, so that small ones add up. The loss should be computed in fp32, since a 16-bit loss is too
coarse to show the difference between two probes.
"""

import random
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedloom.algorithm import Algorithm, Client, ClientResult, Server, Updates, Upload
from fedloom.algorithms.kseed.directions import Directions, Kind
from fedloom.algorithms.kseed.walk import Walk
from fedloom.config.job import Job
from fedloom.errors import FedloomError, InputError
from fedloom.model import optimizers
from fedloom.model.flat import FlatModel
from fedloom.model.seeding import derive, seed_all
from fedloom.model.tensors import Tensors

#: A record names its seed in 16 bits.
MAX_SEEDS = 2**15
#: The most steps in a client's round, where `client.epochs` leaves their number open.
MAX_RECORDS = 2**20
LARGEST = torch.finfo(torch.float32).max


class FedKSeed(Algorithm):
    sends_weights = False

    def __init__(
        self,
        seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS, strict=True)] = 4096,
        eps: Annotated[float, Field(gt=0, le=LARGEST)] = 5e-4,
        clip: Annotated[float, Field(gt=0)] | None = None,
        pro: bool = False,
        directions: Kind = "sign",
    ) -> None:
        self.seeds = seeds
        self.eps = eps
        self.clip = clip
        self.pro = pro
        self.directions = directions
        # Weak, since a master that does not evaluate lets its model go.
        self._walks: WeakKeyDictionary[FlatModel, tuple[Walk, Tensors]] = WeakKeyDictionary()

    def check(self, job: Job) -> None:
        neutral = optimizers.arguments_of("sgd")
        for key, optimizer in (job.client.optimizers() | {"server.optimizer": job.server.optimizer}).items():
            if optimizer.name != "sgd":
                raise InputError(f"{key}: fedkseed takes plain steps, so it cannot use {optimizer.name}. Use sgd.")
            for option, value in optimizer.options.items():
                if option != "lr" and value != neutral.get(option):
                    raise InputError(
                        f"{key}.{option}: fedkseed rebuilds the model from plain steps, and this would "
                        "not be one. Remove the key."
                    )
        if job.client.clip is not None:
            raise InputError("client.clip: fedkseed has no gradients to clip. Use algorithm.clip.")

    def uploads(self) -> dict[str, Upload]:
        limit = self.job.client.steps or MAX_RECORDS
        return {"seeds": Upload(limit, "each", torch.int16), "amounts": Upload(limit, "each")}

    def start(self, server: Server) -> None:
        server.state["scalars"] = torch.zeros(self.seeds, dtype=torch.float32)
        if self.pro:
            server.state["magnitudes"] = torch.zeros(self.seeds, dtype=torch.float64)
            server.state["visits"] = torch.zeros(self.seeds, dtype=torch.int64)

    def broadcast(self, server: Server) -> Tensors:
        message = {"scalars": server.state["scalars"]}
        if self.pro:
            message["probabilities"] = importance(server.state["magnitudes"], server.state["visits"])
        return message

    def update(self, server: Server, updates: Updates) -> None:
        client_settings = self.job.client
        server_settings = self.job.server
        client_rate = client_settings.optimizer_at(server.round).options["lr"] * client_settings.schedule.factor(
            server.round
        )
        server_rate = server_settings.optimizer.options["lr"] * server_settings.schedule.factor(server.round)
        state = {name: tensor.clone() for name, tensor in server.state.items()}
        scalars = state["scalars"].double()
        for client in updates.clients:
            seeds, amounts = self._records_of(client)
            scalars.index_add_(0, seeds, server_rate * client.weight * amounts)
            if self.pro and client_rate:
                state["magnitudes"].index_add_(0, seeds, amounts.abs() / client_rate)
                state["visits"].index_add_(0, seeds, torch.ones_like(seeds))
        state["scalars"] = scalars.float()
        if not state["scalars"].isfinite().all():
            raise FedloomError("fedkseed diverged. Lower client.optimizer.lr, or set algorithm.clip.")
        server.state.update(state)

    def _records_of(self, client: ClientResult) -> tuple[Tensor, Tensor]:
        seeds = client.tensors["seeds"].cpu().long()
        amounts = client.tensors["amounts"].cpu().double()
        if seeds.shape != amounts.shape or ((seeds < 0) | (seeds >= self.seeds)).any():
            raise FedloomError(f"the client {client.id!r} sent records that do not fit {self.seeds} seeds")
        return seeds, amounts

    def load(self, model: FlatModel, message: Tensors) -> None:
        if model not in self._walks:
            buffers = {name: b.to("cpu", copy=True) for name, b in model.named("buffers", "counters").items()}
            self._walks[model] = Walk(model.module, Directions(self.job.seed, self.directions)), buffers
        walk, buffers = self._walks[model]
        walk.rebuild(message["scalars"])
        model.load_named(buffers, "the starting model")  # some modules change theirs even in eval mode

    def train(self, client: Client) -> None:
        chances = client.message["probabilities"].cpu().numpy() if self.pro else np.ones(self.seeds)
        client.scratch.update(cumulative=np.cumsum(chances, dtype=np.float64), seeds=[], amounts=[])
        client.counts["skipped_steps"] += 0  # so that the metrics show it also when it is zero
        client.model.module.eval()
        super().train(client)

    def step(self, client: Client, batch: Any) -> None:
        walk = self._walks[client.model][0]
        cumulative = client.scratch["cumulative"]
        identity = derive(self.job.seed, "fedkseed", client.round, client.id, client.steps)
        draw = random.Random(identity).random() * cumulative[-1]
        seed = int(cumulative.searchsorted(draw))

        def loss() -> Tensor:
            seed_all(identity + 1, client.model.device)  # noise that outlasts eval mode must cancel
            return client.loss(batch)

        above = walk.probe(seed, self.eps, loss)
        below = walk.probe(seed, -self.eps, loss)
        difference = float(above) - float(below)
        amount = client.lr * difference / (2 * self.eps)
        # A comparison with NaN is false, so such a step is skipped too.
        if not (abs(amount) <= LARGEST and abs(difference) <= (self.clip or LARGEST)):
            client.counts["skipped_steps"] += 1
            client.discard()
            return
        amount = float(np.float32(amount))  # as the master will read it
        walk.descend(seed, amount, dither=identity % 2**32)
        client.scratch["seeds"].append(seed)
        client.scratch["amounts"].append(amount)

    def upload(self, client: Client) -> Tensors:
        return {name: torch.tensor(client.scratch[name], dtype=u.dtype) for name, u in self.uploads().items()}


def importance(magnitudes: Tensor, visits: Tensor) -> Tensor:
    """Pro's probabilities: the softmax of each seed's mean |g|, scaled to run from 0 to 1."""
    seen = visits > 0
    means = magnitudes / visits.clamp(min=1)
    if seen.any():  # a seed that has not been drawn yet counts as an average one
        means[~seen] = means[seen].mean().clamp(means[seen].min(), means[seen].max())
    spread = means.max() - means.min()
    scaled = (means - means.min()) / (spread if spread else 1)
    return scaled.softmax(0).float()
