import copy
import json
import math
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedloom.errors import InputError
from fedloom.model.build import build_module
from fedloom.model.flat import FlatModel
from fedloom.tasks.llm.dpo import Dpo
from fedloom.tasks.llm.pretrained import Lora
from support.tiny_llama import preferences, write_jsonl

# h is 2 for the first pair and −1 for the second.
POLICY = torch.tensor([[-3.0, -6.0], [-5.0, -2.0]])
REFERENCE = torch.tensor([[-4.0, -5.0], [-4.0, -2.0]])


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", preferences(5))


@torch.no_grad()
def move(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=0.03)


def started(task):
    """A model as a worker holds it after `init`."""
    model = FlatModel(build_module(task, seed=0), torch.device("cpu")).module
    move(model)
    task.start(model)
    return model, task.clients()["a"].items


@pytest.mark.parametrize(
    ("options", "loss", "at_the_start"),
    [
        ({}, (0.3132617 + 0.9740770) / 2, math.log(2)),
        ({"label_smoothing": 0.2}, (0.5132617 + 0.8740770) / 2, math.log(2)),
        ({"loss": "ipo"}, (1 + 4) / 2, 1),
    ],
)
def test_losses_by_hand(data, options, loss, at_the_start):
    task = Dpo("unused", data, beta=0.5, **options)
    assert task.loss(POLICY, REFERENCE).item() == pytest.approx(loss)
    assert task.loss(POLICY, POLICY).item() == pytest.approx(at_the_start)
    assert task.loss(POLICY * 1e6, REFERENCE).isfinite()
    assert task.count(REFERENCE) == 2


def test_metrics_by_hand(data):
    metrics = Dpo("unused", data, beta=0.5).metrics()
    assert {name: metric(POLICY, REFERENCE, None).item() for name, metric in metrics.items()} == {
        "reward_accuracy": 0.5,
        "reward_margin": 0.25,
        "chosen_reward": 0,
        "rejected_reward": -0.25,
    }
    assert metrics["reward_accuracy"](POLICY, POLICY, None) == 0


def test_reference_free_compares_the_policy_alone(llama, data):
    task = Dpo(llama, data, reference_free=True)
    model, pairs = started(task)
    policy, reference = task.forward(model, task.collate(pairs))
    expected = (1 + (0.1 * (policy[:, 1] - policy[:, 0])).exp()).log().mean()
    assert task.loss(policy, reference).item() == pytest.approx(expected.item())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora", [None, Lora()])
def test_the_reference_is_the_starting_model_and_stays_so(llama, data, dtype, lora):
    task = Dpo(llama, data, lora=lora, dtype=dtype)
    model, pairs = started(task)
    with torch.no_grad():
        start, reference = task.forward(model, task.collate(pairs))
    assert task.loss(start, reference).item() == pytest.approx(math.log(2), abs=1e-6)

    # Another worker first meets the pairs after training, in other batches.
    late = Dpo(llama, data, lora=lora, dtype=dtype)
    model, _ = started(late)
    move(model)
    late.forward(model, late.collate(pairs[:1:-1]))
    policy, late_reference = late.forward(model, late.collate(pairs))
    assert torch.equal(late_reference, reference)
    assert (policy - reference).abs().max() > 0.1


def test_the_reference_shares_frozen_weights_and_sees_each_pair_once(llama, data):
    task, passes = Dpo(llama, data, lora=Lora()), []
    model, pairs = started(task)
    for ours, its in zip(model.parameters(), task.reference.model.parameters(), strict=True):
        assert (ours is its) != ours.requires_grad
    task.reference.model.register_forward_hook(lambda *_: passes.append(1))
    for batch in (pairs[:3], pairs, pairs[::-1]):
        task.forward(model, task.collate(batch))
    assert len(passes) == 5


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_pairs_value_does_not_depend_on_its_batch_or_padding(llama, data, attention):
    task = Dpo(llama, data, attention=attention)
    model, pairs = started(task)
    assert model.config._attn_implementation == attention
    batch = task.collate(pairs)
    assert len(set(batch.lengths)) > 1
    together = task.forward(model, batch)[0]
    for pair, values in zip(pairs, together, strict=True):
        for side, value in zip(pair, values, strict=True):
            ids = torch.tensor(side.ids).long()
            log_probs = model(ids[None]).logits[0].log_softmax(-1)
            alone = sum(log_probs[at - 1, ids[at]] for at in range(len(ids)) if side.counted[at])
            assert value.item() == pytest.approx(alone.item(), rel=1e-6)


def test_loss_gradients_and_metrics_match_trl(llama, data, tmp_path):
    # TRL reports its use over the network, so it runs without one.
    offline = ["unshare", "--net", "--map-root-user"]
    if not find_spec("trl") or not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("needs trl, and a network namespace from unshare")
    task = Dpo(llama, data)
    model, pairs = started(task)
    move(model)
    output, target = task.forward(model, task.collate(pairs))
    loss = task.loss(output, target)
    loss.backward()

    task.save_pretrained(copy.deepcopy(model), tmp_path / "policy", merge=False)
    task.save_pretrained(task.reference.model, tmp_path / "reference", merge=False)
    rows = [
        {
            "prompt_ids": chosen.ids[~chosen.counted].tolist(),
            "chosen_ids": chosen.ids[chosen.counted].tolist(),
            "rejected_ids": rejected.ids[rejected.counted].tolist(),
        }
        for chosen, rejected in pairs
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(rows))
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    script = Path(__file__).with_name("trl_step.py")
    subprocess.run([*offline, sys.executable, script, tmp_path], env=os.environ | quiet, check=True)
    theirs = json.loads((tmp_path / "metrics.json").read_text())

    assert (output - target).abs().mean() > 0.3
    assert loss.item() == pytest.approx(theirs["loss"], rel=1e-5)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, load_file(tmp_path / "gradients.safetensors"))
    names = ["rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected"]
    ours = [metric(output, target, model).item() for metric in task.metrics().values()]
    assert ours == pytest.approx([theirs[name] for name in names], abs=1e-5)


def test_answers_that_differ_only_past_the_cut_are_dropped(llama, tmp_path, caplog):
    same = "red " * 30
    records = [*preferences(1), {"prompt": "cat", "chosen": f"{same}cat", "rejected": f"{same}dog"}]
    assert len(Dpo(llama, write_jsonl(tmp_path / "a.jsonl", records), max_length=32).clients()["a"]) == 1
    assert "1 for answers whose tokens are equal, once cut" in caplog.text


def test_ipo_takes_no_label_smoothing(data):
    with pytest.raises(InputError, match="no meaning for ipo"):
        Dpo("unused", data, loss="ipo", label_smoothing=0.1)
