"""Federated learning in plain PyTorch, to check fedloom against. Clients take full batches, so order is moot."""

import copy
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from support.tasks import Plain

ODD = Path(__file__).with_name("odd_models.py")


def seeded(build):
    torch.manual_seed(0)
    return build()


def flat(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def with_weights(model, vector):
    model = copy.deepcopy(model)
    vector_to_parameters(vector.clone(), model.parameters())
    return model


def backward(model, data):
    model.zero_grad()
    inputs, labels = data.tensors if hasattr(data, "tensors") else data
    loss = cross_entropy(model(inputs), labels)
    loss.backward()
    return loss.item()


def gradient(model, vector, data):
    model = with_weights(model, vector)
    backward(model, data)
    return parameters_to_vector(parameter.grad for parameter in model.parameters())


def cohorts(run):
    """Who took part in each round of a run with `eval.per_client`."""
    return [sorted(line["per_client"]["train"]) for line in run.history if line["round"]]


def setting(**task):
    """The starting model, its weights as a vector, and the clients."""
    model = seeded(Plain(**task).model)
    return model, flat(model), Plain(**task).clients()


def mean(vectors, weights):
    return sum(weight * vector for weight, vector in zip(weights, vectors, strict=True)) / sum(weights)


def assert_weights(run, vector, tolerance=2e-6):
    torch.testing.assert_close(flat(run.model), vector, atol=tolerance, rtol=0)
