"""Error feedback under secure sums: what the rounding of a site's sum has lost joins a later sum of that site.

The scale is settled only after the clients' states are stored. So the cohort's last client keeps the site's sum as it
was before the rounding, and the site notes the scale when it uploads. When that client next trains, the two give what
was lost. Like any state, it counts only if its round has.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedloom.aggregation.part import DELTA
from fedloom.model.tensors import Tensors
from fedloom.secure.client import Encoder
from fedloom.secure.messages import Terms
from fedloom.secure.record import held
from fedloom.secure.values import Values
from fedloom.system.files import read_sealed, write_sealed
from fedloom.worker.trainers.client import LocalClient
from fedloom.worker.work import MasterProxy

#: In a client's stored state: the site's mean delta, its weight, and the name of the note that has its scale.
_MEAN = "site-sum/mean"
_WEIGHT = "site-sum/weight"
_NOTE = "site-sum/note"

log = logging.getLogger("fedloom")


class SiteFeedback:
    """It stands for the master while a site trains for one round."""

    def __init__(self, master: MasterProxy, values: Callable[[int], Values], notes: Path, name: bytes) -> None:
        """`values` takes a round. `name` tells this sum from any other of the site."""
        self._master = master
        self._values = values
        self._notes = notes
        self._name = name
        #: What each client that is training has brought along, and the total of those that count.
        self._brought: dict[str, Tensor] = {}
        self._lost: Tensor | None = None
        self._last: tuple[str, Tensors] | None = None
        #: The notes that have gone into this sum. The master has chosen their scales.
        self.notes_used: list[dict[str, Any]] = []

    def begin(self, client: str) -> Tensors:
        stored = dict(self._master.begin(client))
        if _MEAN in stored:
            path = self._path(bytes(stored.pop(_NOTE).tolist()))
            mean = stored.pop(_MEAN)
            weight = int(stored.pop(_WEIGHT))
            try:
                note = read_sealed(path)
            except (FileNotFoundError, ValueError):
                log.warning("%s is missing or damaged, so what one sum's rounding lost is not made up for", path)
                return stored
            self.notes_used.append(note)
            values = self._values(note["round"])
            self._brought[client] = values.rounding_error(
                mean * note["discount"], weight, note["round"], note["settled"]
            )
        return stored

    def store(self, client: str, state: Tensors) -> None:
        """Only a client that counts has a state to store. The others still have what they brought."""
        if (lost := self._brought.pop(client, None)) is not None:
            self._lost = lost if self._lost is None else self._lost.add_(lost)
        if self._last:
            self._master.store(*self._last)
        self._last = client, {name: tensor.clone() for name, tensor in state.items()}

    def stepped(self, client: LocalClient) -> None:
        self._master.stepped(client)

    def tick(self) -> None:
        self._master.tick()

    def finish(self, round: int, tensors: Tensors, weight: int) -> Tensors:
        """Takes the mean of the site's uploads, and gives it with what earlier sums have lost."""
        if self._last is None:
            return tensors
        mean = tensors[DELTA]
        if self._lost is not None:
            mean = mean + self._lost.to(mean.device) / self._values(round).delta_times(weight)
        client, state = self._last
        note = torch.tensor(list(self._name), dtype=torch.uint8)
        self._master.store(client, state | {_MEAN: mean, _WEIGHT: torch.tensor(weight), _NOTE: note})
        self._last = None
        self._lost = None
        return tensors | {DELTA: mean}

    def noting_scale(self, encoder: Encoder, discount: Callable[[Terms], float]) -> Encoder:
        def encode(terms: Terms) -> np.ndarray:
            words = encoder(terms)
            with held(self._notes):
                note = {"round": terms.round, "settled": terms.settled, "discount": discount(terms)}
                write_sealed(self._path(self._name), note)
            return words

        return encode

    def _path(self, name: bytes) -> Path:
        return self._notes / f"{name.hex()}.json"
