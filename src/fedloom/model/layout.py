"""Where each of a model's tensors lies in the flat tensors that travel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedloom.errors import InputError
from fedloom.model import torch_private
from fedloom.model.tensors import DTYPE_NAMES, Tensors
from fedloom.system.text import some_of

Role = Literal["parameters", "buffers", "counters", "frozen", "local"]
#: Trainable parameters, floating-point buffers, and integer or bool buffers: one flat tensor each.
SEGMENTS: tuple[Role, ...] = ("parameters", "buffers", "counters")
#: As a pattern of `client.local`, it stands for the layer of the model's last trainable parameter.
LAST_LAYER = "last layer"


@dataclass(frozen=True)
class Entry:
    """One tensor. A tied one has several names."""

    names: tuple[str, ...]
    role: Role
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    #: Where it begins in its role's flat tensor, and its number of values.
    offset: int
    size: int
    trainable: bool

    @property
    def name(self) -> str:
        return self.names[0]

    def view(self, flat: Tensor, start: int = 0) -> Tensor:
        """This tensor's part of a flat tensor that begins at offset `start`."""
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset - start)

    def describe(self) -> str:
        """The text by which a master and a worker compare their models."""
        kind = {"parameters": "trainable", "frozen": "frozen", "local": "local"}.get(self.role, "buffer")
        text = f"{kind} {str(self.dtype).removeprefix('torch.')} {list(self.shape)}"
        strides = [stride for stride, length in zip(self.strides, self.shape, strict=True) if length > 1]
        if strides != sorted(strides, reverse=True):  # it is not contiguous
            text += f" with strides {list(self.strides)}"
        if len(self.names) > 1:
            text += f", tied to {', '.join(self.names[1:])}"
        return text


def _wrapper_prefixes(model: nn.Module) -> Iterator[str]:
    """The beginnings of names that end in what `DataParallel` or `torch.compile` adds, such as `body.module.`."""
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            yield f"{path}.module.".lstrip(".")
        elif torch_private.COMPILED_MODULE in dict(module.named_children()):
            yield f"{path}.{torch_private.COMPILED_MODULE}.".lstrip(".")


def _state(model: nn.Module, own: bool) -> dict[str, Any]:
    """The `state_dict` under names without wrappers. With `own` its parameters and buffers, and else the rest."""
    prefixes = sorted(_wrapper_prefixes(model), key=len, reverse=True)
    ids = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    named = {}
    for name, value in model.state_dict(keep_vars=True).items():
        for prefix in prefixes:
            if name.startswith(prefix):
                wrapper_path = prefix.split(".")[:-2]
                name = ".".join([*wrapper_path, name.removeprefix(prefix)])
        if (id(value) in ids) == own:
            named[name] = value
    return named


def named_tensors(model: nn.Module) -> Tensors:
    """The model's own parameters and buffers, under their `state_dict` names."""
    return _state(model, own=True)


def extra_state(model: nn.Module) -> dict[str, Any]:
    """The rest of its `state_dict`, from `get_extra_state` or a hook."""
    return _state(model, own=False)


def _role(name: str, tensor: Tensor) -> Role:
    if nn.parameter.is_lazy(tensor):
        raise InputError(f"{name} has no shape yet. Run one batch through lazy modules inside model().")
    if tensor.dtype not in DTYPE_NAMES or tensor.layout != torch.strided:
        raise InputError(f"{name} is a {tensor.layout} tensor of {tensor.dtype}, which fedloom cannot store")
    if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
        return "frozen"
    if tensor.is_complex():
        raise InputError(f"{name} is complex. Keep it as real pairs, and use torch.view_as_complex in forward().")
    if isinstance(tensor, nn.Parameter):
        return "parameters"
    return "buffers" if tensor.is_floating_point() else "counters"


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Strides with no gaps, for dimensions in the tensor's own order in memory, such as channels_last."""
    contiguous = tuple(math.prod(tensor.shape[dim + 1 :]) for dim in range(tensor.ndim))
    if tensor.numel() and tensor.stride() == contiguous:
        return contiguous
    # This is kept for the rare case, since a meta tensor's empty_like imports sympy.
    template = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    return torch.empty_like(template).stride()


