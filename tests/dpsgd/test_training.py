from pathlib import Path

import pytest
import scipy.stats
import torch

import fedloom
from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.dpsgd.ledger import releases_in
from fedloom.system.state_folder import find_privacy_folder
from support.jobs import PLAIN, bits, forget_rounds_after, lines, merged, results, weights, write_job
from support.processes import free_address
from support.reference import flat, seeded
from support.tasks import Plain
from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl

OWN = Path(__file__).parents[1] / "support" / "private.py"
TERMS = {"unit": "example", "clip": 0.5, "noise": 1.5, "delta": 1e-5}
PRIVATE = merged(PLAIN, {"privacy": TERMS, "client": {"batch_size": 4}, "checkpoint": {"every": 1, "keep": 9}})
ONE_STEP = {"rounds": 1, "client": {"optimizer": {"name": "sgd", "lr": 1}, "steps": 1, "batch_size": 100}}


def task(name, **options):
    return {"name": f"{OWN}:{name}", **options}


def site(folder):
    """With a secret that is the same in each test session."""
    (folder / "privacy").mkdir(parents=True)
    (folder / "privacy" / "secret").write_bytes(bytes(32))
    (folder / "privacy" / "ledger").touch()
    return {"site_dir": str(folder)}


def ledger(folder):
    return releases_in(find_privacy_folder(folder / "privacy"))


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [("Plain", "fedavg"), ("Alone", "fedavg"), ("Branching", "fedavg"), ("Spoilt", "fedavg"), ("Plain", "Penalised")],
)
def test_a_step_is_the_mean_of_the_clipped_gradients(train, caplog, name, algorithm):
    penalty = algorithm == "Penalised"
    job = merged(PRIVATE, ONE_STEP) | {"algorithm": f"{OWN}:{algorithm}" if penalty else algorithm}
    run = train(job, task=task(name), privacy={"noise": 1e-9, "clip": 1.2})
    model, total, norms = seeded(Plain().model), 0, []
    for client, data in Plain().clients().items():
        for row, (x, y) in enumerate(data):
            loss = torch.nn.functional.cross_entropy(model(x), y) + penalty * model(x).square().mean()
            gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])
            norms.append(gradient.norm())
            total += gradient * min(1, 1.2 / norms[-1]) * ((name, client, row) != ("Spoilt", "c01", 2))
    assert min(norms) < 1.2 < max(norms)
    torch.testing.assert_close(flat(run.model), flat(model) - total / 29, rtol=0, atol=1e-6, check_dtype=False)
    assert ("were not finite, and count as zero" in caplog.text) == (name == "Spoilt")
    assert "left_out" not in run.history[-1]


@pytest.mark.parametrize("clip", [0.5, 1e-30])
def test_the_noise_is_gaussian_with_the_stated_deviation(train, tmp_path, clip):
    job = merged(PRIVATE, ONE_STEP) | {"task": task("OneHot", rows=20, width=100_000, size=0)}
    run = train(job, client={"batch_size": 2, "accumulate": 2}, privacy={"clip": clip}, cluster=site(tmp_path))
    noise = flat(run.model).double() / (1.5 * clip / 4)
    assert noise.std() == pytest.approx(1, abs=0.01)
    assert scipy.stats.kstest(noise.numpy(), "norm").statistic < 0.01


@pytest.mark.parametrize("size", [1.0, 1e15])
def test_batches_are_poisson_samples_and_no_example_adds_more_than_the_clip(train, tmp_path, size):
    job = merged(PRIVATE, ONE_STEP) | {"task": task("OneHot", size=size)}
    run = train(job, client={"steps": 40}, privacy={"noise": 1e-9}, cluster=site(tmp_path))
    times = flat(run.model) / (-0.5 / 100)
    assert (times - times.round()).abs().max() < 1e-3
    # Shuffled passes would take each example exactly ten times.
    assert (times.mean(), times.var()) == (pytest.approx(10, abs=0.5), pytest.approx(40 * 0.25 * 0.75, rel=0.25))
    assert times.round().sum() != 4000


def test_lines_have_the_worst_clients_epsilon_and_no_training_figures(train, caplog):
    run = train(PRIVATE, task={"sizes": [40, 9, 0]}, rounds=3, eval={"per_client": True}, log={"every": 1})
    assert [line["epsilon"] for line in run.history] == [0] + [
        epsilon([Steps(4 / 9, 1.5, 3 * round)], 1e-5) for round in (1, 2, 3)
    ]
    for line in run.history[1:]:
        assert (line["train"], line["per_client"]["train"]) == ({}, {"c00": {}, "c01": {}})
    assert "no training metrics" not in caplog.text


