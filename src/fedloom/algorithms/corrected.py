"""What SCAFFOLD and FedDyn share: each client keeps a correction, and the master the mean of them all."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedloom.algorithm import Algorithm, Client, Server
from fedloom.config.job import Job
from fedloom.errors import InputError
from fedloom.model.tensors import Tensors

#: The round at which all corrections last went back to zero, if they ever did.
_SINCE = "corrections-since"


class Corrected(Algorithm):
    """The mean is over all clients, under the deltas' own weights. Under any others, it would cancel the weighting."""

    weighting = "uniform"
    keeps_client_state = True

    def check(self, job: Job) -> None:
        name = type(self).__name__.lower()
        for key, optimizer in job.client.optimizers().items():
            if optimizer.name in ("lbfgs", "sparseadam"):
                raise InputError(f"{key}: {name} corrects one dense gradient a step, so not {optimizer.name}")
        if job.server.weighting and job.server.weighting.name == "softmax":
            raise InputError(
                f"server.weighting: {name}'s correction cancels weights that change from round to round. "
                "Use examples or uniform, or use fedavg."
            )
        if job.secure and self._weight(2) > 1:
            raise InputError(
                f"server.weighting: {name} would need all clients' sizes, which server.aggregate: secure hides. "
                "Use uniform."
            )

    def _weight(self, examples: int) -> int:
        chosen = self.job.server.weighting
        return examples if (chosen.name if chosen else self.weighting) == "examples" else min(examples, 1)

    @property
    def _sum(self) -> str:
        """The name of the weighted sum in `server.state`. Format 1 has one without weights, whatever the weighting."""
        return "variates" if self._weight(2) == 1 else "weighted-variates"

    def _mean(self, server: Server) -> Tensor:
        sizes = server._sizes(server.round)  # under secure aggregation, they tell only which clients are empty
        return server.state[self._sum] / max(1, sum(map(self._weight, sizes.values())))

    def start(self, server: Server) -> None:
        super().start(server)
        server.state[self._sum] = self.layout.zeros()  # a sum, so that the mean is right when clients enter

    def _recount(self, server: Server, states: Iterable[tuple[str, Tensors]] | None, clients_left: bool) -> None:
        if clients_left or self._sum not in server.state:
            total = self.layout.zeros()
            for client, state in states or ():
                total.add_(state["variate"], alpha=self._weight(server.sizes[client]))
            server.state.pop("variates", None)
            server.state[self._sum] = total
            if states is None:  # a site that has left took its part of the sum with it, so all start again
                server.state[_SINCE] = torch.tensor(server.round)

    def broadcast(self, server: Server) -> Tensors:
        return super().broadcast(server) | ({_SINCE: server.state[_SINCE]} if _SINCE in server.state else {})

    def _own(self, client: Client) -> Tensor:
        """The client's correction."""
        if _SINCE in client.message and int(client.state.get(_SINCE, 0)) != int(client.message[_SINCE]):
            client.state.pop("variate", None)
            client.state[_SINCE] = client.message[_SINCE].clone()
        if "variate" not in client.state:
            client.state["variate"] = torch.zeros_like(client.message["parameters"])
        return client.state["variate"]
