"""Whatever state a task's own loop leaves the model and torch in, the next client and the scores do not see it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations, prune
from torch.utils.data import TensorDataset

import fedloom
from support.jobs import PLAIN, bits, merged, weights
from support.tasks import Plain, make_data

JOB = merged(PLAIN, {"eval": {"every": 1}, "client": {"batch_size": 4}})


def steps(model, client, optimizer=None, dtype=torch.float32):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), client.lr)
    for inputs, labels in client.batches():
        optimizer.zero_grad()
        cross_entropy(model(inputs.to(dtype)), labels).backward()
        optimizer.step()


class Tidy(Plain):
    """It has a tensor of each kind, and validates on its test data."""

    def model(self):
        model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))
        model[0].requires_grad_(False)
        model.register_buffer("constant", torch.tensor(1 / 3))
        return model

    def clients(self):
        return {"a": TensorDataset(*make_data(0, 8)), "b": TensorDataset(*make_data(1, 12))}

    def validation_data(self, client):
        return self.test_data() if client == "a" else None

    def train_client(self, model, client):
        steps(model, client)


def leaving(loop):
    return type("Untidy", (Tidy,), {"train_client": lambda self, model, client: loop(model, client)})


def after_training(leave):
    def loop(model, client):
        steps(model, client)
        leave(model)

    return leaving(loop)


def scores(run):
    return [(line.get("test"), line.get("validation"), line.get("personal")) for line in run.history]


def wrap_forward(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)


def wrap_layer(model):
    model[1] = nn.Sequential(model[1], nn.ReLU())


def replace_layer(model):
    model[4] = copy.deepcopy(model[4])


LEFTOVERS = {
    "forward": wrap_forward,
    "wrapper": wrap_layer,
    "layer": replace_layer,
    "tensors": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True),
    "cast": lambda model: model.double(),
    "forward hook": lambda model: model[1].register_forward_hook(lambda _, inputs, output: 2 * output),
    "gradient hook": lambda model: model[1].weight.register_hook(lambda gradient: 2 * gradient),
    "thawed": lambda model: model.requires_grad_(True),
    "frozen": lambda model: model.requires_grad_(False).eval(),
    "attribute": lambda model: setattr(model[2], "eps", 0.5),
    "no gradients": lambda _: torch.set_grad_enabled(False),
    "autocast": lambda _: torch.set_autocast_enabled("cpu", True),
    "default device": lambda _: torch.set_default_device("meta"),
}


@pytest.mark.parametrize("leave", LEFTOVERS.values(), ids=LEFTOVERS)
def test_the_run_is_that_of_a_tidy_loop(train, leave):
    run, tidy = train(JOB, task={"name": after_training(leave)}), train(JOB, task={"name": Tidy})
    assert bits(run.out) == bits(tidy.out)
    assert scores(run) == scores(tidy)


def test_each_client_finds_torch_as_the_job_set_it(train):
    found = set()

    def loop(model, client):
        found.add((torch.get_default_dtype(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()))
        steps(model, client)
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(2)
        fedloom.model.torch_private.set_deterministic_mode(0)

    train(JOB, task={"name": leaving(loop)})
    assert found == {(torch.float32, 1, True)}


@pytest.mark.parametrize("local", [[], ["4.*"]])
def test_a_loop_in_bfloat16_trains_and_rounds_nothing_else(train, local):
    def cast(model, client):
        steps(model.bfloat16(), client, dtype=torch.bfloat16)

    def on_a_copy(model, client):
        twin = copy.deepcopy(model).bfloat16()
        steps(twin, client, dtype=torch.bfloat16)
        state = {name: tensor for name, tensor in twin.state_dict().items() if not name.startswith(("0.", "constant"))}
        model.load_state_dict(state, strict=False)

    job = merged(JOB, {"client": {"local": local}})
    run, reference = train(job, task={"name": leaving(cast)}), train(job, task={"name": leaving(on_a_copy)})
    assert bits(run.out) == bits(reference.out)
    assert scores(run) == scores(reference)
    assert weights(run.out)["constant"] == torch.tensor(1 / 3)


def test_a_loop_that_raises_leaves_nothing_to_the_next_client(train):
    def failing(leave):
        def loop(model, client):
            if client.id == "a":
                leave(model)
                raise RuntimeError("given up")
            steps(model, client)

        return {"name": leaving(loop)}

    job = merged(JOB, {"round": {"on_error": "skip"}})
    run, tidy = train(job, task=failing(lambda model: wrap_layer(model.half()))), train(job, task=failing(id))
    assert bits(run.out) == bits(tidy.out)


def other_activation(model):
    model[3] = nn.ReLU()


def wider_head(model):
    model[4] = nn.Linear(6, 5)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (after_training(other_activation), r"its layer 3 \(Tanh\) was replaced"),
        (after_training(wider_head), "4.weight has another shape"),
        (after_training(lambda model: model.append(nn.Linear(3, 3))), "it has gained '5.weight'"),
        (after_training(lambda model: prune.l1_unstructured(model[1], "weight", 0.5)), "gained '1.weight_mask'"),
        (after_training(lambda model: parametrizations.weight_norm(model[1])), "left another model than it got"),
        (after_training(lambda model: model.double()[0].bias.add_(1)), "changed the frozen parameter 0.bias"),
        (leaving(lambda model, client: steps(copy.deepcopy(model), client)), "If it trains a copy"),
        (leaving(lambda model, client: steps(copy.deepcopy(model), client, client.optimizer)), "If it trains a copy"),
    ],
)
def test_what_cannot_be_put_back_is_refused(train, task, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(JOB, task={"name": task}, round={"on_error": "skip"})


def test_a_clip_that_cannot_reach_the_steps_on_a_copy_is_refused(train):
    def loop(model, client):
        twin = copy.deepcopy(model)
        steps(twin, client)
        model.load_state_dict(twin.state_dict())

    assert bits(train(JOB, task={"name": leaving(loop)}).out) == bits(train(JOB, task={"name": Tidy}).out)
    with pytest.raises(fedloom.InputError, match=r"client\.clip had no effect"):
        train(JOB, task={"name": leaving(loop)}, client={"clip": 0.1})


def test_a_loop_that_takes_no_step_is_told_once(train, caplog):
    train({"task": leaving(lambda model, client: None), "rounds": 2, "cluster": PLAIN["cluster"]})
    assert caplog.text.count("took no step for the client 'a' in round 1") == caplog.text.count("took no step") == 1
