"""What the user's code leaves in a model beside its tensors must not move the scores away from the saved model's."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fedloom
from support.jobs import PLAIN, bits
from support.tasks import Plain


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4).requires_grad_(False)
        self.head = nn.Linear(4, 3)
        self.config = SimpleNamespace(temperature=1.0, note="")
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def forward(self, x):
        return self.head(self.body(x)) * self.gain / self.config.temperature


def nothing(model):
    pass


def task(at_start=nothing, from_round_2=nothing):
    class Handled(Plain):
        def model(self):
            return Tempered()

        def start(self, model):
            at_start(model)

        def train_client(self, model, client):
            for batch in client.batches():
                client.optimizer.zero_grad()
                self.loss(*self.forward(model, batch)).backward()
                client.optimizer.step()
            if client.round >= 2:
                from_round_2(model)

    return Handled()


def warm(model):
    model.config.temperature = 5.0


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"at_start": warm}, r"start\(\) changed the model's 'config'"),
        ({"at_start": lambda model: model.gain.fill_(3)}, r"start\(\) changed the model's 'gain'"),
        ({"at_start": lambda model: model.register_forward_hook(lambda *given: given[2] * 3)}, "_forward_hooks"),
        ({"from_round_2": warm}, "training changed the model's 'config'"),
        ({"from_round_2": lambda model: model.body.weight.data.mul_(0.7)}, "changed the frozen parameter 'body"),
    ],
)
def test_a_change_that_the_output_shows_is_refused(train, changes, said):
    with pytest.raises(fedloom.InputError, match=said):
        train(PLAIN, task=task(**changes), rounds=3)


def test_a_change_that_it_does_not_show_changes_no_bit(train):
    def annotate(model):
        model.config.note = "seen"
        model.head.register_forward_hook(lambda *given: None)

    assert bits(train(PLAIN, task=task(annotate, annotate)).out) == bits(train(PLAIN, task=task()).out)
