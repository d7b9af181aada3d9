"""A classifier whose clients can keep examples for validation, or be held out whole as the test set."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated

from pydantic import Field
from torch import nn
from torch.utils.data import Dataset, Subset

from fedloom.config.components import ParentKeys
from fedloom.datasets.partition import Partition
from fedloom.datasets.subsets import OnDemand, holdout
from fedloom.errors import InputError, suggest
from fedloom.model.seeding import derive
from fedloom.task import overrides
from fedloom.tasks.classifier import Classifier
from fedloom.tasks.models import ImageModel, image_model


def _parted(dataset: Dataset, client: str, share: float) -> tuple[Mapping[str, Dataset], ...]:
    return holdout(dataset, {client: range(len(dataset))}, share)  # type: ignore[arg-type]


class SplitClassifier(Classifier):
    """`validation` and `own_test` are shares of each client's examples. `holdout` names clients, or is a share of them.

    `own_test` is taken first, and then is the test data, as `holdout` would be.
    """

    partition: Partition | None = None
    _validation: float = 0.0
    _own_test: float = 0.0
    _holdout: float | list[str] = 0.0

    def __init__(
        self,
        validation: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        holdout: float | str | list[int | str] | None = None,
        own_test: Annotated[float, Field(gt=0, lt=1)] | None = None,
        **kwargs: ParentKeys,
    ):
        super().__init__(**kwargs)
        self._validation = validation
        self._own_test = own_test or 0.0
        if own_test and holdout:
            raise InputError("task.own_test and task.holdout would both be the test data. Remove one.")
        if isinstance(holdout, int | float):  # A bare 3 could mean three clients, or the client "3".
            if not 0 <= holdout < 1:
                raise InputError(f"task.holdout is {holdout:g}. Give a share below 1, or a list of ids, such as [3].")
            self._holdout = holdout
        elif holdout is not None:
            names = holdout if isinstance(holdout, list) else [holdout]
            self._holdout = [str(name) for name in names]
        if validation:
            if overrides(self, "validation_data"):
                raise InputError(f"{type(self).__name__} defines validation_data(). Remove task.validation.")
            # Set only here, since workers are sent validation work for every task that has this method.
            self.validation_data = self._validation_data  # type: ignore[method-assign]

    @abstractmethod
    def all_clients(self, *, training: bool) -> Mapping[str, Dataset]:
        """Every client with all of its examples, which may be augmented only for `training`."""

    @abstractmethod
    def default_test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        """The test set that comes with the data."""

    def clients(self) -> Mapping[str, Dataset]:
        everyone = self.all_clients(training=True)
        if not (self._validation or self._holdout or self._own_test):
            return everyone
        held = set(self._held_out(everyone))
        ids = [client for client in everyone if client not in held]
        if not ids:
            raise InputError("task.holdout leaves no client to train. Hold fewer out.")
        return OnDemand(ids, lambda client: self._split(everyone, client)[0][client])

    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        if self._own_test:
            return OnDemand(list(self._unaugmented_clients), self._own_test_data)
        if not self._holdout:
            return self.default_test_data()
        everyone = self._unaugmented_clients
        names = self._holdout if isinstance(self._holdout, list) else []
        for name in names:
            if name not in everyone:
                raise InputError(f"task.holdout: there is no client '{name}'. {suggest(name, everyone)[:300]}")
        ids = self._held_out(everyone)
        if not ids:
            raise InputError(f"task.holdout: {self._holdout} of {len(everyone)} clients is none. Raise it.")
        return OnDemand(ids, everyone.__getitem__)

    def holdout_data(self, client: str) -> Dataset | None:
        has_own_clients = type(self).clients is not SplitClassifier.clients
        return None if has_own_clients else self._unaugmented_clients[client]

    def _validation_data(self, client: str) -> Dataset | None:
        return self._split(self._unaugmented_clients, client)[1].get(client)

    def _own_test_data(self, client: str) -> Dataset:
        dataset = self._unaugmented_clients[client]
        return _parted(dataset, client, self._own_test)[1].get(client, Subset(dataset, []))

    @cached_property
    def _unaugmented_clients(self) -> Mapping[str, Dataset]:
        return self.all_clients(training=False)

    def _split(self, everyone: Mapping[str, Dataset], client: str) -> tuple[Mapping[str, Dataset], ...]:
        """Two mappings, with the client's training data and with its validation data."""
        dataset = everyone[client]
        if self._own_test:
            dataset = _parted(dataset, client, self._own_test)[0][client]
        return _parted(dataset, client, self._validation)

    def _held_out(self, everyone: Mapping[str, Dataset]) -> list[str]:
        if isinstance(self._holdout, list):
            return [client for client in self._holdout if client in everyone]
        if self.partition and self.partition.name != "column":  # Its clients are in a random order.
            return list(everyone)[len(everyone) - round(self._holdout * len(everyone)) :]
        # By the id alone, so that hosts which have different clients agree about each.
        return [client for client in everyone if derive("test client", client) < self._holdout * 2**63]


class ImageClassifier(SplitClassifier):
    model_name: ImageModel

    def network(self, channels: int, side: int, classes: int) -> nn.Module:
        """A job's `task.model: file.py:function` replaces this method."""
        return image_model(self.model_name, channels, side, classes)
