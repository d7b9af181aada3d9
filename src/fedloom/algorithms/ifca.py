"""IFCA (Ghosh et al. 2020): there are several global models, and each client trains the one that fits it best.

A client takes the model with the lowest loss on its training data. Each model steps on the mean of those who chose it,
and one that nobody chose stays as it is. Each segment of `server.state` holds all the models, end to end.

Independent starts often leave a model that nobody ever chooses, which the paper answers by trying many. Here a model
starts as a slightly changed copy of another, and gets a new start in each round until it is first chosen. So close to
each other, two models split the clients by the directions of their gradients, and no pretrained weight is lost.
"""

import math
from collections.abc import Sequence

import torch
from pydantic import PositiveInt

from fedloom.algorithm import Algorithm, Choice, Client, Server, Updates, next_buffers
from fedloom.errors import InputError
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS
from fedloom.model.tensors import Tensors

#: In `server.state`: for each model, whether any client has ever chosen it.
_CHOSEN = "chosen"
#: How far a start is from its original, as a share of the root mean square of the weights.
_SPREAD = 0.02
#: So that the starts differ even if the weights are all zero.
_SMALLEST_SPREAD = 1e-4


class IFCA(Algorithm):
    def __init__(self, clusters: PositiveInt = 2) -> None:
        self.clusters = clusters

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
            losses.append(math.inf if math.isnan(loss) else loss)
        best = losses.index(min(losses))
        return Choice(models[best], best)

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
        for model, is_chosen in enumerate(server.state[_CHOSEN].tolist()):
            if not is_chosen:
                self._start_near(server, model, sizes.index(max(sizes)))
        server.log["clusters"] = sizes
