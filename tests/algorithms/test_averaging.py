import pytest
import safetensors.torch
import torch

import fedloom
from support.jobs import PLAIN, bits, weights
from support.odd_models import MODELS, Odd, Validated
from support.reference import ODD, assert_weights, backward, gradient, mean, seeded, setting, with_weights
from support.tasks import Plain


def odd(kind="plain", **keys):
    return {"name": f"{ODD}:Odd", "kind": kind, **keys}


def pooled_descent(model, clients, steps):
    pooled = [torch.cat(column) for column in zip(*(data.tensors for data in clients.values()), strict=True)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        backward(model, pooled)
        optimizer.step()
    return model


@pytest.mark.parametrize("group_size", [1, 3])
@pytest.mark.parametrize("kind", ["plain", "tied", "frozen", "idle", "strided", "moving", "float64", "mixed"])
def test_a_round_is_a_step_of_pooled_gradient_descent(train, kind, group_size):
    run = train(PLAIN, task=odd(kind), rounds=3, cluster={"group_size": group_size})
    expected = pooled_descent(seeded(MODELS[kind]), Odd().clients(), 3)
    saved = MODELS[kind]()
    if kind == "strided":  # safetensors cannot fill a parameter with gaps
        saved.load_state_dict(weights(run.out))
    else:
        safetensors.torch.load_model(saved, run.out / "model.safetensors")
    tolerance = 1e-14 if kind == "float64" else 1e-6
    torch.testing.assert_close(saved.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
    torch.testing.assert_close(run.model.state_dict(), saved.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["compiled", "parallel"])
def test_a_wrapped_model_is_saved_under_its_own_names(train, kind):
    assert bits(train(PLAIN, task=odd(kind)).out) == bits(train(PLAIN).out)


def test_a_compiled_part_loses_its_prefix_too(train):
    assert sorted(weights(train(PLAIN, task=odd("compiled_part")).out)) == ["0.bias", "0.weight"]


def test_a_tied_weight_travels_once_and_stays_tied(train):
    run = train(PLAIN, task=odd("tied"))
    assert run.history[1]["bytes_down"] == 4 * (16 + 4 + 4 + 12 + 3)
    assert run.model.first.weight is run.model.second.weight
    assert bits(train(PLAIN, task=odd("tied_storage")).out) == bits(run.out)


def test_frozen_layers_keep_their_bits_and_do_not_travel(train):
    decay = {"optimizer": {"name": "adamw", "lr": 0.1, "weight_decay": 0.5}}
    run = train(PLAIN, task=odd("frozen"), client=decay, server=decay)
    assert torch.equal(weights(run.out)["0.weight"], seeded(MODELS["frozen"])[0].weight)
    assert (run.history[1]["bytes_down"], run.history[1]["bytes_up"]) == (4 * 21, 4 * 4 * 21)


def test_a_parameter_with_no_gradient_does_not_decay(train):
    run = train(PLAIN, task=odd("idle"), client={"optimizer": {"name": "sgd", "lr": 0.1, "weight_decay": 0.5}})
    assert torch.equal(run.model.unused.weight, seeded(MODELS["idle"]).unused.weight)


def test_bf16_is_summed_and_kept_in_fp32(train):
    # Each server step is far below bf16's resolution, so only an fp32 copy adds them up.
    run = train(PLAIN, task=odd("bf16"), rounds=40, server={"optimizer": {"lr": 0.005}}, eval={"every": 0})
    model, clients = seeded(MODELS["bf16"]), Odd().clients()
    start = x = model.layers[0].weight.detach().float()
    bias = model.layers[0].bias.detach().float()
    for _ in range(40):
        deltas = []
        for data in clients.values():
            model.load_state_dict({"layers.0.weight": x, "layers.0.bias": bias})
            before = [parameter.detach().float() for parameter in model.parameters()]
            backward(model, data)
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            deltas.append([old - new.detach().float() for old, new in zip(before, model.parameters(), strict=True)])
        steps = [0.005 * mean(column, (5, 9, 3, 12)) for column in zip(*deltas, strict=True)]
        x, bias = x - steps[0], bias - steps[1]
    saved = weights(run.out)["layers.0.weight"]
    assert saved.dtype == torch.bfloat16
    assert (saved != start.bfloat16()).float().mean() > 0.5
    torch.testing.assert_close(saved, x.bfloat16(), atol=0, rtol=2**-7)


def test_buffers_are_averaged_or_maximised_and_never_optimised(train):
    run = train(PLAIN, task=odd("buffers"), server={"optimizer": {"name": "adam", "lr": 5}}, cluster={"group_size": 3})
    saved, start = weights(run.out), MODELS["buffers"]()
    pooled = torch.cat([data.tensors[0] for data in Odd().clients().values()])
    torch.testing.assert_close(saved["mean"], pooled.mean(0))
    assert torch.equal(saved["constant"].view(torch.int32), start.constant.view(torch.int32))
    assert torch.equal(saved["rough"], start.rough)
    assert (saved["largest"].dtype, saved["largest"].item()) == (torch.int32, 12)
    assert (saved["saw_nine"].dtype, saved["saw_nine"].item()) == (torch.bool, True)


def test_batchnorm_statistics_are_a_weighted_mean(train):
    saved = weights(train(PLAIN, task=odd("batchnorm"), rounds=1).out)
    inputs = [data.tensors[0] for data in Odd().clients().values()]
    torch.testing.assert_close(saved["0.running_var"], 0.9 + 0.1 * mean([x.var(0) for x in inputs], (5, 9, 3, 12)))
    assert saved["0.num_batches_tracked"] == 1


def test_batchnorm_takes_a_last_batch_of_one_and_a_client_of_one(train):
    run = train(PLAIN, task=odd("batchnorm", sizes=[5, 1]), rounds=1, client={"batch_size": 4})
    assert (run.history[1]["clients"], run.history[1]["examples"]) == (2, 6)
    alone = train(PLAIN, task=odd("batchnorm", sizes=[1]), rounds=1).model
    expected = pooled_descent(seeded(MODELS["batchnorm"]).eval(), Odd(sizes=[1]).clients(), 1)
    torch.testing.assert_close(alone.state_dict(), expected.state_dict())


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
def test_empty_and_broken_clients_do_not_count(train, weighting):
    task = odd(sizes=[5, 0, 3, 12], broken=["c02"])
    run = train(PLAIN, task=task, rounds=1, server={"weighting": weighting}, cluster={"group_size": 4})
    model, x, clients = setting(sizes=[5, 0, 3, 12])
    steps = [gradient(model, x, clients[client]) for client in ("c00", "c03")]
    assert_weights(run, x - 0.1 * mean(steps, (5, 12) if weighting == "examples" else (1, 1)))
    line = run.history[1]
    assert (line["clients"], line["examples"], line["left_out"]) == (2, 17, {"c02": "not finite"})
    assert line["train"]["loss"] < 2


def test_with_no_weight_at_all_the_model_stays(train):
    run = train(PLAIN, task=odd(sizes=[0, 4], broken=["c01"]), server={"optimizer": {"weight_decay": 0.1}})
    assert [line["updated"] for line in run.history[1:]] == [False, False]
    assert bits(run.out) == bits(train(PLAIN, rounds=0).out)


@pytest.mark.parametrize("temperature", [0.2, 0.001])
def test_softmax_weighting_reads_validation_data_and_does_not_overflow(train, temperature):
    weighting = {"name": "softmax", "metric": "accuracy", "temperature": temperature}
    task = {"name": f"{ODD}:Validated"}
    run = train(PLAIN, task=task, rounds=1, server={"weighting": weighting}, cluster={"group_size": 2})
    model, x, clients = setting()
    trained = {client: x - 0.1 * gradient(model, x, data) for client, data in clients.items()}
    scores = []
    for client, y in trained.items():
        inputs, labels = Validated().validation_data(client).tensors
        scores.append((with_weights(model, y)(inputs).argmax(1) == labels).float().mean().item())
    assert len(set(scores)) > 2
    shares = (torch.tensor(scores, dtype=torch.float64) / temperature).softmax(0).tolist()
    assert_weights(run, mean(trained.values(), shares))


@pytest.mark.parametrize("name", ["Odd", "Light", "Targetless"])
def test_accumulated_batches_count_for_what_they_hold(train, name):
    task = {"name": f"{ODD}:{name}"}
    whole, parts = train(PLAIN, task=task), train(PLAIN, task=task, client={"batch_size": 5, "accumulate": 3})
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict())
    assert parts.history[1]["train"] == pytest.approx(whole.history[1]["train"])


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("late", "the buffer late first got a tensor"),
        ("teacher", "changed the frozen parameter teacher"),
        ("data", "changed the frozen parameter teacher"),
        ("transposed", "1.weight shares its memory"),
    ],
)
def test_a_model_that_cannot_be_averaged_is_refused(train, kind, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PLAIN, task=odd(kind))


