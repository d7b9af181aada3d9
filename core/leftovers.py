"""What a forward pass can leave in a model beside its weights. None of it may reach the next client."""

from collections.abc import Mapping

from torch import Tensor, nn

from fedloom.errors import InputError


def _signature(tensor: Tensor) -> str:
    return repr(tensor.sum().item()) if tensor.dtype.itemsize > 1 else ""  # as text, where NaN equals itself


class Leftovers:
    def __init__(self, module: nn.Module, frozen: Mapping[str, Tensor]) -> None:
        """Takes note of the model as it is."""
        self._owners = [(path, owner, dict(owner._buffers)) for path, owner in module.named_modules()]
        self._scratch = [
            (owner, name, None if buffer is None else buffer.detach().clone())
            for _, owner, buffers in self._owners
            for name, buffer in buffers.items()
            if name in owner._non_persistent_buffers_set and not (buffer is not None and buffer.is_meta)
        ]
        self._frozen = {name: (tensor, tensor._version) for name, tensor in frozen.items()}
        # A write through `.data` leaves the version as it was, so the first client's are compared by value.
        self._signatures = {name: _signature(tensor) for name, tensor in frozen.items()}

    def clear(self) -> None:
        """Put non-persistent buffers back as they were."""
        for owner, name, initial in self._scratch:
            owner._buffers[name] = None if initial is None else initial.clone()
        for _, owner, known in self._owners:
            for name in [name for name in owner._non_persistent_buffers_set if name not in known]:
                delattr(owner, name)

    def check(self) -> None:
        """Refuse a change that could be neither averaged nor undone."""
        for path, owner, known in self._owners:
            for name, buffer in owner._buffers.items():
                if buffer is not None and known.get(name) is None and name not in owner._non_persistent_buffers_set:
                    raise InputError(
                        f"the buffer {f'{path}.{name}'.lstrip('.')} first got a tensor in training, so it cannot be "
                        "averaged. Give it one in __init__, or register it with persistent=False."
                    )
        for name, (tensor, version) in self._frozen.items():
            if tensor._version != version or (self._signatures and self._signatures[name] != _signature(tensor)):
                raise InputError(f"training changed the frozen parameter {name}. To average it, make it a buffer.")
        self._signatures = {}
