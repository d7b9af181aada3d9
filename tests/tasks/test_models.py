import pytest
import torch
from torch import nn

from fedloom.tasks.models import image_model


@pytest.mark.parametrize(
    ("name", "channels", "side", "parameters"),
    [
        ("mlp", 1, 28, 199_210),
        ("lenet", 1, 28, 61_706),
        ("lenet", 3, 32, 62_006),
        ("cnn", 1, 28, 1_663_370),
        ("resnet18", 3, 32, 11_173_962),
        ("resnet18-gn", 3, 65, 11_181_642),
    ],
)
def test_models_have_their_published_sizes(name, channels, side, parameters):
    model = image_model(name, channels, side, 10)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model(torch.rand(2, channels, side, side)).shape == (2, 10)
    assert any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) == (name == "resnet18")


@pytest.mark.parametrize("name", ["lenet", "cnn"])
@pytest.mark.parametrize("side", [16, 17, 31, 35])
def test_any_side_that_a_task_allows(name, side):
    assert image_model(name, 3, side, 4)(torch.rand(1, 3, side, side)).shape == (1, 4)
