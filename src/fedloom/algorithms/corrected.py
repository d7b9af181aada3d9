"""What SCAFFOLD and FedDyn share: each client keeps a variate, and the master the mean of them all."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedloom.algorithm import Algorithm, Client, Server
from fedloom.config import defaults
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors

#: The round at which all variates last went back to zero, if they ever did.
_SINCE = "corrections-since"
#: The names of the variates' sum in `server.state`. The name tells under which weighting they were summed.
_UNIFORM_SUM = "variates"
_WEIGHTED_SUM = "weighted-variates"


class Corrected(Algorithm):
    """The variates' mean is over all clients, and has the deltas' own weights. Any others would cancel those."""

    weighting = "uniform"
    keeps_client_state = True

    def check(self, job: Job) -> None:
        name = type(self).__name__.lower()
        for key, optimizer in job.client.optimizers().items():
            if optimizer.name in ("lbfgs", "sparseadam"):
                raise InputError(f"{key}: {name} corrects one dense gradient a step, so not {optimizer.name}")

    @property
    def _weighs_by_examples(self) -> bool:
        return defaults.weighting(self.job, self.weighting).name == "examples"

    def _weight(self, examples: int) -> int:
        return examples if self._weighs_by_examples else min(examples, 1)

    @property
    def _sum_name(self) -> str:
        return _WEIGHTED_SUM if self._weighs_by_examples else _UNIFORM_SUM

    def _mean_variate(self, server: Server) -> Tensor:
        whole = sum(server.sizes.values()) if self._weighs_by_examples else server.count_nonempty()
        return server.state[self._sum_name] / max(1, whole)

    def start(self, server: Server) -> None:
        super().start(server)
        server.state[self._sum_name] = self.layout.zeros()  # a sum, so that the mean is right when clients enter

    def recount_states(self, server: Server, states: Iterable[tuple[str, Tensors]] | None, clients_left: bool) -> None:
        if self._sum_name in server.state and not clients_left:
            return
        total = self.layout.zeros()
        if states is None:  # a site that has left took its part of the sum with it, so all start again
            server.state[_SINCE] = torch.tensor(server.round)
        else:
            for client, state in states:
                total.add_(state["variate"], alpha=self._weight(server.sizes[client]))
        # A fork may have changed the weighting, and a sum under the other one would go stale.
        server.state.pop(_UNIFORM_SUM, None)
        server.state.pop(_WEIGHTED_SUM, None)
        server.state[self._sum_name] = total

    def broadcast(self, server: Server) -> Tensors:
        message = super().broadcast(server)
        if _SINCE in server.state:
            return message | {_SINCE: server.state[_SINCE]}
        return message

    def _own_variate(self, client: Client) -> Tensor:
        since = client.message.get(_SINCE)
        if since is not None and int(since) != int(client.state.get(_SINCE, 0)):
            client.state.pop("variate", None)
            client.state[_SINCE] = since.clone()
        if "variate" not in client.state:
            client.state["variate"] = torch.zeros_like(client.message["parameters"])
        return client.state["variate"]