def test_a_budget_gives_the_noise_and_ends_the_run(train):
    run = train(PRIVATE, rounds=3, privacy={"noise": None, "epsilon": 2})
    assert 1.99 < run.history[-1]["epsilon"] <= 2
    assert len({release.steps.noise for release in ledger(run.out / "site")}) == 4  # each size has its own noise
    before, again = bits(run.out), train(PRIVATE, rounds=9, privacy={"noise": None, "epsilon": 2}, out=run.out)
    assert (again.summary["reason"], bits(run.out), len(ledger(run.out / "site"))) == ("privacy budget", before, 12)

    run = train(PRIVATE, task={"sizes": [9]}, rounds=99, privacy={"epsilon": 6}, eval={"every": 50})
    rounds = run.summary["rounds"]
    assert run.history[-1]["epsilon"] <= 6 < epsilon([Steps(4 / 9, 1.5, 3 * rounds + 3)], 1e-5)
    assert (run.summary["reason"], "test" in run.history[-1]) == ("privacy budget", True)
    assert len(ledger(run.out / "site")) == rounds
    with pytest.raises(fedloom.InputError, match=r"privacy.epsilon is 0.1, and this round would spend"):
        train(PRIVATE, privacy={"epsilon": 0.1})


def test_the_bits_follow_from_the_secret_through_any_workers_and_kills(train, cli, tmp_path):
    job = merged(PRIVATE, {"task": task("Restless"), "rounds": 12, "clients_per_round": 3, "eval": {"every": 2}})
    job = merged(job, {"client": {"optimizer": {"name": "adam", "lr": 0.01}, "state": "keep"}})
    alone = train(job, cluster=site(tmp_path / "one"))
    assert bits(train(job, rounds=1).out) != bits(train(job, rounds=1).out)

    path = write_job(tmp_path, job, cluster={"workers": 2} | site(tmp_path / "other"), checkpoint={"every": 5})
    running = cli.start("run", path)
    running.until(lambda: len(lines(tmp_path / "run")) > 7)
    running.kill()
    cli("run", path, "cluster.workers=0", "cluster.loader_workers=1")
    assert (bits(tmp_path / "run"), results(tmp_path / "run")) == (bits(alone.out), results(alone.out))
    assert len(ledger(tmp_path / "other")) == len(ledger(tmp_path / "one")) == 36 + 4 * 7  # trainings and validations


def test_a_replay_is_free_only_if_it_is_exact(train, monkeypatch):
    job = merged(PRIVATE, {"task": task("Drifting", sizes=[9]), "rounds": 3})
    first = train(job)
    before, model = (bits(first.out), results(first.out)), flat(first.model)
    forget_rounds_after(first.out, 1)
    train(job, out=first.out)
    assert (bits(first.out), results(first.out), len(ledger(first.out / "site"))) == (*before, 3)

    monkeypatch.setenv("DRIFT", "1.0001")
    forget_rounds_after(first.out, 2)
    second = train(job, out=first.out)
    assert second.history[-1]["epsilon"] == epsilon([Steps(4 / 9, 1.5, 12)], 1e-5)
    assert (flat(second.model) - model).norm() > 0.05  # the noise is new

    fresh = fedloom.run(merged(job, {"out": first.out, "seed": 1}), overwrite=True)
    assert [line["epsilon"] for line in fresh.history] == [line["epsilon"] for line in first.history]


def test_class_weights_count_when_the_loss_takes_its_own_mean(train):
    job = merged(
        PRIVATE, ONE_STEP | {"privacy": {"clip": 1000, "noise": 1e-12}, "task": task("Weighted", reduction="none")}
    )
    torch.testing.assert_close(weights(train(job).out), weights(train(job, privacy=None).out))


