"""A record of a model's structure, to restore it after code that may have wrapped, cast, moved or rebuilt it."""

import copy

import torch
from torch import Tensor, nn

from fedloom.model import torch_private
from fedloom.model.layout import named_tensors
from fedloom.system.text import some_of

#: The attributes of every module that hold its tensors, children and hooks.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]


def _tensors_of(module: nn.Module) -> dict[int, Tensor]:
    return {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}


class _Layer:
    """One module's class and attributes. Its tables are refilled in place, since handles of hooks refer to them."""

    def __init__(self, path: str, module: nn.Module) -> None:
        self.path = path
        self.module = module
        self.kind = type(module)
        self._attributes = dict(vars(module))
        self._tables = {name: copy.copy(self._attributes[name]) for name in _TABLES if name in self._attributes}

    def restore(self) -> None:
        if type(self.module) is not self.kind:  # as after a parametrization
            self.module.__class__ = self.kind
        vars(self.module).clear()
        vars(self.module).update(self._attributes)
        for name, content in self._tables.items():
            self._attributes[name].clear()
            self._attributes[name].update(content)


class _Held:
    """One tensor's memory, flag and hooks. `Module.to` and casts give a parameter other memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.data = tensor.detach()
        self._trainable = tensor.requires_grad
        self._hooks = {key for hooks in torch_private.tensor_hooks(tensor) for key in hooks}

    def has_moved(self, now: Tensor) -> bool:
        return (now.device, now.dtype, now.data_ptr()) != (self.data.device, self.data.dtype, self.data.data_ptr())

    def take(self, now: Tensor) -> None:
        """Copy the value of `now` into the old memory. An untrained value that a cast only rounded is not copied."""
        if self.has_moved(now):
            value = now.detach().to(self.data.device)
            if self._trainable or not torch.equal(value, self.data.to(value.dtype)):
                self.data.copy_(value)

    def restore(self) -> None:
        if isinstance(self.tensor, nn.Parameter) and self.has_moved(self.tensor):
            self.tensor.grad = None
            self.tensor.data = self.data
        if self.tensor.is_leaf:
            self.tensor.requires_grad = self._trainable
        for hooks in torch_private.tensor_hooks(self.tensor):
            for key in hooks.keys() - self._hooks:
                del hooks[key]


class ModuleSnapshot:
    """The snapshot copies no tensor, so `restore` keeps the values that training has written."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._layers = [_Layer(path, layer) for path, layer in module.named_modules()]
        self._held = {key: _Held(tensor) for key, tensor in _tensors_of(module).items()}
        self._named = named_tensors(module)

    def other_structure(self) -> str | None:
        """Describes the first change of layers or tensors that `restore` could not undo, if there is one."""
        layers = dict(self._module.named_modules(remove_duplicate=False))
        present = set(map(id, layers.values()))  # a layer inside a wrapper is still there
        for layer in self._layers:
            if id(layer.module) not in present and type(layers.get(layer.path)) is not layer.kind:
                return f"its layer {layer.path} ({layer.kind.__name__}) was replaced or removed"
        now = named_tensors(self._module)
        if added := [name for name in now if name not in self._named and id(now[name]) not in self._held]:
            return f"it has gained {some_of(added)}"
        for name, tensor in self._successors().items():
            if tensor is None:
                return f"it has lost {name}"
            if tensor.shape != self._held[id(self._named[name])].data.shape:
                return f"{name} has another shape"
        return None

    def _successors(self) -> dict[str, Tensor | None]:
        """By its earlier name, the tensor that now stands for each stored one."""
        by_name = named_tensors(self._module)
        by_id = _tensors_of(self._module)  # a wrapper changes a tensor's name
        return {name: by_name.get(name, by_id.get(id(tensor))) for name, tensor in self._named.items()}

    def keep_values(self) -> None:
        """Copy the values of tensors that were cast, moved or replaced into the memory that they had."""
        for name, tensor in self._successors().items():
            if tensor is not None:
                self._held[id(self._named[name])].take(tensor)

    def restore_tensors(self) -> None:
        for held in self._held.values():
            held.restore()

    def restore(self) -> None:
        self.restore_tensors()
        for layer in self._layers:
            layer.restore()