def test_a_scratch_buffer_made_in_forward_is_dropped_and_a_large_start_loses_nothing(train):
    assert weights(train(PLAIN, task=odd("scratch"), rounds=1).out)["least"] == torch.tensor(0.37)


def test_init_may_hold_the_frozen_base_but_no_other(train):
    task = {"name": f"{ODD}:OnBase", "kind": "frozen"}
    assert sorted(weights(train(PLAIN, task=task, init=train(PLAIN, rounds=0).out).out)) == ["2.bias", "2.weight"]
    with pytest.raises(fedloom.InputError, match="another frozen base"):
        train(PLAIN, task=task, init=train(PLAIN).out)


def test_an_infinite_default_reaches_the_runs_own_job(train):
    run = train(PLAIN, task={"name": f"{ODD}:Targetless"})
    assert len(fedloom.run(run.out / "job.yaml", ["rounds=3"]).history) == 4


OPTIMIZERS = sorted(name for name, cls in vars(torch.optim).items() if hasattr(cls, "step") and name != "Optimizer")


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "SparseAdam"])
def test_any_client_optimizer(train, name):
    options = {"lr": 0.05} | ({"max_iter": 3} if name == "LBFGS" else {})
    client = {"optimizer": {"name": name, **options}, "epochs": 2}
    run = train(PLAIN, task=odd("matrix", sizes=[12]), rounds=1, client=client)
    model, data = seeded(MODELS["matrix"]), Plain(sizes=[12]).clients()["c00"]
    optimizer = getattr(torch.optim, name)(model.parameters(), **options)
    for _ in range(2):
        optimizer.step(torch.enable_grad()(lambda: backward(model, data)))
    torch.testing.assert_close(run.model.weight, model.weight, atol=2e-3 if name == "Muon" else 1e-5, rtol=0)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name not in ("SparseAdam", "LBFGS")])
def test_any_server_optimizer_keeps_its_state_through_a_resume(train, tmp_path, name):
    job = {"task": odd("matrix"), "server": {"optimizer": {"name": name, "lr": 0.05}}, "eval": {"every": 0}}
    run = train(PLAIN, rounds=3, **job)
    model = seeded(MODELS["matrix"])
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05)
    for _ in range(3):
        x = model.weight.detach().flatten()
        deltas = [0.1 * gradient(model, x, data) for data in Plain().clients().values()]
        model.weight.grad = mean(deltas, (5, 9, 3, 12)).view(3, 4)
        optimizer.step()
    torch.testing.assert_close(run.model.weight, model.weight, atol=2e-3 if name == "Muon" else 1e-5, rtol=0)
    train(PLAIN, rounds=2, out=tmp_path / "parts", **job)
    assert bits(train(PLAIN, rounds=3, out=tmp_path / "parts", **job).out) == bits(run.out)
