import math
import re

import pytest
import torch

from fedloom import FedloomError, InputError
from support.jobs import PLAIN
from support.tasks import Plain


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_the_default_loss_refuses_a_number_to_predict(shape):
    with pytest.raises(InputError, match=r"define loss\(\)"):
        Plain().loss(torch.zeros(shape), torch.ones(shape))


@pytest.mark.parametrize("target", [torch.tensor([0, 1, 1]), torch.full((3, 2), 0.5)])
def test_the_default_loss_takes_classes_or_their_probabilities(target):
    assert Plain().loss(torch.zeros(3, 2), target) == pytest.approx(math.log(2))


class Hiding(Plain):
    def __init__(self):
        super().__init__()
        self.model, self.loss = torch.nn.Linear(1, 1), torch.nn.CrossEntropyLoss()
        self.test_data, self.frozen_base = [1, 2], False


def test_an_attribute_that_hides_a_method_is_named(train, caplog):
    with pytest.raises(FedloomError, match="not callable"):
        train(PLAIN, task={"name": f"{__file__}:Hiding"})
    assert set(re.findall(r"self\.(\w+), which hides", caplog.text)) == {"model", "test_data"}
