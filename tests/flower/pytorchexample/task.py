"""A Flower project with the names and the interface of Flower's PyTorch quickstart, and a smaller model.

`DATA` is a folder in the current directory, in the place of CIFAR-10 on the hub.
"""

from functools import cache

from datasets import load_dataset
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import IidPartitioner
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor

DATA = "pictures"


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 5), nn.Tanh(), nn.AvgPool2d(7), nn.Flatten(), nn.Linear(64, 10))


def _as_tensors(rows):
    return rows | {"img": [2 * to_tensor(picture) - 1 for picture in rows["img"]]}


@cache
def _federated(clients):
    return FederatedDataset(dataset=DATA, partitioners={"train": IidPartitioner(clients)})


def load_data(partition_id, num_partitions, batch_size):
    own = _federated(num_partitions).load_partition(partition_id)
    parts = own.train_test_split(0.2, seed=1).with_transform(_as_tensors)
    return DataLoader(parts["train"], batch_size, shuffle=True), DataLoader(parts["test"], batch_size)


def load_centralized_dataset():
    return DataLoader(load_dataset(DATA, split="test").with_transform(_as_tensors), 100)
