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

_BEFORE_SWITCH = "client-optimizer"
_AFTER_SWITCH = "switched-optimizer"
_VALUES = "optimizer-values"
_SHARES = "optimizer-shares"


class OptimizerState:
    #: Whether any of the state outlasts a round, and whether that is in the client's stored state.
    lasts = False
    is_stored_for_client = False

    def __init__(self, settings: ClientSettings, layout: Callable[[], Layout]) -> None:
        self._settings = settings
        self._layout = layout

    def _prefix(self, round: int) -> str:
        """State is filed under its optimizer, so that `client.switch` finds none."""
        return _AFTER_SWITCH if self._settings.has_switched(round) else _BEFORE_SWITCH

    def uploads(self, round: int) -> dict[str, Upload]:
        return {}

    def broadcast(self, server: Server) -> Tensors:
        return {}

    def update(self, server: Server, means: Tensors) -> None:
        """Take the optimizer's uploads out of `means`, and keep what the next round needs of them."""

    def before(self, client: Client, stored: Tensors) -> None:
        """Prepare the client's optimizer, given all that the master stores for it."""

    def export(self, client: Client) -> Tensors:
        """The part of the trained client's optimizer that outlasts the round."""
        if not self.lasts:
            return {}
        return optimizers.export_state(client.optimizer, self._layout().trained_names())

    def after(self, round: int, state: Tensors, device: torch.device) -> tuple[Tensors, Tensors]:
        """Split what `export` gave into what to store for the client, and what to upload."""
        return {}, {}


class Kept(OptimizerState):
    lasts = True
    is_stored_for_client = True

    def before(self, client: Client, stored: Tensors) -> None:
        optimizers.import_state(
            client.optimizer, self._layout().trained_names(), under(self._prefix(client.round), stored)
        )

    def after(self, round: int, state: Tensors, device: torch.device) -> tuple[Tensors, Tensors]:
        return prefixed(self._prefix(round), state), {}


@dataclass(frozen=True)
class _Slot:
    """Where one tensor of the optimizer's state lies in the flat upload."""

    place: slice
    shape: torch.Size
    dtype: torch.dtype


class Averaged(OptimizerState):
    """A parameter that got no gradient has no state, so each slot is averaged over the clients that have it."""

    lasts = True

    def __init__(self, settings: ClientSettings, layout: Callable[[], Layout]) -> None:
        super().__init__(settings, layout)
        self._slots_by_prefix: dict[str, dict[str, _Slot]] = {}

    def _slots(self, round: int) -> dict[str, _Slot]:
        """The state's tensors, learnt from one step on each parameter in turn."""
        if self._prefix(round) not in self._slots_by_prefix:
            slots = {}
            offset = 0
            for entry in self._layout().entries["parameters"]:
                parameter = nn.Parameter(torch.zeros(entry.shape, dtype=entry.dtype))
                parameter.grad = torch.ones_like(parameter)
                optimizer = optimizers.build(self._settings.optimizer_at(round), [parameter])
                optimizer.step()
                for path, tensor in sorted(optimizers.export_state(optimizer, [entry.name]).items()):
                    end = offset + tensor.numel()
                    slots[path] = _Slot(slice(offset, end), tensor.shape, tensor.dtype)
                    offset = end
            self._slots_by_prefix[self._prefix(round)] = slots
        return self._slots_by_prefix[self._prefix(round)]

    def uploads(self, round: int) -> dict[str, Upload]:
        slots = list(self._slots(round).values())
        if not slots:
            return {}
        values = Upload(slots[-1].place.stop, dtype=self._layout().dtype())
        return {_VALUES: values, _SHARES: Upload(len(slots))}

    def broadcast(self, server: Server) -> Tensors:
        # In the broadcast, the state has one prefix whichever optimizer it belongs to.
        return prefixed(_BEFORE_SWITCH, under(self._prefix(server.round), server.state))

    def update(self, server: Server, means: Tensors) -> None:
        prefix = self._prefix(server.round)
        if prefix != _BEFORE_SWITCH:
            for path in under(_BEFORE_SWITCH, server.state):
                del server.state[f"{_BEFORE_SWITCH}/{path}"]
        slots = self._slots(server.round)
        if not slots:
            return
        values = means.pop(_VALUES)
        shares = means.pop(_SHARES).tolist()
        for (path, slot), share in zip(slots.items(), shares, strict=True):
            if share > 0:
                mean = values[slot.place].view(slot.shape) / share
                server.state[f"{prefix}/{path}"] = mean.round() if path.endswith("/step") else mean

    def before(self, client: Client, stored: Tensors) -> None:
        slots = self._slots(client.round)
        means = under(_BEFORE_SWITCH, client.message)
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
