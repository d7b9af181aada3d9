"""A task with every kind of data that is only reported on, and its figures by plain torch."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from support.jobs import PLAIN, merged
from support.tasks import Plain, make_data

SCORED = merged(PLAIN, {"task": {"name": f"{__file__}:Scored"}, "eval": {"batch_size": 8, "every": 1}})


class Scored(Plain):
    def validation_data(self, client):
        return TensorDataset(*make_data(100 + int(client[1:]), 11))

    def test_data(self):
        """The last client has none of its own, and `other` is no client's."""
        own = {client: TensorDataset(*make_data(200 + int(client[1:]), 13)) for client in list(self.clients())[:3]}
        return own | {"other": TensorDataset(*make_data(300, 17))}

    def test_sets(self):
        inputs, labels = make_data(400, 30)
        by_ward = {ward: TensorDataset(*make_data(500 + ward, 12)) for ward in range(4)}
        return {"backdoor": TensorDataset(inputs, torch.zeros_like(labels)), "wards": by_ward}


def figures(model, datasets):
    inputs, labels = map(torch.cat, zip(*(data.tensors for data in datasets), strict=True))
    output = model(inputs).detach()
    accuracy = (output.argmax(1) == labels).float().mean()
    return pytest.approx({"loss": cross_entropy(output, labels).item(), "accuracy": accuracy.item()}, rel=1e-5)