def _tally_ids(model: nn.Module) -> set[int]:
    return {id(getattr(module, name)) for module in model.modules() for name in getattr(module, "fedloom_tallies", ())}


def _last_layer(tensors: Tensors) -> str:
    """As a pattern."""
    trainable = [name for name, tensor in tensors.items() if tensor.requires_grad]
    layer, dot, _ = trainable[-1].rpartition(".") if trainable else ("", "", "")
    return f"{layer}{dot}*"


class Layout:
    def __init__(self, model: nn.Module, local: Sequence[str] = ()) -> None:
        """`local` has the patterns of `client.local`. What they match is in no segment, and does not travel."""
        tensors = named_tensors(model)
        local = [_last_layer(tensors) if pattern == LAST_LAYER else pattern for pattern in local]
        tally_ids = _tally_ids(model)
        tied: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            tied.setdefault(id(tensor), []).append(name)
        self.entries: dict[Role, list[Entry]] = {role: [] for role in (*SEGMENTS, "frozen", "local")}
        self.sizes = dict.fromkeys(self.entries, 0)
        self._in_order = []
        for names in tied.values():
            tensor = tensors[names[0]]
            role = _role(names[0], tensor)
            trainable = role == "parameters"
            if role != "frozen" and any(fnmatchcase(name, pattern) for name in names for pattern in local):
                role = "local"
            entry = Entry(
                names=tuple(names),
                role=role,
                shape=tuple(tensor.shape),
                strides=_dense_strides(tensor),
                dtype=tensor.dtype,
                offset=self.sizes[role],
                size=tensor.numel(),
                trainable=trainable,
            )
            self.entries[role].append(entry)
            self._in_order.append(entry)
            self.sizes[role] += entry.size
        #: The buffers to which training only adds. A module names its own in `fedloom_tallies`.
        self.tallies = [entry for entry in self.entries["buffers"] if id(tensors[entry.name]) in tally_ids]
        for pattern in local:
            if not any(fnmatchcase(name, pattern) for entry in self.entries["local"] for name in entry.names):
                changing = [entry.name for entry in self if entry.role != "frozen"]
                raise InputError(
                    f"client.local: {pattern!r} matches no tensor that training changes. A pattern must match a whole "
                    f"name, as 'head.*' does. The model has {some_of(changing[::-1], 12)}."
                )

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._in_order)

    def dtype(self, role: Role = "parameters") -> torch.dtype:
        """The dtype of a segment's sums and of the master's copy."""
        if role == "counters":
            return torch.int64
        wide = any(entry.dtype == torch.float64 for entry in self.entries[role])
        return torch.float64 if wide else torch.float32

    def zeros(self, role: Role = "parameters", device: torch.device | None = None) -> Tensor:
        return torch.zeros(self.sizes[role], dtype=self.dtype(role), device=device)

    @property
    def is_whole(self) -> bool:
        """False if each client keeps some tensors to itself, so that the global model has them untrained."""
        return not self.entries["local"]

    def names(self) -> list[str]:
        """The names of the trainable parameters in the flat segment."""
        return [entry.name for entry in self.entries["parameters"]]

    def trained_names(self) -> list[str]:
        """`names()`, and then the names of the trainable parameters that each client keeps."""
        return self.names() + [entry.name for entry in self.entries["local"] if entry.trainable]

    def split(self, flat: Tensor, role: Role = "parameters") -> list[Tensor]:
        """Views of a flat segment in the tensors' own shapes."""
        return [entry.view(flat) for entry in self.entries[role]]

    def fingerprint(self) -> dict[str, str]:
        return {entry.name: entry.describe() for entry in self}
