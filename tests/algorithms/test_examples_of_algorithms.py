"""The algorithms in examples/ that keep state, each against a plain loop. Clients take full batches."""

import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.utils import parameters_to_vector

import fedloom
from support.jobs import FRAGILE, PLAIN, bits, merged
from support.pages import ROOT
from support.reference import assert_weights, cohorts, flat, gradient, mean, setting, with_weights

MOON, TOP_K = f"{ROOT}/examples/moon.py:Moon", f"{ROOT}/examples/top_k.py:TopK"
JOB = merged(PLAIN, {"rounds": 4, "clients_per_round": 3, "client": {"epochs": 2}, "eval": {"per_client": True}})


def test_moon(train):
    run = train(JOB, algorithm={"name": MOON, "mu": 5, "temperature": 0.3})
    (model, x, clients), last = setting(), {}
    for cohort in cohorts(run):
        for client in cohort:
            (inputs, labels), y = clients[client].tensors, x
            others = [with_weights(model, w)[:-1](inputs).detach() for w in (x, last.get(client, x))]
            for _ in range(2):
                own = with_weights(model, y)
                near, far = ((cosine_similarity(own[:-1](inputs), other) / 0.3).exp() for other in others)
                loss = cross_entropy(own(inputs), labels) - 5 * (near / (near + far)).log().mean()
                y = y - 0.1 * parameters_to_vector(torch.autograd.grad(loss, list(own.parameters())))
            last[client] = y
        x = mean([last[client] for client in cohort], [len(clients[client]) for client in cohort])
    assert_weights(run, x)
    assert (x - flat(train(JOB).model)).abs().max() > 1e-3


def test_top_k(train):
    run = train(JOB, algorithm={"name": TOP_K, "k": 5}, client={"epochs": 1})
    (model, x, clients), unsent = setting(), {}
    for cohort in cohorts(run):
        sent = []
        for client in cohort:
            delta = 0.1 * gradient(model, x, clients[client]) + unsent.get(client, 0)
            sent.append(delta * (delta.abs() >= delta.abs().sort().values[-5]))
            unsent[client] = delta - sent[-1]
        x = x - mean(sent, [len(clients[client]) for client in cohort])
    assert_weights(run, x)


def test_top_k_of_everything_is_fedavg_with_its_buffers(train):
    job = merged(PLAIN, {"task": FRAGILE["task"], "client": {"batch_size": 4}})
    torch.testing.assert_close(train(job, algorithm=TOP_K).model.state_dict(), train(job).model.state_dict())


@pytest.mark.parametrize(("algorithm", "bytes_up"), [(MOON, 4 * 55_210), (TOP_K, 8_000)], ids=["moon", "top-k"])
def test_on_digits_it_learns_counts_its_bytes_and_resumes_with_the_same_bits(tmp_path, algorithm, bytes_up):
    def run(rounds, folder):
        keys = {"algorithm": algorithm, "rounds": rounds, "out": str(tmp_path / folder), "clients_per_round": 5}
        return fedloom.run(ROOT / "examples" / "digits.yaml", keys | {"cluster.workers": 0, "cluster.device": "cpu"})

    whole, _, resumed = run(8, "whole"), run(5, "cut"), run(8, "cut")
    first, *_, last = whole.history
    assert last["test"]["loss"] < 0.95 * first["test"]["loss"]
    assert last["client_bytes_up"] == 5 * bytes_up
    assert bits(resumed.out) == bits(whole.out)
