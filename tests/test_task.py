import math

import pytest
import torch

from fedloom import InputError
from support.tasks import Plain


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_the_default_loss_refuses_a_number_to_predict(shape):
    with pytest.raises(InputError, match=r"define loss\(\)"):
        Plain().loss(torch.zeros(shape), torch.ones(shape))


@pytest.mark.parametrize("target", [torch.tensor([0, 1, 1]), torch.full((3, 2), 0.5)])
def test_the_default_loss_takes_classes_or_their_probabilities(target):
    assert Plain().loss(torch.zeros(3, 2), target) == pytest.approx(math.log(2))
