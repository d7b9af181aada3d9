"""A site with one client and the ballasted model."""

from collections.abc import Mapping

import common
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedloom


class Silo(fedloom.Task):
    def __init__(self, parameters: int, site: int = 0) -> None:
        self.parameters, self.site = parameters, site

    def model(self) -> nn.Module:
        return common.Ballasted(self.parameters)

    def clients(self) -> Mapping[str, Dataset]:
        return {str(self.site): TensorDataset(*common.one_batch(self.site))}
