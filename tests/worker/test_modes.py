"""Each client finds the model as `train()` leaves it."""

import pytest
from torch import nn

from support.jobs import PLAIN
from support.tasks import Plain


class FreezesItsStart(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()
        return self


class Watched(Plain):
    def __init__(self, freezes: bool):
        super().__init__()
        self.kind = FreezesItsStart if freezes else nn.Sequential

    def model(self):
        return self.kind(*super().model())

    def metrics(self):
        return {"start": lambda *given: float(given[2][0].training), "end": lambda *given: float(given[2][2].training)}


@pytest.mark.parametrize("every", [0, 1])
@pytest.mark.parametrize("freezes", [False, True])
def test_clients_train_in_training_mode(train, freezes, every):
    history = train(PLAIN | {"task": Watched(freezes)}, eval={"every": every, "where": "workers"}).history
    assert [(line["train"]["start"], line["train"]["end"]) for line in history[-2:]] == [(not freezes, 1)] * 2
