"""Noticing that a batched pass has drawn random numbers.

Which numbers a client gets in a batched pass depends on the other clients in it. Client-level privacy cannot allow
that: its noise covers one client's own delta, and not what that client's presence does to the deltas of others.
"""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fedloom.model.vmap_rules import UnbatchableError
from fedloom.worker.trainers.context import TrainingContext


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def _states(context: TrainingContext) -> list[object]:
    """The state of every generator that a pass can draw from."""
    numpy_state: Any = np.random.get_state()
    states: list[object] = [random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]]
    states += [_state_of(generator) for generator in (torch.default_generator, *context.streams.values())]
    device = context.model.device
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
    return states


@contextmanager
def without_draws(context: TrainingContext) -> Iterator[None]:
    """Raises after a block that has drawn a random number, so that its clients train one by one.

    Each pass is watched, since a model may draw only for some batches.
    """
    before = _states(context)
    yield
    if _states(context) != before:
        raise UnbatchableError("a pass draws random numbers, as dropout does, and each client needs its own")
