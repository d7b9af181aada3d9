"""fedloom's side of every workload."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import common
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedloom
from fedloom.task import Metric


class Many(fedloom.Task):
    def __init__(self, data: Path, network: str = "many") -> None:
        self.data, self.network = data, network

    def model(self) -> nn.Module:
        return common.NETWORKS[self.network].build()

    def clients(self) -> Mapping[str, Dataset]:
        x, y = common.fashion(self.data, "train", self.network)
        return {str(client): TensorDataset(*common.share(x, y, client)) for client in range(common.CLIENTS)}

    def test_data(self) -> Dataset:
        return TensorDataset(*common.fashion(self.data, "test", self.network))

    def metrics(self) -> Mapping[str, Metric]:
        return {"accuracy": lambda output, target, model: (output.argmax(1) == target).float().mean()}


class LazyClients(Mapping[str, Dataset]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __getitem__(self, client: str) -> Dataset:
        return TensorDataset(*common.one_batch(int(client)))

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self.count))

    def __len__(self) -> int:
        return self.count


class Ballast(fedloom.Task):
    def __init__(self, parameters: int, clients: int) -> None:
        self.parameters, self.population = parameters, clients

    def model(self) -> nn.Module:
        return common.Ballasted(self.parameters)

    def clients(self) -> Mapping[str, Dataset]:
        return LazyClients(self.population)