def test_a_costly_fork_does_not_end_another_run_of_the_site(train, tmp_path, caplog):
    job = merged(PRIVATE, {"rounds": 4, "privacy": {"noise": 5, "epsilon": 3}, "cluster": site(tmp_path / "site")})
    first = train(job)
    train(job, fork=f"{first.out}@2", rounds=3, privacy={"noise": 0.5, "epsilon": 50})
    assert bits(train(job).out) == bits(first.out)
    assert "site_dir is not used" not in caplog.text
    with pytest.raises(fedloom.InputError, match=r"cannot change .*privacy.delta"):
        train(job, fork=f"{first.out}@2", privacy={"delta": 0.01})


@pytest.mark.parametrize(("noise", "warning"), [(1.5, "privacy.rounds has no effect"), (None, "before round 2")])
def test_privacy_rounds_that_do_not_hold_are_reported(train, caplog, noise, warning):
    train(PRIVATE, rounds=2, privacy={"noise": noise, "epsilon": 8, "rounds": 1})
    assert warning in caplog.text


def test_a_run_does_not_go_on_with_another_ledger(train, tmp_path):
    run = train(PRIVATE)
    with pytest.raises(fedloom.InputError, match=r"lacks this client's earlier rounds.* point cluster.site_dir"):
        train(PRIVATE, out=run.out, rounds=3, cluster={"site_dir": str(tmp_path / "elsewhere")})


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "scaffold"},
        {"algorithm": "fednova"},
        {"algorithm": "pooled"},
        {"algorithm": {"name": "fedprox", "mu": 0.5}},
        {"algorithm": "feddyn", "client": {"state_at": "site"}},
        {"client": {"local": "2.*", "clip": 0.1, "schedule": {"name": "cosine"}}},
        {"client": {"state": "average", "optimizer": {"name": "adam", "lr": 0.01, "eps": 0.01}}},
        {"server": {"aggregate": "median", "clip": 0.05, "optimizer": {"name": "fedadam", "lr": 0.01}}},
        {"cluster": {"group_size": 2}, "round": {"timeout": 600}, "simulate": {"dropout": 0.3}},
        *({"task": task("Kinds", kind=kind)} for kind in ("tied", "sparse", "lstm", "image", "float64")),
        {"compression": {"name": "int8", "error_feedback": True, "download": True}},
        {"client": {"autocast": "bf16"}},
    ],
    ids=str,
)
def test_with_no_noise_or_clipping_other_options_do_what_they_always_do(train, changes):
    job = merged(merged(PLAIN, {"client": {"epochs": 2}}), changes)
    plain, private = train(job), train(job, privacy=TERMS | {"noise": 1e-12, "clip": 100})
    rough = "compression" in changes or "bf16" in str(changes)
    torch.testing.assert_close(weights(private.out), weights(plain.out), rtol=0, atol=2e-3 if rough else 1e-6)


def test_a_secure_sum_in_fewer_bits_costs_no_more_privacy(train, tmp_path):
    job = merged(PRIVATE, {"task": {"sizes": [9, 20, 12]}, "rounds": 1, "server": {"aggregate": "secure"}})
    job = merged(job, {"cluster": site(tmp_path)})
    packed = train(job, compression={"name": "int8", "error_feedback": True})
    assert packed.history[-1]["epsilon"] == epsilon([Steps(4 / 8, 1.5, 3)], 1e-5)  # 9 is told as a power of two


def test_secure_aggregation_gives_the_same_model_and_stops_at_the_same_budget(train, tmp_path):
    job = merged(PRIVATE, {"task": {"sizes": [9, 20], "first": "{worker}"}, "rounds": 5, "privacy": {"epsilon": 3.1}})
    job = merged(job, {"cluster": {"workers": 3, "transport": "grpc"} | site(tmp_path)})
    plain, secure = train(job, rounds=1), train(job, server={"aggregate": "secure"})
    assert (secure.summary["rounds"], secure.summary["reason"]) == (1, "privacy budget")
    assert plain.history[-1]["epsilon"] == epsilon([Steps(4 / 9, 1.5, 3)], 1e-5) < secure.history[-1]["epsilon"] == 3.1
    torch.testing.assert_close(weights(secure.out), weights(plain.out), rtol=0, atol=1e-6)


def documents(count):
    return [{"text": " ".join(map(str, record.values()))} for record in instructions(count)]


