"""What a forward pass can leave in a model beside its weights. None of it may reach the next client."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.errors import UnskippableError
from fedloom.model.tensors import as_bytes, map_tensors
from fedloom.model.torch_private import non_persistent, own_buffers, version
from fedloom.system.text import some_of

_CHUNK = 1 << 20

log = logging.getLogger("fedloom")


def signature(tensor: Tensor) -> int:
    """A sum of the tensor's bits, each word weighted by its place. It is exact, and made on the tensor's device."""
    data = as_bytes(tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor)  # type: ignore[attr-defined]
    words = data.view({1: torch.uint8, 2: torch.int16}.get(tensor.dtype.itemsize, torch.int32))
    places = torch.arange(1, 2 * min(len(words), _CHUNK) + 1, 2, device=words.device)
    return hash(tuple(torch.stack([(part * places[: len(part)]).sum() for part in words.split(_CHUNK)]).tolist()))


def _extra_text(layer: nn.Module) -> str:
    """Equal for equal extra state, though each call may make new objects."""

    def plain(leaf: Any) -> Any:
        return leaf.tobytes() if isinstance(leaf, np.ndarray) else re.sub(r" at 0x\w+", "", repr(leaf))

    return repr(map_tensors(signature, layer.get_extra_state(), plain))  # type: ignore[arg-type]


def _numbers(layer: nn.Module) -> dict[str, str]:
    found = vars(layer).items()
    return {name: repr(value) for name, value in found if type(value) in (int, float) and not name.startswith("_")}


class SideEffects:
    def __init__(self, module: nn.Module, frozen: Mapping[str, Tensor]) -> None:
        """Takes note of the model as it is."""
        self._owners = [(path, owner, dict(own_buffers(owner))) for path, owner in module.named_modules()]
        self._scratch = [
            (owner, name, None if buffer is None else buffer.detach().clone())
            for _, owner, buffers in self._owners
            for name, buffer in buffers.items()
            if name in non_persistent(owner) and not (buffer is not None and buffer.is_meta)
        ]
        self._frozen = {name: (tensor, version(tensor)) for name, tensor in frozen.items()}
        self._signatures = {name: signature(tensor) for name, tensor in frozen.items()}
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
        # The version only says where to look. It rises with no new value when a parametrization is put on and taken
        # off, and a write through `.data` leaves it as it was, so after the first client all are compared.
        for name, (tensor, seen) in self._frozen.items():
            if version(tensor) != seen or not self._checked:
                if self._signatures[name] != signature(tensor):
                    raise UnskippableError(
                        f"training changed the frozen parameter {name}. To average it, make it a buffer."
                    )
                self._frozen[name] = tensor, version(tensor)
        if not self._checked:
            self._warn_of_counters()
        self._checked = True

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
