"""What a forward pass can leave in a model beside its weights. None of it may reach the next client."""

from collections.abc import Mapping

from torch import Tensor, nn

from fedloom.errors import InputError
from fedloom.model.torch_private import non_persistent, own_buffers, version


def _signature(tensor: Tensor) -> str:
    return repr(tensor.sum().item()) if tensor.dtype.itemsize > 1 else ""  # as text, where NaN equals itself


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
        # A write through `.data` leaves the version as it was, so the first client's are compared by value.
        self._signatures = {name: _signature(tensor) for name, tensor in frozen.items()}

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
                    raise InputError(
                        f"the buffer {f'{path}.{name}'.lstrip('.')} first got a tensor in training, so it cannot be "
                        "averaged. Give it one in __init__, or register it with persistent=False."
                    )
        for name, (tensor, seen) in self._frozen.items():
            if version(tensor) != seen or (self._signatures and self._signatures[name] != _signature(tensor)):
                raise InputError(f"training changed the frozen parameter {name}. To average it, make it a buffer.")
        self._signatures = {}
