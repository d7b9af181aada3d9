"""What an example's pass leaves in the model. No noise covers it, so it must reach no other example and no upload."""

from collections.abc import Mapping
from itertools import chain

from torch import Tensor, nn

from fedloom.dpsgd.rules import UnfitError
from fedloom.model.noise import digest, pieces_of
from fedloom.model.torch_private import non_persistent, own_buffers, own_parameters, version


def check_unchanged(before: Mapping[str, object], after: Mapping[str, object]) -> None:
    for name, now in after.items():
        if before.get(name) != now:
            raise UnfitError(
                f"no layer may keep anything of the examples, and a forward pass changed '{name}'. "
                "Give it fixed values that do not come from the data, or use a layer such as LayerNorm."
            )


def buffer_digests(model: nn.Module) -> dict[str, str]:
    """Unlike a tensor's version, a digest also shows a write through `.data`. It is too slow for each step."""
    return {name: digest(pieces_of({name: buffer})) for name, buffer in model.named_buffers()}


def _stamp(tensor: Tensor | None) -> tuple[int, int]:
    """Changes when the tensor is replaced, or written in place."""
    if tensor is None:
        return id(None), 0
    return id(tensor), version(tensor)


class _Scratch:
    """A layer's non-persistent buffers, which it may set for an example, as rotary embeddings do by its length."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._buffers = self._now()
        self._values = {name: buffer.clone() for name, buffer in self._buffers.items() if buffer is not None}
        self._stamps = self._stamps_now()
        #: The layer's attributes are restored too, since they may describe the buffers, such as the length of a cache.
        self._attributes = dict(vars(layer))

    def _now(self) -> dict[str, Tensor | None]:
        buffers = own_buffers(self._layer)
        return {name: buffers[name] for name in non_persistent(self._layer) if name in buffers}

    def _stamps_now(self) -> dict[str, tuple[int, int]]:
        return {name: _stamp(buffer) for name, buffer in self._now().items()}

    def wipe(self) -> None:
        if self._stamps_now() == self._stamps:
            return
        for name in self._now().keys() - self._buffers.keys():
            delattr(self._layer, name)
        for name, buffer in self._buffers.items():
            if buffer is not None and _stamp(buffer) != self._stamps[name]:
                buffer.detach().copy_(self._values[name])
            own_buffers(self._layer)[name] = buffer
        vars(self._layer).clear()
        vars(self._layer).update(self._attributes)
        self._stamps = self._stamps_now()


class Traces:
    def __init__(self, model: nn.Module) -> None:
        """Takes note of the model as it is."""
        self._layers = list(model.named_modules())
        self._scratches = [_Scratch(layer) for _, layer in self._layers]
        self._before = self._stamps()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return {
            f"{path}.{name}".lstrip("."): _stamp(tensor)
            for path, layer in self._layers
            for name, tensor in chain(own_parameters(layer).items(), own_buffers(layer).items())
            if name not in non_persistent(layer)
        }

    def wipe(self) -> None:
        """Put non-persistent buffers back. To refuse a change there would tell of the example that made it."""
        for scratch in self._scratches:
            scratch.wipe()

    def check(self) -> None:
        """Only the optimizer may change any other tensor."""
        check_unchanged(self._before, self._stamps())
