"""A resident model whose trainable parameters are views of one flat buffer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

import torch
from torch import Tensor, nn

from fedloom.errors import InputError, UnskippableError, suggest
from fedloom.model import torch_private
from fedloom.model.layout import SEGMENTS, Entry, Layout, Role, extra_state, named_tensors
from fedloom.model.side_effects import SideEffects
from fedloom.model.tensors import Recycler, Tensors, checksums, device_for, part_of


def sendable(buffers: Tensor) -> Tensor:
    """What a client uploads for buffers that it did not change: zero stands for a value that is not finite."""
    return buffers.nan_to_num(0, 0, 0)


def _form_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _tie_shared_storage(module: nn.Module) -> None:
    """Make one parameter of those tied by `a.data = b.data`, a tie that flattening would cut."""
    first_at: dict[int, nn.Parameter] = {}
    for path, owner in module.named_modules():
        for name, tensor in list(owner.named_parameters(recurse=False)):
            if not (type(tensor) is nn.Parameter and tensor.layout == torch.strided and tensor.data_ptr()):
                continue
            twin = first_at.setdefault(tensor.data_ptr(), tensor)
            if _form_of(tensor) == _form_of(twin):
                setattr(owner, name, twin)
            elif tensor.numel() and twin.numel() and (tensor.requires_grad or twin.requires_grad):
                raise InputError(
                    f"the parameter {f'{path}.{name}'.lstrip('.')} shares its memory with a different one. Give it "
                    "a clone, or keep one parameter and take the view in forward(), as in F.linear(x, weight.t())."
                )


def move_module(module: nn.Module, device: torch.device) -> None:
    """Like `module.to(device)`, but a buffer whose dtype the device lacks stays where it is."""
    staying = [
        (owner, name, buffer)
        for owner in module.modules()
        for name, buffer in torch_private.own_buffers(owner).items()
        if buffer is not None and device_for(buffer.dtype, device) != device
    ]
    for owner, name, _ in staying:
        setattr(owner, name, None)
    module.to(device)
    for owner, name, buffer in staying:
        setattr(owner, name, buffer)


def _same_shape(entry: Entry, buffer: Tensor | None) -> Tensor:
    if buffer is None or buffer.shape != entry.shape:
        now = None if buffer is None else list(buffer.shape)
        raise UnskippableError(
            f"the buffer {entry.name} changed its shape from {list(entry.shape)} to {now}, so it cannot be averaged. "
            "If it sizes itself in the first pass, as after prepare_qat, run one batch through the model inside "
            "model(). If it is a cache, register it with persistent=False."
        )
    return buffer.detach()


class FlatModel:
    """A module whose weights can be loaded and subtracted as a few flat tensors.

    Trainable parameters travel as deltas. Floating-point buffers travel as values and are averaged. Integer and bool
    buffers ("counters") take the clients' maximum. Frozen parameters, and those of `client.local`, do not travel in
    a round.
    """

    def __init__(self, module: nn.Module, device: torch.device, local: Sequence[str] = ()) -> None:
        """`local` has the patterns of `client.local`."""
        _tie_shared_storage(module)
        self.module = module
        self.device = device
        self.layout = Layout(module, local)
        tensors = named_tensors(module)
        #: The trainable parameters that clients share, in the layout's order.
        self.parameters = [tensors[name] for name in self.layout.names()]
        #: Those, and the ones that each client keeps.
        self.trained = [tensors[name] for name in self.layout.trained_names()]
        self._requires_grad = [True] * len(self.trained)
        if not self.trained:
            raise InputError("the task's model has no trainable parameter")

        #: One buffer for each stretch of parameters of one dtype, with its place in the flat segment.
        self.runs: list[tuple[slice, Tensor]] = []
        self._views: list[Tensor] = []
        self._memory = Recycler()
        for dtype, stretch in groupby(self.layout.entries["parameters"], key=lambda entry: entry.dtype):
            entries = list(stretch)
            start = entries[0].offset
            end = entries[-1].offset + entries[-1].size
            if device_for(dtype, device) != device:
                raise InputError(f"{entries[0].name} is float64, which {device} lacks. Use float32, or the CPU.")
            buffer = torch.empty(end - start, dtype=dtype, device=device)
            self.runs.append((slice(start, end), buffer))
            self._views += [entry.view(buffer, start) for entry in entries]
        self._bind()
        self._find_buffers(tensors)
        if not any(tensor.is_meta for tensor in tensors.values()):
            move_module(module, device)
            self._bind()
        self._side_effects = SideEffects(module, {})

    def settle(self) -> None:
        """Take note of the model as every client must find it, apart from its weights. `reset` returns to this."""
        tensors = named_tensors(self.module)
        stored = set(map(id, tensors.values()))
        for name, parameter in self.module.named_parameters():
            if parameter.requires_grad and id(parameter) not in stored:
                raise InputError(f"the model's state_dict leaves out the trainable {name}. Keep it in, or freeze it.")
        frozen = {entry.name: tensors[entry.name] for entry in self.layout.entries["frozen"]}
        self._requires_grad = [parameter.requires_grad for parameter in self.trained]
        self._side_effects = SideEffects(self.module, frozen)

    def _find_buffers(self, tensors: Tensors) -> None:
        # Buffers are looked up at each use, since a forward pass may assign a new tensor to one.
        homes: dict[int, list[tuple[nn.Module, str]]] = {}
        for owner in self.module.modules():
            for name, buffer in torch_private.own_buffers(owner).items():
                homes.setdefault(id(buffer), []).append((owner, name))
        self._homes = {
            role: [homes[id(tensors[entry.name])] for entry in self.layout.entries[role]] for role in SEGMENTS[1:]
        }

    def _bind(self) -> None:
        """Point each parameter at its view. cuDNN's RNNs and `p.data = ...` move parameters away."""
        for parameter, view in zip(self.parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                view.copy_(parameter.detach())
                parameter.data = view

    def _gather(self, role: Role) -> Tensor:
        """A flat copy of the buffers with this role."""
        flat = self.layout.zeros(role, device_for(self.layout.dtype(role), self.device))
        for entry, homes in zip(self.layout.entries[role], self._homes[role], strict=True):
            owner, name = homes[0]  # the others hold the same, tied buffer
            entry.view(flat).copy_(_same_shape(entry, getattr(owner, name)))
        return flat

    def weights(self) -> Tensors:
        """A copy of all that training changes, as the flat segments that are not empty."""
        self._bind()
        flat = self.layout.zeros("parameters", self.device)
        for place, buffer in self.runs:
            flat[place] = buffer
        return {"parameters": flat} | {role: self._gather(role) for role in SEGMENTS[1:] if self.layout.sizes[role]}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Take the segments that `weights` has, rounded to each tensor's own dtype."""
        if "parameters" in weights:
            self._bind()
            for place, buffer in self.runs:
                buffer.copy_(part_of(weights["parameters"], place))
        for role in SEGMENTS[1:]:
            if role in weights:
                for entry, homes in zip(self.layout.entries[role], self._homes[role], strict=True):
                    for owner, name in homes:
                        _same_shape(entry, getattr(owner, name)).copy_(entry.view(weights[role]))

    @contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Undo what the block does to the buffers. Some layers, such as observers, write theirs in eval mode too."""
        before = {role: self._gather(role) for role in SEGMENTS[1:] if self.layout.sizes[role]}
        yield
        self.load(before)  # type: ignore[arg-type]

    def reset(self) -> None:
        """Forget what the last client left beside the weights: gradients, frozen layers, non-persistent buffers."""
        for parameter, requires_grad in zip(self.trained, self._requires_grad, strict=True):
            parameter.grad = None
            parameter.requires_grad = requires_grad
        self._side_effects.clear()

    def set_training(self, mode: bool) -> None:
        # train() sets each attribute the slow way, so it is skipped where it could change nothing.
        if not all(part.training == mode and type(part).train is nn.Module.train for part in self.module.modules()):
            self.module.train(mode)

    def checked_runs(self) -> list[Tensor]:
        """The buffers of `runs` after training. Raises if training has changed anything that cannot be averaged."""
        self._side_effects.check()
        self._bind()
        return [buffer for _, buffer in self.runs]

    def changes(self, start: Mapping[str, Tensor]) -> Tensors:
        """What a client uploads for each segment, given the weights that it loaded."""
        self.checked_runs()
        delta = self._memory.empty("delta", start["parameters"].shape, start["parameters"].dtype, self.device)
        for place, buffer in self.runs:
            loaded = part_of(start["parameters"], place)
            if buffer.dtype == delta.dtype:
                torch.sub(loaded, buffer, out=part_of(delta, place))
            else:  # The start is rounded as `load` rounded it, so that an untrained value has a delta of zero.
                delta[place].copy_(loaded.to(buffer.dtype)).sub_(buffer)
        changes = {"parameters": delta}
        if "buffers" in start:
            # Values, not deltas: from a large start, a delta would round a small value away, even to below zero.
            before = start["buffers"]
            after = self._gather("buffers")
            constant = (before == after) | (before.isnan() & after.isnan())
            changes["buffers"] = torch.where(constant, sendable(before), after)
        if "counters" in start:
            changes["counters"] = self._gather("counters")
        return changes

    def named(self, *roles: Role) -> Tensors:
        """The tensors with these roles, each under its first name."""
        tensors = named_tensors(self.module)
        return {entry.name: tensors[entry.name].detach() for entry in self.layout if entry.role in roles}

    def load_named(self, saved: Mapping[str, Tensor], source: str, needed: tuple[Role, ...] = ()) -> None:
        """Take tensors by `state_dict` name. Those with a role in `needed` must all be there."""
        tensors = named_tensors(self.module)
        extras = extra_state(self.module)
        given = {}
        for name, tensor in saved.items():
            if name not in tensors and name not in extras:  # perhaps saved from a wrapped model
                name = name.replace(f"{torch_private.COMPILED_MODULE}.", "").removeprefix("module.")
            extra = extras.get(name)
            if isinstance(extra, Tensor):  # extra state cannot be loaded, so it must be equal already
                if checksums({name: extra}) != checksums({name: tensor}):
                    raise InputError(f"{source} holds another '{name}' than the task's model. Set it in model().")
                continue
            if name not in tensors:
                hint = suggest(name, list(tensors)[:200])
                raise InputError(f"{source} holds '{name}', which the task's model lacks. {hint:.200}")
            if tensor.shape != tensors[name].shape:
                shapes = f"{list(tensor.shape)} in {source}, but {list(tensors[name].shape)} in the task's model"
                raise InputError(f"'{name}' has the shape {shapes}")
            given[name] = tensor
        for entry in self.layout:
            if entry.role in needed and not given.keys() & entry.names:
                raise InputError(f"{source} lacks '{entry.name}', which the task's model needs")
        for name, tensor in given.items():
            tensors[name].detach().copy_(tensor)
