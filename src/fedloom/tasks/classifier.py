"""What the built-in classifiers share."""

from collections.abc import Mapping

from torch import Tensor, nn

from fedloom.task import Metric, Task


def accuracy(output: Tensor, target: Tensor, model: nn.Module) -> Tensor:
    return (output.argmax(-1) == target).float().mean()


class Classifier(Task):
    def metrics(self) -> Mapping[str, Metric]:
        return {"accuracy": accuracy}
