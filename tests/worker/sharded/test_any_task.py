"""FSDP on users' own tasks, with the algorithms and options that work on slices."""

from pathlib import Path

import pytest

from fedloom.errors import InputError
from fedloom.launch.load import load_program
from support import corrections
from support.jobs import FRAGILE, PLAIN, write_job

TASKS = Path(__file__).with_name("tasks.py")
MOMENTUM = {"name": "sgd", "lr": 0.2, "momentum": 0.9, "weight_decay": 0.01}
# A large eps, or Adam would blow the rounding of tiny gradients up.
ADAM = {"name": "adamw", "lr": 0.02, "eps": 1e-2}
TOP_HALF = {"name": "topk", "fraction": 0.5, "error_feedback": True, "download": True}


@pytest.mark.parametrize(
    ("ranks", "changes", "tolerance"),
    [
        (3, {"algorithm": "scaffold", "client": {"optimizer": ADAM, "state": "keep", "steps": 2, "clip": 0.1}}, 2e-6),
        (2, {"algorithm": {"name": "fedprox", "mu": 0.5}, "client": {"optimizer": ADAM, "state": "average"}}, 2e-6),
        (2, {"name": "Weighted", "algorithm": "fednova", "client": {"optimizer": MOMENTUM, "accumulate": 2}}, 2e-6),
        # Rounding may tip a value over to the next of int8's levels.
        (2, {"algorithm": f"{TASKS}:HalfStep", "compression": "int8", "cluster": {"loader_workers": 1}}, 1e-3),
        (2, {"compression": TOP_HALF, "cluster": {"group_size": 1}}, 2e-6),
        (2, {"compression": TOP_HALF, "client": {"state_at": "master"}, "rounds": 3}, 2e-6),
        (2, {"algorithm": f"{corrections.__file__}:Momentum"}, 2e-6),
        (3, {"algorithm": f"{TASKS}:Backwards", "client": {"batch_size": 2, "accumulate": 2}}, 2e-6),
    ],
    ids=[
        "scaffold-keep",
        "fedprox-average",
        "fednova-class-weights",
        "own-int8",
        "topk-both-ways",
        "error-feedback-in-groups",
        "own-correction",
        "own-batches",
    ],
)
def test_several_ranks_match_one(run, odd_job, assert_alike, ranks, changes, tolerance):
    job = odd_job(**changes)
    run(job, "one")
    run(job, "several", "cluster.parallel=fsdp", f"cluster.ranks={ranks}")
    assert_alike("one", "several", tolerance)


def test_a_model_with_buffers_sees_whole_batches(run, assert_alike, tmp_path):
    job = write_job(tmp_path, FRAGILE, rounds=2, client={"optimizer": MOMENTUM}, server={"optimizer": "sgd"})
    run(job, "one")
    run(job, "two", "cluster.parallel=fsdp", "cluster.ranks=2", "cluster.workers=2")
    assert_alike("one", "two")


def test_a_rank_holds_half_of_the_model_and_its_kept_copy_also_under_autocast(run, odd_job, assert_alike, tmp_path):
    job = odd_job("Deep", task={"report": "held"}, rounds=1, eval={"every": 0}, client={"autocast": "bf16"})
    run(job, "one")
    run(job, "two", "cluster.parallel=fsdp", "cluster.ranks=2")
    assert 0.5 < float((tmp_path / "held").read_text()) < 0.6
    assert_alike("one", "two", 2e-3)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"algorithm": "fedkseed"}, "fedkseed makes the whole model"),
        ({"algorithm": f"{TASKS}:OwnStep"}, r"OwnStep has its own step\(\)"),
        ({"client": {"optimizer": "lbfgs"}}, "client.optimizer: .* which lbfgs cannot"),
        ({"client": {"switch": {"round": 2, "optimizer": "adafactor"}}}, "client.switch.optimizer: .* adafactor"),
        ({"round": {"on_error": "skip"}}, "Remove round.on_error"),
    ],
)
def test_what_needs_whole_tensors_is_refused(changes, reason):
    with pytest.raises(InputError, match=reason):
        load_program(PLAIN | changes, {"cluster.parallel": "fsdp"})


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("cluster.parallel=fsdp", "needs cluster.ranks"),
        ("cluster.parallel=fsdp cluster.ranks=2 cluster.device=cuda:1 eval.every=0", "so not cuda:1"),
        ("cluster.parallel=fsdp cluster.ranks=2 round.on_error=skip", "Remove round.on_error"),
        ("cluster.parallel=tensor cluster.ranks=2", "no Hugging Face model"),
    ],
)
def test_a_refusal_ends_the_run_with_one_message(run, odd_job, overrides, reason):
    output = run(odd_job(), "run", *overrides.split(), code=2)
    assert output.count(reason) == 1
    assert "Traceback" not in output
