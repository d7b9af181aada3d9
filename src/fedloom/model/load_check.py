"""Holding an algorithm's own `load` to what a model file keeps, so that the saved model is the one that was scored."""

from collections.abc import Callable

from fedloom.errors import UnskippableError
from fedloom.model.flat import FlatModel
from fedloom.model.layout import SEGMENTS, Role
from fedloom.model.side_effects import signature
from fedloom.model.snapshot import Snapshot
from fedloom.system.text import some_of


def _signatures(model: FlatModel, *roles: Role) -> dict[str, int]:
    tensors = model.named(*roles)
    return {name: signature(tensor) for name, tensor in tensors.items() if tensor.numel() and not tensor.is_meta}


def _changed(before: dict[str, int], after: dict[str, int]) -> list[str]:
    return [name for name in before if before[name] != after[name]]


def load_checked(model: FlatModel, load: Callable[[], None]) -> None:
    """Processes load a model more or less often, so nothing may depend on the loads before."""
    snapshot, frozen = Snapshot(model.module), _signatures(model, "frozen")
    load()
    if change := snapshot.other_structure():
        raise UnskippableError(f"the algorithm's load() rebuilt the model: {change}. Build it in the task's model().")
    if names := _changed(frozen, _signatures(model, "frozen")):
        raise UnskippableError(
            f"the algorithm's load() changed the frozen {some_of(names)}, so the saved model would not be the one "
            "that is scored. Have the model keep that change in a buffer, with register_buffer(), and load that."
        )
    if names := snapshot.changed_attributes():
        raise UnskippableError(
            f"the algorithm's load() set the model's plain attribute {some_of(names)}, which no model file holds. "
            "If the model's output depends on it, make it a buffer. If only training does, set it in train()."
        )
    once = _signatures(model, *SEGMENTS)
    load()
    if names := _changed(once, _signatures(model, *SEGMENTS)):
        raise UnskippableError(
            f"the algorithm's load() gives another {some_of(names)} when it is called again with the same message. "
            "Have broadcast() send the whole value, and load() assign it."
        )