@pytest.mark.parametrize(
    ("name", "records", "options"),
    [
        ("sft", instructions, {"quantize": "nf4"}),
        ("dpo", preferences, {"gradient_checkpointing": True}),
        ("text", documents, {"max_length": 8}),
    ],
)
def test_lora(train, tmp_path, name, records, options):
    write_jsonl(tmp_path / "data.jsonl", records(6))
    settings = {"name": name, "model": str(save_tiny_llama(tmp_path / "llama")), "data": str(tmp_path / "data.jsonl")}
    settings |= {"lora": {"r": 2}, "partition": {"clients": 1}, **options}
    job = merged(PRIVATE, ONE_STEP) | {"task": settings}
    start, run = train(job, rounds=0), train(job, privacy={"noise": 1e-9, "clip": 1e-4})
    moved = torch.cat([(weights(run.out)[name] - old).flatten() for name, old in weights(start.out).items()])
    assert 1e-5 < moved.norm() <= 1e-4


TABLE = {"name": "csv", "data": "heart.csv", "features": ["age"], "target": "ill"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": task("Layered", layer="batch")}, "the BatchNorm '1' does. Use GroupNorm"),
        ({"task": task("Layered", layer="batch"), "client": {"local": "1.*"}}, "the BatchNorm '1'"),
        ({"task": task("Layered", layer="batch without statistics")}, "the BatchNorm '1'"),
        ({"task": task("Layered", layer="instance")}, "track_running_stats=False"),
        ({"task": task("Layered", layer="centre")}, "depends on the others in its batch"),
        ({"task": task("Collating", layer="centre")}, "depends on the others in its batch"),
        ({"task": task("Weighted", reduction="mean")}, "give it reduction='none'"),
        ({"task": task("Layered", layer="observer")}, "a forward pass changed '1.largest'"),
        ({"task": task("Layered", layer="max_norm")}, "a forward pass changed '1.weight'"),
        ({"task": task("Sampling")}, "Remove the task's make_sampler"),
        ({"task": task("OwnLoop")}, "Remove the task's train_client"),
        ({"algorithm": task("Prying", how="twice")}, "two gradients in one step"),
        ({"algorithm": task("Prying", how="loss")}, "asks for a batch's loss"),
        ({"algorithm": task("Prying", how="score")}, "scores a model"),
        ({"algorithm": task("Prying", how="data")}, "reads the examples"),
        ({"algorithm": task("Prying", how="batch")}, "reads the examples"),
        ({"algorithm": task("Prying", how="again")}, "goes through the batches twice"),
        ({"algorithm": "fedkseed"}, "fedkseed takes none"),
        ({"algorithm": "ditto"}, "ditto's second model"),
        ({"algorithm": "local"}, "Remove server, privacy"),
        ({"client": {"optimizer": {"name": "lbfgs"}}}, "client.optimizer cannot be lbfgs"),
        ({"client": {"compile": True}}, "Remove client.compile"),
        ({"client": {"cuda_graphs": True}}, "Remove client.cuda_graphs"),
        ({"client": {"autocast": "fp16"}}, "client.autocast: fp16"),
        ({"cluster": {"parallel": "fsdp", "ranks": 2, "workers": 1}}, "Remove cluster.parallel"),
        ({"asynchronous": {"buffer": 2}}, "Remove asynchronous"),
        ({"server": {"weighting": {"name": "softmax", "metric": "loss"}}}, "softmax server.weighting"),
        ({"eval": {"finetune": {"steps": 1}}}, "eval.finetune would report"),
        ({"round": {"on_error": "skip"}}, "Remove round.on_error"),
        ({"stop": {"metric": "train.loss"}}, "no training metrics"),
        ({"privacy": {"delta": 1e-20}}, "privacy.delta below"),
    ],
)
def test_what_would_void_the_guarantee_is_refused(train, changes, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(PRIVATE, **changes)


def test_a_check_gives_the_noise_and_leaves_no_ledger(cli, tmp_path):
    output = cli("run", write_job(tmp_path, PRIVATE, privacy={"noise": None, "epsilon": 2}), "--check")
    assert "and epsilon 1.99" in output
    assert "a client of 3 examples" in output
    assert not list(tmp_path.rglob("ledger"))


def test_a_worker_that_asks_for_it_serves_no_master_without_it(cli, tmp_path):
    address, job = free_address(), merged(PRIVATE, {"cluster": {"workers": 1, "transport": "grpc"}})
    cli.start("master", write_job(tmp_path, job, privacy=None), "--listen", address)
    output = cli("worker", write_job(tmp_path, job, "worker.yaml"), "--master", address, code=2)
    assert "this worker's job has privacy" in output
