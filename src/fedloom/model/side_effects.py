"""What a forward pass can leave in a model beside its weights. None of it may reach the next client."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from fedloom.errors import UnskippableError
from fedloom.model.hashes import Hashes, quick_hash
from fedloom.model.tensors import map_tensors
from fedloom.model.torch_private import non_persistent, own_buffers, version
from fedloom.system.text import some_of

log = logging.getLogger("fedloom")


def _extra_text(layer: nn.Module) -> str:
    """A text that is equal for equal extra state, though `get_extra_state` may make new objects at each call."""

    def plain(leaf: Any) -> Any:
        return leaf.tobytes() if isinstance(leaf, np.ndarray) else re.sub(r" at 0x\w+", "", repr(leaf))

    return repr(map_tensors(quick_hash, layer.get_extra_state(), plain))  # type: ignore[arg-type]


def _numbers(layer: nn.Module) -> dict[str, str]:
    """The layer's public attributes that are plain numbers. They are text, so that NaN equals itself."""
    found = vars(layer).items()
    return {name: repr(value) for name, value in found if type(value) in (int, float) and not name.startswith("_")}


class SideEffects:
    def __init__(self, module: nn.Module, frozen: Mapping[str, Tensor]) -> None:
        """Takes note of the model as it is."""
        self._owners = [(path, owner, dict(own_buffers(owner))) for path, owner in module.named_modules()]
        #: Each non-persistent buffer's owner, name and first value.
        self._scratch: list[tuple[nn.Module, str, Tensor | None]] = []
        for _, owner, buffers in self._owners:
            for name, buffer in buffers.items():
                if name not in non_persistent(owner):
                    continue
                if buffer is None:
                    self._scratch.append((owner, name, None))
                elif not buffer.is_meta:
                    self._scratch.append((owner, name, buffer.detach().clone()))
        self._frozen = dict(frozen)
        self._frozen_hashes = Hashes(frozen)
        #: Each frozen tensor's version when it was last compared. Empty at first, so that all are compared once.
        self._versions: dict[str, int] = {}
        self._checked = False
        self._numbers = [(path, owner, _numbers(owner)) for path, owner, _ in self._owners]
        self._extras = [
            (path, owner, _extra_text(owner))
            for path, owner, _ in self._owners
            if type(owner).get_extra_state is not nn.Module.get_extra_state
        ]

    def clear(self) -> None:
        """Put non-persistent buffers back as they were."""
        for owner, name, initial in self._scratch:
            own_buffers(owner)[name] = None if initial is None else initial.clone()
        for _, owner, known in self._owners:
            for name in [name for name in non_persistent(owner) if name not in known]:
                delattr(owner, name)

    def check(self) -> None:
        """Refuse a change that could be neither averaged nor undone."""
        for path, owner, known in self._owners:
            for name, buffer in own_buffers(owner).items():
                if buffer is not None and known.get(name) is None and name not in non_persistent(owner):
                    raise UnskippableError(
                        f"the buffer {f'{path}.{name}'.lstrip('.')} first got a tensor in training, so it cannot be "
                        "averaged. Give it one in __init__, or register it with persistent=False."
                    )
        for path, owner, before in self._extras:
            if _extra_text(owner) != before:
                raise UnskippableError(
                    f"training changed what get_extra_state() gives in {path or 'the model'} ({type(owner).__name__}), "
                    "and that cannot be averaged. Keep it in a tensor, and register that with register_buffer()."
                )
        if self._frozen:
            self._check_frozen()
        if not self._checked:
            self._warn_of_counters()
        self._checked = True

    def _check_frozen(self) -> None:
        # Hashing every tensor after every client is too slow, so the versions say where to look. They prove nothing:
        # a parametrization raises one without a new value, and a write through `.data` leaves one as it was.
        written = {name: tensor for name, tensor in self._frozen.items() if version(tensor) != self._versions.get(name)}
        if changed := Hashes(written).changed_since(self._frozen_hashes):
            raise UnskippableError(
                f"training changed the frozen parameter {changed[0]}. To average it, make it a buffer."
            )
        for name, tensor in written.items():
            self._versions[name] = version(tensor)

    def _warn_of_counters(self) -> None:
        """Only a warning, since a number that a layer notes and never reads does no harm."""
        changed = [
            f"{path}.{name}".lstrip(".")
            for path, owner, before in self._numbers
            for name, text in _numbers(owner).items()
            if before.get(name, text) != text
        ]
        if changed:
            log.warning(
                "training changed the plain attribute %s of the model. It is not averaged or saved, and passes from "
                "client to client within a worker. If the model reads it, make it a buffer with register_buffer().",
                some_of(changed),
            )
