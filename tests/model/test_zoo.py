"""Ordinary PyTorch either trains as a plain loop does, or gets a message with the cure."""

import multiprocessing

import pytest
import torch
from safetensors.torch import load_file

import fedloom
from fedloom.config.jobfile import load_job
from fedloom.evaluation.evaluator import Evaluator
from fedloom.model.flat import FlatModel
from support.jobs import PLAIN
from support.reference import mean, seeded
from support.zoo import NOT_IN_HALF, REFUSED, SIZES, WORKING, Case, Extra

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
HALF = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


def plain_round(task, half, clip):
    states = []
    for examples in task.clients().values():
        model = seeded(task.model)
        with torch.autocast("cpu", half, enabled=bool(half)):
            loss = task.loss(*task.forward(model, task.collate([examples[at] for at in range(len(examples))])))
        loss.backward()
        gradients = [parameter.grad.to_dense() for parameter in model.parameters()]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= 0.1 * gradient * min(1, (clip or norm) / norm)
        states.append(model.state_dict())
    columns = {name: [state[name] for state in states] for name in states[0]}
    return {name: mean(c, SIZES) if c[0].is_floating_point() else torch.maximum(*c) for name, c in columns.items()}


@pytest.mark.parametrize("name", WORKING)
def test_it_trains_as_a_plain_loop_does_and_the_file_loads(train, name):
    task = WORKING[name]
    for autocast, half in HALF.items():
        for clip in (None, 0.1):
            try:
                run = train(PLAIN, task=task, rounds=1, client={"autocast": autocast, "clip": clip})
            except fedloom.InputError as refusal:
                assert half and name in NOT_IN_HALF and "remove client.autocast" in str(refusal), (autocast, refusal)
                continue
            saved = seeded(task.model)
            saved.load_state_dict(load_file(run.out / "model.safetensors"))
            tolerance = 1e-6 if not half else 2e-4 if clip else 2e-3
            torch.testing.assert_close(dict(saved.state_dict()), plain_round(task, half, clip), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_the_cure(train, name):
    task, message = REFUSED[name]
    for autocast, clip, every in ((None, None, 1), (None, 0.1, 0), ("bf16", 0.1, 1), ("fp16", None, 0)):
        with pytest.raises(fedloom.InputError, match=message) as refusal:
            train(PLAIN, task=task, client={"autocast": autocast, "clip": clip, "epochs": 2}, eval={"every": every})
        assert "Traceback" not in str(refusal.value)


def test_constant_extra_state_that_no_file_can_hold_gets_a_warning(train, caplog):
    assert train(PLAIN, task=Case(lambda: Extra({"version": 2}))).model.state == {"version": 2}
    assert "lack '_extra_state' of the state_dict" in caplog.text and "strict=False" in caplog.text


def test_init_may_hold_the_models_extra_state_but_no_other(train):
    earlier = train(PLAIN, task=WORKING["extra_state"])
    later = train(PLAIN, task=WORKING["extra_state"], init=earlier.out, rounds=0)
    torch.testing.assert_close(later.model.state_dict(), earlier.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(fedloom.InputError, match="holds another '_extra_state'"):
        train(PLAIN, task=Case(lambda: Extra(torch.zeros(2))), init=earlier.out)


def test_evaluation_leaves_no_trace_in_an_observer():
    task = WORKING["qat"]
    model = FlatModel(seeded(task.model), torch.device("cpu"))
    before = model.weights()
    assert Evaluator(load_job(PLAIN | {"out": "run"}).job, task, model).test_all().totals.count == 5
    torch.testing.assert_close(model.weights(), before, atol=0, rtol=0)


@pytest.mark.parametrize("every", [0, 1])
@pytest.mark.parametrize("name", ["ragged", "int32"])
def test_a_refusal_leaves_no_loader_process_and_no_traceback_of_one(train, name, every):
    task, message = REFUSED[name]
    with pytest.raises(fedloom.InputError, match=message) as refusal:
        train(PLAIN, task=task, cluster={"loader_workers": 1}, eval={"every": every})
    assert "Traceback" not in str(refusal.value) and not multiprocessing.active_children()


def test_sparse_gradients_name_the_optimizers_that_take_them(train):
    with pytest.raises(fedloom.InputError, match=r"Adam does not fit.*sparse=False"):
        train(PLAIN, task=WORKING["sparse"], client={"optimizer": {"name": "adam"}})
