import importlib
import subprocess
import sys

import pytest
import torch
import yaml
from torch import nn

from fedloom import InputError
from fedloom.config.training import ClientOptimizer
from fedloom.model import optimizers
from support.jobs import FRAGILE, PLAIN, bits, merged, write_job

hooks = importlib.import_module("torch.optim.optimizer")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"weight_decay": 0.1}])
def test_sgd_gives_torchs_bits_for_any_kind_of_gradient(options, device):
    def trained(build, step):
        torch.manual_seed(0)
        table = nn.Embedding(9, 5, sparse="weight_decay" not in options)
        model = nn.ModuleList([table, nn.Linear(5, 3).bfloat16(), nn.Linear(2, 2)]).to(device)
        optimizer = build(list(model.parameters()))
        for rows in ([1, 2], [2, 7]):
            model.zero_grad()
            model[1](table(torch.tensor(rows, device=device)).bfloat16()).square().sum().backward()
            step(optimizer)
        return model.state_dict()

    spec = ClientOptimizer(name="sgd", lr=0.3, **options)
    ours = trained(lambda parameters: optimizers.build(spec, parameters), optimizers.step)
    torchs = trained(lambda parameters: torch.optim.SGD(parameters, lr=0.3, **options), lambda sgd: sgd.step())
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)


def test_a_run_with_plain_sgd_does_not_import_torchs_compiler(tmp_path):
    program = "import sys, fedloom; fedloom.run(sys.argv[1]); print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, write_job(tmp_path, PLAIN)], text=True) == "False\n"


def test_adam_and_momentum_do_not_import_it_either_and_give_the_same_bits(train, tmp_path):
    jobs = {
        "adam": merged(FRAGILE, {"cluster": {"workers": 0}}),
        "others": merged(
            FRAGILE,
            {
                "client": {"optimizer": {"name": "adamw", "lr": 0.01}, "state": "keep"},
                "server": {"optimizer": {"name": "sgd", "lr": 1.0, "momentum": 0.9}},
                "cluster": {"workers": 0},
            },
        ),
    }
    files = [write_job(tmp_path, job, f"{name}.yaml", out=name) for name, job in jobs.items()]
    program = "import sys, fedloom; list(map(fedloom.run, sys.argv[1:])); print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, *files], text=True) == "False\n"

    importlib.import_module("torch._dynamo")  # so that the runs in this process take torch's own steps
    for name, job in jobs.items():
        assert bits(tmp_path / name) == bits(train(job).out)


def test_an_argument_in_quotes_is_a_number():
    spec = ClientOptimizer(name="lbfgs", lr="0.05", max_iter="3", line_search_fn="strong_wolfe")
    assert repr(spec.options) == "{'lr': 0.05, 'max_iter': 3, 'line_search_fn': 'strong_wolfe'}"


@pytest.mark.parametrize("name", ["FedAdam", "fedyogi", "fedadagrad", "fedavgm"])
def test_a_server_optimizer_named_as_the_algorithm_is_shown_its_place(train, name):
    with pytest.raises(InputError, match="FedAvg with a server optimizer") as refusal:
        train(PLAIN, algorithm=name)
    optimizer = yaml.safe_load(str(refusal.value).partition("server.optimizer: ")[2])
    assert train(PLAIN, server={"optimizer": optimizer}).summary["rounds"] == 2


@pytest.mark.parametrize("when", ["pre", "post"])
@pytest.mark.parametrize("scope", ["own", "global"])
def test_plain_sgd_calls_hooks(scope, when):
    weight, seen = nn.Parameter(torch.ones(())), []
    sgd, weight.grad = optimizers.build(ClientOptimizer(name="sgd", lr=0.25), [weight]), torch.ones(())
    own, shared = getattr(sgd, f"register_step_{when}_hook"), getattr(hooks, f"register_optimizer_step_{when}_hook")
    with (own if scope == "own" else shared)(lambda *_: seen.append(weight.item())):
        optimizers.step(sgd)
    assert seen == [1 if when == "pre" else 0.75]


@pytest.mark.filterwarnings("error")  # a scheduler warns if it saw no step
def test_plain_sgd_steps_under_a_scheduler():
    weight = nn.Parameter(torch.ones(()))
    sgd, weight.grad = optimizers.build(ClientOptimizer(name="sgd", lr=0.5), [weight]), torch.ones(())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
    for _ in range(2):
        optimizers.step(sgd)
        scheduler.step()
    assert weight == 0.25
