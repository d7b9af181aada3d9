"""IFCA (Ghosh et al. 2020): there are several global models, and each client trains the one that fits it best.

A client takes the model with the lowest loss on its training data. Each model steps on the mean of those who chose it,
and one that nobody chose stays as it is. Each segment of `server.state` holds all the models, end to end.

Independent starts often leave a model that nobody ever chooses, which the paper answers by trying many. Here a model
starts as a slightly changed copy of another, and gets a new start in each round until it is first chosen. So close to
each other, two models split the clients by the directions of their gradients, and no pretrained weight is lost.

Like k-means, that can leave one model with two clusters, while another is idle or shares a cluster with a third. So in
the first rounds, a model that its clients can spare starts again, near the one that fits its clients worst.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fedloom.algorithm import Algorithm, Choice, Client, Server, Updates, Upload, next_buffers
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Tensors

#: In `server.state`: for each model, whether any client has chosen it since its start.
_CHOSEN = "chosen"
#: An upload, with a client's lowest loss and its second lowest.
_LOSSES = "losses"
#: In `server.state`: for each model, its clients of late, and the sums of their two losses.
_FIT = "fit"
#: What a round leaves of those figures. Just after a split, both halves look as if they could be spared.
_DECAY = 0.5
#: The rounds that a new start has to find its clients.
_TRIAL_ROUNDS = 5
#: A model is never spared if that would multiply its clients' loss by as much as this.
_DISTINCT = 2
#: It stands for a loss that is not finite, which no upload may be.
_WORST_LOSS = 1e20
#: How far a start is from its original, as a share of the root mean square of the weights.
_SPREAD = 0.02
#: So that the starts differ even if the weights are all zero.
_SMALLEST_SPREAD = 1e-4


def _excess(fit: Tensor) -> Tensor:
    """For each model, what its clients would gain if it fitted them as well as the best model fits its own."""
    clients, lowest, _ = fit.T
    is_used = clients > 0
    return torch.where(is_used, lowest - clients * (lowest / clients)[is_used].min(), -math.inf)


def _worst(fit: Tensor) -> int:
    return int(_excess(fit).argmax())


def _spare(fit: Tensor) -> int | None:
    """An idle model, or one whose clients would lose less without it than those of the worst stand to gain."""
    clients, lowest, second = fit.T
    if not clients.all():
        return int(clients.argmin())
    if len(fit) < 3:  # its clients would have nowhere to go but the worst
        return None
    costs = torch.where(second < _DISTINCT * lowest, second - lowest, math.inf)
    costs[_worst(fit)] = math.inf
    return int(costs.argmin()) if costs.min() < _excess(fit).max() else None


class IFCA(Algorithm):
    def __init__(self, clusters: PositiveInt = 2, search_rounds: NonNegativeInt = 30) -> None:
        """After `search_rounds`, no model that has been chosen starts again."""
        self.clusters = clusters
        self.search_rounds = search_rounds

    def uploads(self) -> dict[str, Upload]:
        return super().uploads() | {_LOSSES: Upload(2, "sum")}

    def models(self) -> Sequence[int]:
        return [self.layout.sizes["parameters"]] * self.clusters

    def weights_of(self, tensors: Tensors, model: int) -> Tensors:
        """Views of one model, in the server's state or in the broadcast."""
        return {role: tensors[role].view(-1, self.layout.sizes[role])[model] for role in SEGMENTS if role in tensors}

    def start(self, server: Server) -> None:
        super().start(server)
        for role in server.state.keys() & SEGMENTS:
            server.state[role] = server.state[role].repeat(self.clusters)
        server.state[_CHOSEN] = torch.zeros(self.clusters, dtype=torch.bool)
        server.state[_FIT] = torch.zeros(self.clusters, 3, dtype=torch.float64)
        for model in range(1, self.clusters):
            self._start_near(server, model, 0)

    def _start_near(self, server: Server, model: int, original: int) -> None:
        weights = self.weights_of(server.state, model)
        for role, flat in self.weights_of(server.state, original).items():
            weights[role].copy_(flat)
        parameters = weights["parameters"]
        spread = _SPREAD * float(parameters.norm()) / math.sqrt(len(parameters))
        parameters.add_(torch.randn_like(parameters), alpha=max(spread, _SMALLEST_SPREAD))

    def broadcast(self, server: Server) -> Tensors:
        if len(server.state["parameters"]) != sum(self.models()):
            raise InputError("a fork cannot change the number of global models. Start a new run, with 'init'.")
        return super().broadcast(server)

    def load(self, model: FlatModel, message: Tensors) -> None:
        """The first model stands for the run, in `test` and in the model file."""
        model.load(self.weights_of(message, 0))

    def choose(self, client: Client) -> Choice:
        models = [self.weights_of(client.message, model) for model in range(self.clusters)]
        losses = []
        for weights in models:
            client.model.load(weights)
            loss = client.evaluate().get("loss", math.nan)
            losses.append(min(loss, _WORST_LOSS) if math.isfinite(loss) else _WORST_LOSS)
        client.scratch[_LOSSES] = sorted([*losses, _WORST_LOSS])[:2]
        best = losses.index(min(losses))
        return Choice(models[best], best)

    def upload(self, client: Client) -> Tensors:
        losses = client.scratch.get(_LOSSES, [0.0, _WORST_LOSS])  # a subclass may choose by other means
        return super().upload(client) | {_LOSSES: torch.tensor(losses, dtype=torch.float32, device=client.model.device)}

    def update(self, server: Server, updates: Updates) -> None:
        sizes = [0] * self.clusters
        for model, own in updates.by_model.items():
            server.step(own["parameters"], model)
            weights = self.weights_of(server.state, model)
            if "buffers" in weights:
                weights["buffers"].copy_(next_buffers(weights["buffers"], own["buffers"]))
            if "counters" in weights:
                weights["counters"].copy_(own["counters"])
            server.state[_CHOSEN][model] = True
            sizes[model] = len(own.clients)
        server.log["clusters"] = sizes
        self._restart_models(server, updates)

    def _restart_models(self, server: Server, updates: Updates) -> None:
        fit = server.state[_FIT].mul_(_DECAY)
        for model, own in updates.by_model.items():
            fit[model, 0] += len(own.clients)
            fit[model, 1:] += own[_LOSSES].cpu()
        worst = _worst(fit)
        # These are the rounds 6, 11 and so on, so that a run of 10 or 20 does not end on a new start.
        if 1 < server.round <= self.search_rounds and server.round % _TRIAL_ROUNDS == 1:
            spare = _spare(fit)
            if spare is not None:
                server.state[_CHOSEN][spare] = False
            fit.zero_()
        for model, is_chosen in enumerate(server.state[_CHOSEN].tolist()):
            if not is_chosen:
                self._start_near(server, model, worst)
