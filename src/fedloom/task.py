"""The only code that a user must write: a model, its data and its loss."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from fedloom.errors import InputError
from fedloom.model.tensors import tensors_in


@runtime_checkable
class SummedMetric(Protocol):
    """A metric that is no mean, such as AUC: computed from statistics that add up over batches.

    `compute` gives a number, or a `fedloom.Curve`.
    """

    def stats(self, output: Any, target: Any) -> Tensor: ...

    def compute(self, total: Tensor) -> Any: ...


Metric = Callable[[Any, Any, nn.Module], Tensor | float] | SummedMetric


class Task(ABC):
    """What to learn. The constructor gets the job's `task.*` keys, and runs on master and workers alike.

    fedloom seeds the global generators of torch, numpy and `random`. It also seeds the generators that a data set, a
    layer or the task holds in its attributes, or that their methods name as globals.
    """

    #: True when `model()` loads its frozen parameters from a pretrained model. They are then
    #: checked by a checksum, and neither sent nor saved.
    frozen_base: bool = False
    #: The keys that say what the weights mean, so that a worker which contradicts the master in one is refused.
    _meaning_keys: tuple[str, ...] = ()

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model. Runs under the job's seed, and reads no training data."""

    @abstractmethod
    def clients(self) -> Mapping[str, Dataset]:
        """Each client's training data, by id. The mapping may make a data set on demand. Called on workers only.

        A data set needs `__len__` and `__getitem__`, which is called each time that an example is used.
        """

    def test_data(self) -> Dataset | Mapping[str, Dataset] | None:
        """What the global model is tested on: one data set, or one for each test client."""
        return None

    def test_sets(self) -> Mapping[str, Dataset | Mapping[str, Dataset]]:
        """Further test data by name. Each is scored apart, under `tests`, and none chooses the best model."""
        return {}

    def validation_data(self, client: str) -> Dataset | None:
        """A client's held-out data, which stays at its site."""
        return None

    def holdout_data(self, client: str) -> Dataset | None:
        """What a client of `eval.holdout` is scored on. By default its training data and its validation data.

        Define it if the training data is augmented or cropped.
        """
        return None

    def person(self, example: Any) -> Hashable:
        """For `privacy.unit: person`: the id of the person whom an item of a client's data is about.

        It is a number, a string or a tuple of those. Keep it out of what `forward` gives the model.
        """
        raise NotImplementedError

    def collate(self, items: list[Any]) -> Any:
        """Make a batch of examples. fedloom moves its tensors to the device, and any object with a `to(device)`."""
        return default_collate(items)

    def forward(self, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        """The model's output and the target that `loss` and the metrics compare it with."""
        if not _may_be_a_pair(batch):
            raise InputError(
                f"a batch is a {type(batch).__name__}, and not a pair of inputs and target. "
                "Define forward(model, batch) on the task, and return the output and the target."
            )
        inputs, target = batch
        return model(inputs), target

    def loss(self, output: Any, target: Any) -> Tensor:
        """The batch's loss, as a mean over `count(target)`. By default cross-entropy."""
        # torch would take the batch for the classes, or give zero for a single one.
        if isinstance(target, Tensor) and target.is_floating_point() and target.shape[1:] in ((), (1,)):
            raise InputError(
                "the default loss is cross-entropy, and this target has one float for each example. "
                "For classes make it int64; to predict a number, define loss() on the task, such as mse_loss."
            )
        return nn.functional.cross_entropy(output, target)

    def count(self, target: Any) -> int | Tensor:
        """How many things the loss and the metrics are means over, such as tokens. By default the examples."""
        for tensor in tensors_in(target):
            if tensor.ndim:
                return tensor.shape[0]
        if isinstance(target, list | tuple):
            return len(target)
        raise InputError("the target from forward() holds no batch to count. Define count(target) on the task.")

    def metrics(self) -> Mapping[str, Metric]:
        """Metrics by name: functions `f(output, target, model)` that give a mean, or `SummedMetric`s."""
        return {}

    def make_sampler(self, data: Dataset) -> Iterable[int] | None:
        """The order of one pass over a client's data, such as a `WeightedRandomSampler`. By default a shuffle.

        It is made anew for each pass, under that pass's seed, and must have a length.
        """
        return None

    def train_client(self, model: nn.Module, client: Any) -> Mapping[str, float] | None:
        """Override this to train `model` on `client.data` by a loop of your own. Give the metrics to report.

        `client` has these attributes:

        - `id`, `round` (from 1), `data` and `device`.
        - `seed`: 32 bits, for a library that seeds the generators again.
        - `batches()`: those of the whole round, collated and on the device. A second call gives the same ones.
        - `optimizer`: the job's, at this round's rate, with any state that the client keeps.
        - `lr`, `batch_size` and `steps`: the job's settings, for an optimizer or a loader of your own.

        Train `model` in place, and carry nothing from one call to the next. Afterwards fedloom takes the trained
        values, and restores the model's device, dtypes, layers, attributes, hooks and flags, and torch's settings.
        """
        raise NotImplementedError

    def outline(self) -> nn.Module:
        """`model()` for a master that does not evaluate.

        With `frozen_base`, the frozen parameters may stay on the meta device. All else must equal `model()`'s.
        """
        return self.model()

    def start(self, model: nn.Module) -> None:  # noqa: B027
        """Called once wherever the model runs, also on a worker that joins late. The place to keep a reference model.

        `model` has the job's starting weights (after `init`), on their device. Leave its frozen weights as they are.
        """

    def _begin_analysis(self) -> None:  # noqa: B027
        """Called before any data is read, in a job that has an analysis."""

    def _for_analysis(self, data: Dataset) -> Any:
        """A client's data as `Analysis.prepare` gets it."""
        return data


def _may_be_a_pair(batch: Any) -> bool:
    if isinstance(batch, (list, tuple)):
        return len(batch) == 2
    return isinstance(batch, Iterable) and not isinstance(batch, Mapping | Tensor)


def is_built_in(code: object) -> bool:
    """Whether a class or a function is fedloom's own. One that `exec` has made may have no module."""
    return str(getattr(code, "__module__", None)).startswith("fedloom.")


def hidden_methods(task: Task) -> list[str]:
    """The methods that the task's attributes hide. A function in a method's place, such as a loss, is fine."""
    hidden = []
    for name, value in vars(task).items():
        if not callable(vars(Task).get(name)) or name == "person":  # few tasks need that one, and the name is common
            continue
        is_the_model_itself = name == "model" and isinstance(value, nn.Module)
        if is_the_model_itself or not callable(value):
            hidden.append(name)
    return hidden


def with_methods(task: Task, **methods: Callable[..., Any]) -> Task:
    """A copy with these methods replaced, so that the task's own methods still see its own clients."""
    adapted = copy.copy(task)
    vars(adapted).update(methods)
    return adapted


def overrides(task: type[Task] | Task, method: str) -> bool:
    """Whether the task, or the task's class, replaces one of the defaults."""
    found = getattr(task, method)
    function = getattr(found, "__func__", found)  # an instance's method is bound
    return function is not getattr(Task, method)
