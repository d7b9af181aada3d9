"""`client.state`: what becomes of a client's optimizer state between rounds. The base class is `reset`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from fedloom.algorithm import Client, Server, Upload
from fedloom.config.job import ClientSettings
from fedloom.model import optimizers
from fedloom.model.layout import Layout
from fedloom.model.tensors import Tensors, prefixed, under

_PREFIXES = ("client-optimizer", "switched-optimizer")
_VALUES, _SHARES = "optimizer-values", "optimizer-shares"


class OptimizerState:
    def __init__(self, settings: ClientSettings, layout: Callable[[], Layout]) -> None:
        self._settings, self._layout = settings, layout

    def _prefix(self, round: int) -> str:
        """State is filed under its optimizer, so that `client.switch` finds none."""
        return _PREFIXES[self._settings.switch is not None and round >= self._settings.switch.round]

    def uploads(self, round: int) -> dict[str, Upload]:
        return {}

    def broadcast(self, server: Server) -> Tensors:
        return {}

    def update(self, server: Server, means: Tensors) -> None:
        """Take this piece's own uploads out of `means`."""

    def before(self, client: Client, stored: Tensors) -> None:
        """Prepare the client's optimizer, given all that the master stores for it."""

    def export(self, client: Client) -> Tensors:
        """What outlasts the round of the trained client's optimizer."""
        reset = self._settings.state == "reset"
        return {} if reset else optimizers.export_state(client.optimizer, self._layout().trained_names())

    def after(self, round: int, state: Tensors, device: torch.device) -> tuple[Tensors, Tensors]:
        """Of what `export` gave: what to store for the client, and what to upload."""
        return {}, {}


class Kept(OptimizerState):
    def before(self, client: Client, stored: Tensors) -> None:
        optimizers.import_state(
            client.optimizer, self._layout().trained_names(), under(self._prefix(client.round), stored)
        )

    def after(self, round: int, state: Tensors, device: torch.device) -> tuple[Tensors, Tensors]:
        return prefixed(self._prefix(round), state), {}


@dataclass(frozen=True)
class _Slot:
    place: slice
    shape: torch.Size
    dtype: torch.dtype


class Averaged(OptimizerState):
    """A parameter that got no gradient has no state, so each slot is averaged over the clients that have it."""

    def __init__(self, settings: ClientSettings, layout: Callable[[], Layout]) -> None:
        super().__init__(settings, layout)
        self._slots_by_prefix: dict[str, dict[str, _Slot]] = {}

    def _slots(self, round: int) -> dict[str, _Slot]:
        """The state's tensors, learnt from one step on each parameter in turn."""
        if self._prefix(round) not in self._slots_by_prefix:
            slots, offset = {}, 0
            for entry in self._layout().entries["parameters"]:
                parameter = nn.Parameter(torch.zeros(entry.shape, dtype=entry.dtype))
                parameter.grad = torch.ones_like(parameter)
                optimizer = optimizers.build(self._settings.optimizer_at(round), [parameter])
                optimizer.step()
                for path, tensor in sorted(optimizers.export_state(optimizer, [entry.name]).items()):
                    slots[path] = _Slot(slice(offset, offset := offset + tensor.numel()), tensor.shape, tensor.dtype)
            self._slots_by_prefix[self._prefix(round)] = slots
        return self._slots_by_prefix[self._prefix(round)]

    def uploads(self, round: int) -> dict[str, Upload]:
        if not (slots := list(self._slots(round).values())):
            return {}
        values = Upload(slots[-1].place.stop, dtype=self._layout().dtype())
        return {_VALUES: values, _SHARES: Upload(len(slots))}

    def broadcast(self, server: Server) -> Tensors:
        return prefixed(_PREFIXES[0], under(self._prefix(server.round), server.state))

    def update(self, server: Server, means: Tensors) -> None:
        prefix = self._prefix(server.round)
        if prefix != _PREFIXES[0]:
            for path in under(_PREFIXES[0], server.state):
                del server.state[f"{_PREFIXES[0]}/{path}"]
        if not (slots := self._slots(server.round)):
            return
        values, shares = means.pop(_VALUES), means.pop(_SHARES).tolist()
        for (path, slot), share in zip(slots.items(), shares, strict=True):
            if share > 0:
                mean = values[slot.place].view(slot.shape) / share
                server.state[f"{prefix}/{path}"] = mean.round() if path.endswith("/step") else mean

    def before(self, client: Client, stored: Tensors) -> None:
        slots, means = self._slots(client.round), under(_PREFIXES[0], client.message)
        state = {path: mean.to(slots[path].dtype) for path, mean in means.items()}
        optimizers.import_state(client.optimizer, self._layout().trained_names(), state)

    def after(self, round: int, state: Tensors, device: torch.device) -> tuple[Tensors, Tensors]:
        declared = self.uploads(round)
        upload = {name: torch.zeros(kind.size, dtype=kind.dtype, device=device) for name, kind in declared.items()}
        for index, (path, slot) in enumerate(self._slots(round).items()):
            if path in state:
                upload[_VALUES][slot.place] = state[path].to_dense().reshape(-1)
                upload[_SHARES][index] = 1
        return {}, upload


MODES: dict[str, type[OptimizerState]] = {"reset": OptimizerState, "keep": Kept, "average": Averaged}
