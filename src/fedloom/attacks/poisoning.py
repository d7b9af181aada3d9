"""Attacks on the data. The attackers then train by the job's algorithm, as any client does."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from fedloom.attacks.attack import Attack
from fedloom.datasets.subsets import OnDemand
from fedloom.errors import InputError
from fedloom.model.loader import size_of
from fedloom.model.seeding import derive, draws_kept, permutation
from fedloom.model.tensors import to_device
from fedloom.task import Task, with_methods

#: Gets inputs and labels, with a row for each example, and gives others. It changes neither in place.
Change = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
BACKDOOR = "backdoor"


def _as_rows(example: Any) -> tuple[Tensor, Tensor]:
    """An example's input and label, as a batch of one."""
    try:
        if isinstance(example, tuple | list):
            return torch.as_tensor(example[0])[None], torch.as_tensor(example[1])[None]
    except (TypeError, ValueError, RuntimeError, IndexError):
        pass
    raise InputError(
        "this attack changes examples that are an input tensor and a class, and the task's are not. "
        "Use an attack on the deltas, such as sign_flip, or poison the data in the task's clients()."
    )


class _Changed(Dataset):
    def __init__(self, dataset: Dataset, change: Change, chosen: Tensor) -> None:
        self.dataset = dataset
        self._change = change
        self._chosen = chosen

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, row: int) -> Any:
        example = self.dataset[row]
        if not self._chosen[row]:
            return example
        inputs, labels = self._change(*_as_rows(example))
        # It is stacked with unchanged examples, so its parts keep their types.
        parts = (_like(example[0], inputs[0]), _like(example[1], labels[0]), *example[2:])
        return list(parts) if isinstance(example, list) else parts


def _like(original: Any, changed: Tensor) -> Any:
    if isinstance(original, Tensor):
        return changed
    return changed.numpy()[()] if hasattr(original, "dtype") else changed.tolist()


def _has_columns(dataset: Any) -> bool:
    return type(dataset) is TensorDataset and len(dataset.tensors) > 1


def _changed(dataset: Any, change: Change, chosen: Tensor) -> Dataset:
    """The data with the `chosen` rows changed. Tensors stay tensors, which load faster."""
    if not _has_columns(dataset):
        return _Changed(dataset, change, chosen)
    inputs, labels = (tensor.clone() for tensor in dataset.tensors[:2])
    inputs[chosen], labels[chosen] = change(inputs[chosen], labels[chosen])
    twin = copy.copy(dataset)
    twin.tensors = (inputs, labels, *dataset.tensors[2:])
    return twin


def _count_classes(task: Task, example: Any) -> int:
    """By the model's output, since a client may lack some classes. A single output is that of a binary model."""
    _as_rows(example)
    with draws_kept(), torch.no_grad():
        batch = to_device(task.collate([example]), torch.device("cpu"))
        output, _ = task.forward(copy.deepcopy(task.model()).cpu().eval(), batch)
    if not isinstance(output, Tensor):
        raise InputError("this attack needs a classifier, whose output is a tensor with a score for each class")
    return max(2, output.shape[1]) if output.ndim > 1 else 2


def _check_labels(labels: Tensor, classes: int) -> None:
    if not bool(((labels >= 0) & (labels < classes) & (labels == labels.long())).all()):
        raise InputError(f"this attack needs labels that are classes from 0 to {classes - 1}. Use sign_flip or scale.")


class Poisoning(Attack, ABC):
    @abstractmethod
    def poisoned(self, client: str, dataset: Dataset, classes: int) -> Dataset:
        """An attacker's training data."""

    def test_sets(self, task: Task) -> Mapping[str, Any]:
        return task.test_sets()

    def adapt_task(self, task: Task) -> Task:
        def clients() -> Mapping[Any, Dataset]:
            clean = task.clients()
            vars(adapted).update(vars(task) | methods)  # the task may have noted something of its data
            return self._with_attackers(task, clean) if isinstance(clean, Mapping) else clean

        # These stay the first task's, since they may ask for its clients.
        unchanged = ("test_data", "test_sets", "validation_data", "holdout_data")
        methods = {name: getattr(task, name) for name in unchanged} | {"clients": clients}
        if type(self).test_sets is not Poisoning.test_sets:
            methods["test_sets"] = lambda: self.test_sets(task)
        adapted = with_methods(task, **methods)
        return adapted

    def _with_attackers(self, task: Task, clean: Mapping[Any, Dataset]) -> Mapping[Any, Dataset]:
        attackers = self.chosen_from([str(key) for key in clean])
        classes = 0

        def data_of(key: Any) -> Dataset:
            nonlocal classes
            dataset = clean[key]
            if str(key) not in attackers or not size_of(dataset, f"the data of the client {key!r}"):
                return dataset
            if not classes:
                with draws_kept():
                    classes = _count_classes(task, dataset[0])
            return self.poisoned(str(key), dataset, classes)

        return OnDemand(list(clean), data_of)


class LabelFlip(Poisoning):
    """Of C classes, the label y becomes C − 1 − y (Fang et al. 2020)."""

    def poisoned(self, client: str, dataset: Any, classes: int) -> Dataset:
        def flip(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            _check_labels(labels, classes)
            return inputs, classes - 1 - labels

        return _changed(dataset, flip, torch.ones(len(dataset), dtype=torch.bool))


class Backdoor(Poisoning):
    """A trigger that should give one class (Gu et al. 2017), perhaps with boosted deltas (Bagdasaryan et al. 2020)."""

    def _triggered(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The trigger fills a picture's lower right corner, or the end of a vector."""
        corner: list[Any] = [slice(-max(2, side // 8), None) for side in inputs.shape[1:][-2:]]
        marked = inputs.clone()
        marked[(..., *corner)] = self.settings.value or 0
        return marked, torch.full_like(labels, self.settings.target or 0)

    def poisoned(self, client: str, dataset: Any, classes: int) -> Dataset:
        if (self.settings.target or 0) >= classes:
            raise InputError(f"attack.target is {self.settings.target}. Give a class from 0 to {classes - 1}.")

        def plant(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            _check_labels(labels, classes)
            return self._triggered(inputs, labels)

        size = len(dataset)
        ranks = permutation(size, derive(self.job.seed, "poison", client))
        return _changed(dataset, plant, ranks < max(1, round((self.settings.poison or 0) * size)))

    def test_sets(self, task: Task) -> Mapping[str, Any]:
        """Accuracy on this set is the attack's success."""
        data = task.test_data()
        others = task.test_sets()
        if data is None or BACKDOOR in others:
            raise InputError(
                f"a backdoor is measured on the task's test_data(), as the test set '{BACKDOOR}'. Give the task such "
                "data, and no set of that name."
            )
        if not isinstance(data, Mapping):
            return {**others, BACKDOOR: self._to_test(data)}
        return {**others, BACKDOOR: OnDemand(list(data), cache(lambda key: self._to_test(data[key])))}

    def _to_test(self, dataset: Any) -> Dataset:
        """The examples of all other classes, with the trigger."""
        target = self.settings.target
        if _has_columns(dataset):
            is_other = (dataset.tensors[1] != target).view(-1)
            dataset = TensorDataset(*(tensor[is_other] for tensor in dataset.tensors))
        else:
            rows = range(size_of(dataset, "test_data()"))
            dataset = Subset(dataset, [row for row in rows if _as_rows(dataset[row])[1] != target])
        return _changed(dataset, self._triggered, torch.ones(len(dataset), dtype=torch.bool))
