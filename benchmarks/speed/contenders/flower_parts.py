"""The client and the strategy of both Flower workloads."""

import functools
import statistics
from pathlib import Path

import common
import protocol
from flwr.client import Client, NumPyClient
from flwr.common import Context, NDArrays, Parameters, ndarrays_to_parameters
from flwr.server.strategy import FedAvg
from torch import Tensor, nn


class Trainer(NumPyClient):
    def __init__(self, model: nn.Module, x: Tensor, y: Tensor) -> None:
        self.model, self.x, self.y = model, x, y

    def fit(self, parameters: NDArrays, config: dict) -> tuple[NDArrays, int, dict]:
        common.load(self.model, parameters)
        loss = common.train(self.model, self.x, self.y)
        return common.arrays_of(self.model), len(self.y), {"loss": loss.item()}


@functools.cache
def resident(data: Path) -> tuple[nn.Module, Tensor, Tensor]:
    """Made once in each Ray actor, and not for every client."""
    return common.lenet(), *common.fashion(data, "train")


def simulated_client(data: Path, context: Context) -> Client:
    model, x, y = resident(data)
    return Trainer(model, *common.share(x, y, int(context.node_config["partition-id"]))).to_client()


class TimedFedAvg(FedAvg):
    def __init__(self, model: nn.Module, clients: int, cohort: int, log: protocol.Log) -> None:
        super().__init__(
            fraction_fit=cohort / clients,
            fraction_evaluate=0.0,
            min_fit_clients=cohort,
            min_available_clients=clients,
            initial_parameters=ndarrays_to_parameters(common.arrays_of(model)),
            fit_metrics_aggregation_fn=lambda fits: {"loss": statistics.fmean(fit["loss"] for _, fit in fits)},
        )
        self._log = log
        self.latest: Parameters | None = None

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple[Parameters | None, dict]:
        self.latest, metrics = super().aggregate_fit(server_round, results, failures)
        self._log.round(len(results), train=metrics)
        return self.latest, metrics
