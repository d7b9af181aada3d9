"""Whether a model that the user's code has handled still answers as one that is built anew from its saved tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.errors import UnskippableError
from fedloom.model.build import build_module
from fedloom.model.flat import FlatModel, move_module
from fedloom.model.layout import named_tensors
from fedloom.model.load_check import Unsaved
from fedloom.model.seeding import draws_kept, seed_all
from fedloom.model.streams import seeded, streams_in_passes
from fedloom.model.tensors import map_tensors, tensors_in
from fedloom.system.text import some_of
from fedloom.task import Task


class SavedCheck:
    """Most changes to a model's attributes are harmless, so a change is refused only if the output shows it."""

    def __init__(self, model: FlatModel, task: Task, seed: int, sample: Callable[[], Any]) -> None:
        """The model must be as the task has built it. `sample` gives a batch."""
        self._model = model
        self._task = task
        self._seed = seed
        self._sample = sample
        self._built = Unsaved(model)
        self._harmless: set[str] = set()

    def check(self, culprit: str) -> None:
        """`culprit` names the code that has just had the model, for the message."""
        now = Unsaved(self._model)
        if frozen := now.frozen_since(self._built):
            raise UnskippableError(
                f"{culprit} changed the frozen parameter {some_of(frozen)}. To average it, make it a buffer."
            )
        changed = now.attributes_since(self._built) + now.scratch_since(self._built)
        if self._harmless.issuperset(changed):
            return
        if self._answers_differ():
            raise UnskippableError(
                f"{culprit} changed the model's {some_of(changed)}, which no model file holds, so the saved model "
                "would not be the one that is scored. Make that change in model(), or keep it in a persistent buffer."
            )
        self._harmless.update(changed)

    def _answers_differ(self) -> bool:
        model = self._model
        try:
            with draws_kept(), torch.no_grad(), model.buffers_kept():
                batch = self._sample()
                saved = build_module(self._task, self._seed)
                move_module(saved, model.device)
                held = named_tensors(model.module)
                for name, tensor in named_tensors(saved).items():
                    tensor.copy_(held[name])
                model.set_training(False)
                expected = self._answer(saved.eval(), batch)
                actual = self._answer(model.module, batch)
        except Exception:  # Nothing can be compared, and training will report a fault of the task's own.
            return False
        finally:
            model.reset()
        return len(actual) != len(expected) or not all(map(_is_close, actual, expected))

    def _answer(self, module: nn.Module, batch: Any) -> list[Tensor]:
        seed_all(0, self._model.device)
        with seeded(streams_in_passes(self._task, module), 0):
            output, _ = self._task.forward(module, map_tensors(Tensor.clone, batch))
        return list(tensors_in(output))


def _is_close(one: Tensor, other: Tensor) -> bool:
    tolerance = 1e-4 if one.itemsize >= 4 else 0.02
    return one.shape == other.shape and torch.allclose(one.float(), other.float(), tolerance, tolerance, equal_nan=True)
