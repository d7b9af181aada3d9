"""The table of refusals: every pair in it is refused at load, with its own message."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import fedloom
from fedloom.aggregation.part import Need
from fedloom.config.jobfile import load_job
from fedloom.launch.check import check_job
from fedloom.launch.load import load_program, program_of
from fedloom.launch.saved import SavedRun
from fedloom.model.devices import torch_settings_restored
from fedloom.refusals import features as f
from fedloom.refusals.check import first_refusal, setup_of
from fedloom.refusals.table import TABLE
from fedloom.worker.job import Workload
from support.jobs import PLAIN, merged, write_job
from support.tasks import Plain

HERE = Path(__file__)
PRIVACY = {"clip": 1, "noise": 1, "delta": 1e-5}


class OwnLoop(Plain):
    def train_client(self, model, client):
        pass


class OwnSampler(Plain):
    def make_sampler(self, data):
        return range(len(data))


class Answering(Plain):
    def answer_tests(self):
        pass


class WithTestSets(Plain):
    def test_sets(self):
        return {"again": self.test_data()}


class Choosy(fedloom.Algorithm):
    def select(self, server, count):
        return server.clients[:count]


class Writing(fedloom.Algorithm):
    def message(self, server, client):
        return {}


class Regularised(fedloom.Algorithm):
    def extra_loss(self, client, batch, output):
        return output.square().mean()


#: The keys that give a job each feature.
KEYS = {
    f.NEEDS_DELTAS: {"compression": "int8"},
    f.NEEDS_SINGLE_DELTAS: {"server.clip": 1},
    f.NEEDS_EQUAL_WEIGHTS: {"server.aggregate": "median"},
    f.NEEDS_NO_OTHER_UPLOADS: {"privacy": PRIVACY},
    f.ANALYSIS: {"rounds": 0, "analysis": {"name": "glm", "family": "binomial"}},
    f.SAMPLED_CLIENTS: {"clients_per_round": 0.5},
    f.OTHER_AGGREGATE: {"server.aggregate": "median"},
    f.OTHER_ALGORITHM: {"algorithm": "scaffold"},
    f.INIT: {"init": "earlier"},
    f.FORK: {"fork": "earlier@1"},
    f.ATTACK: {"attack": {"name": "sign_flip", "fraction": 0.25}},
    f.ATTACK_ON_DELTAS: {"attack": {"name": "sign_flip", "fraction": 0.25}},
    f.ALIE: {"attack": {"name": "alie", "fraction": 0.25}},
    f.OWN_AGGREGATOR: {"server.aggregate": "fedloom.aggregators:Median"},
    f.UNEQUAL_EPOCHS: {"client.epochs": 3, "client.min_epochs": 1},
    f.ACCUMULATE: {"client.accumulate": 2},
    f.AUTOCAST: {"client.autocast": "bf16"},
    f.FP16: {"client.autocast": "fp16"},
    f.COMPILE: {"client.compile": True},
    f.CUDA_GRAPHS: {"client.cuda_graphs": True},
    f.LOCKSTEP: {"client.lockstep": True},
    f.LOCAL_TENSORS: {"client.local": "2.*"},
    f.AVERAGED_STATE: {"client.state": "average"},
    f.LASTING_MOMENTUM: {"client.state": "keep", "client.optimizer": {"name": "sgd", "momentum": 0.9}},
    f.LASTING_STATE: {"client.state": "keep"},
    f.STATE_AT_MASTER: {"client.state_at": "master"},
    f.LBFGS: {"client.optimizer": "lbfgs"},
    f.SPARSE_ADAM: {"client.switch": {"round": 2, "optimizer": "sparseadam"}},
    f.NOT_ELEMENTWISE: {"client.optimizer": "adafactor"},
    f.AVERAGED_SWITCH: {"client.state": "average", "client.switch": {"round": 2, "optimizer": "adam"}},
    f.PRIVACY: {"privacy": PRIVACY | {"unit": "example"}},
    f.CLIENT_PRIVACY: {"privacy": PRIVACY},
    f.NOISE_AT_MASTER: {"privacy": PRIVACY},
    f.NOISE_IN_SHARES: {"privacy": PRIVACY, "server.aggregate": "secure"},
    f.CLIENT_STATE: {"client.state": "keep"},
    f.ERROR_FEEDBACK: {"compression": {"name": "int8", "error_feedback": True, "download": True}},
    f.UPLOAD_COMPRESSION: {"compression": "int8"},
    f.DP_SGD: {"privacy": PRIVACY | {"unit": "example"}},
    f.TINY_DELTA: {"privacy": PRIVACY | {"unit": "example", "delta": 1e-20}},
    f.SECURE: {"server.aggregate": "secure"},
    f.KRUM: {"server.aggregate": {"name": "krum", "bad_clients": 1}},
    f.NOT_THE_MEAN: {"server.aggregate": "median"},
    f.SERVER_CLIP: {"server.clip": 1},
    f.SERVER_SETTINGS: {"server.optimizer": "fedadam"},
    f.SOFTMAX: {"server.weighting": {"name": "softmax", "metric": "loss"}},
    f.UNEQUAL_WEIGHTS: {"server.weighting": "examples"},
    f.COMPRESSION: {"compression": "int8"},
    f.TOO_FEW_FOR_KRUM: {"clients_per_round": 4},
    f.TOO_FEW_FOR_A_SECURE_SUM: {"eval.clients": 2},
    f.BUFFERED: {"asynchronous.buffer": 2},
    f.STALENESS: {"asynchronous.staleness": 0.5},
    f.SEVERAL_CLIENTS: {"asynchronous.buffer": 2},
    f.REPLAY: {"asynchronous.replay": "elsewhere"},
    f.SIMULATE: {"simulate.seconds": "lognormal"},
    f.DROPOUT: {"simulate.dropout": 0.1},
    f.TIMEOUT: {"round.timeout": 60},
    f.MIN_CLIENTS: {"round.min_clients": 3},
    f.THRESHOLD: {"round.min_sites": 3, "server.aggregate": "secure"},
    f.OPEN_SUMS: {"server.aggregate": "mean"},
    f.SKIP_ON_ERROR: {"round.on_error": "skip"},
    f.SMALLER_COHORT: {"clients_per_round": 2},
    f.NO_EVALUATION: {"eval.every": 0},
    f.PER_CLIENT: {"eval.per_client": True},
    f.NOT_PER_CLIENT: {"eval.per_client": False},
    f.HOLDOUT: {"eval.holdout": "c01"},
    f.NAMED_TESTS_ON_WORKERS: {"task": f"{HERE}:WithTestSets", "eval.where": "workers"},
    f.FINETUNE: {"eval.finetune.steps": 1},
    f.GENERATE: {"task": f"{HERE}:Answering", "eval.generate.show": 1},
    f.BETWEEN_EVALUATIONS: {"eval.every": 2, "eval.generate.every": 3},
    f.TESTS_ON_WORKERS: {"eval.where": "workers"},
    f.STOP_RULES: {"stop.patience": 2},
    f.STOP_ON_WORST: {"stop.metric": "validation.worst.accuracy", "eval.per_client": True},
    f.STOP_ON_TRAINING: {"stop.metric": "train.loss"},
    f.STOP_ON_CLIENTS: {"stop.metric": "validation.loss"},
    f.STOP_ON_OWN_MODELS: {"stop.metric": "personal.loss", "algorithm": "ditto"},
    f.NO_OWN_MODELS: {"algorithm": "fedavg"},
    f.NOTHING_SCORED: {"privacy": PRIVACY, "client.local": "2.*"},
    f.WATCHED_EVALUATION: {"stop.patience": 2},
    f.STOP_ON_GLOBAL_MODEL: {"stop.metric": "test.loss"},
    f.FEDERATION: {"cluster.transport": "grpc"},
    f.SHARDED: {"cluster.parallel": "fsdp", "cluster.ranks": 2, "cluster.workers": 1},
    f.TOPK_UPLOADS: {"compression": "topk"},
    f.LOADER_WORKERS: {"cluster.loader_workers": 1},
    f.TLS: {"cluster.tls.ca": "ca.pem"},
    f.NOT_GRPC: {"cluster.transport": "gloo"},
    f.RELAY: {"cluster.relay": True},
    f.UNENCRYPTED_TENSORS: {"cluster.encrypt": False},
    f.OWN_LOOP: {"task": f"{HERE}:OwnLoop"},
    f.OWN_SAMPLER: {"task": f"{HERE}:OwnSampler"},
    f.QUANTIZE: {"task": {"name": "text", "data": "notes.txt", "model": "base", "lora": {}, "quantize": "nf4"}},
    f.NO_PROMPTS: {"task": PLAIN["task"]},
    f.DATA_BY_WORKER: {"task.hidden": "{worker}"},
    f.CORRECTED: {"algorithm": "scaffold"},
    f.DITTO: {"algorithm": "ditto"},
    f.FEDREP: {"algorithm": "fedrep"},
    f.OWN_MESSAGES: {"algorithm": f"{HERE}:Writing"},
    f.SEVERAL_MODELS: {"algorithm": "ifca"},
    f.MODEL_BY_CLIENT: {"algorithm": "ifca"},
    f.FEDDYN: {"algorithm": "feddyn"},
    f.FEDNOVA: {"algorithm": "fednova"},
    f.FEDKSEED: {"algorithm": "fedkseed"},
    f.LOCAL_BASELINE: {"algorithm": "local"},
    f.POOLED_BASELINE: {"algorithm": "pooled"},
    f.CORRECTED_BY_EXAMPLES: {"algorithm": "feddyn", "server.weighting": "examples"},
    f.SOME_LOCAL_TENSORS: {"client.local": "2.*"},
    f.SENDS_NO_WEIGHTS: {"algorithm": "fedkseed"},
    f.NEEDS_PLAIN_MEAN: {"algorithm": "fednova"},
    f.PERSONALIZES: {"algorithm": "ditto"},
    f.OWN_SELECT: {"algorithm": f"{HERE}:Choosy"},
    f.EXTRA_LOSS: {"algorithm": f"{HERE}:Regularised"},
    f.ACTS_ON_STEPS: {"algorithm": "fedprox"},
    f.UNBATCHABLE_STEPS: {"algorithm": f"{HERE}:Regularised"},
    f.USERS_WORKER_METHOD: {"algorithm": f"{HERE}:Regularised"},
}
PAIRS = [pytest.param(row, other, id=f"{row.feature.label} + {other.label}") for row in TABLE for other in row.others]


@pytest.mark.parametrize(("row", "other"), PAIRS)
def test_each_pair_is_refused_at_load_by_its_own_row(monkeypatch, row, other):
    found = load_job(PLAIN, KEYS[row.feature] | KEYS[other])

    def refusal():
        with pytest.raises(fedloom.InputError) as raised:
            program_of(found, federated=f.FEDERATION in (row.feature, other))
        return str(raised.value)

    said = refusal()
    monkeypatch.setattr("fedloom.refusals.check.TABLE", [replace(row, others=[other], fix=f"{row.fix} This row.")])
    assert refusal() == f"{said} This row."


@pytest.mark.parametrize(
    "feature", dict.fromkeys(row.feature for row in TABLE if row.feature is not f.FEDERATION), ids=lambda one: one.label
)
def test_no_feature_is_refused_alone(feature):
    program = load_program(PLAIN, KEYS[feature])
    assert feature.find(setup_of(program.job, program.algorithm.build(), program.task.cls))


SHARDED = {"cluster": {"parallel": "fsdp", "ranks": 2, "workers": 1}}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (SHARDED | {"client": {"local": "2.*"}}, "personal models"),
        (SHARDED | {"eval": {"finetune": {"steps": 1}}}, "personal models"),
        (SHARDED | {"algorithm": "ditto"}, "personal models"),
        (SHARDED | {"client": {"compile": True}}, "does not work with client.compile"),
        (SHARDED | {"client": {"cuda_graphs": True}}, "does not work with client.cuda_graphs"),
        (SHARDED | {"round": {"on_error": "skip"}}, "Remove round.on_error"),
        ({"privacy": PRIVACY, "client": {"local": "2.*"}, "stop": {"metric": "accuracy"}}, "that model is not scored"),
        ({"simulate": {"dropout": 0.1}, "round": {"min_clients": 2}}, "again at each resume"),
    ],
)
def test_a_check_refuses_before_it_prints_a_line(tmp_path, changes, reason):
    with pytest.raises(fedloom.InputError, match=reason):
        next(check_job(write_job(tmp_path, PLAIN, **changes), []))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"server": {"aggregate": "secure"}, "cluster": {"workers": 2}}, "but cluster.workers is 2"),
        ({"privacy": PRIVACY | {"delta": 1e-13}}, "too small to account for"),
    ],
)
def test_a_check_refuses_what_only_a_stored_run_may_go_on_with(tmp_path, changes, reason):
    with pytest.raises(fedloom.InputError, match=reason):
        list(check_job(write_job(tmp_path, PLAIN, **changes), []))


def test_a_saved_model_opens_whatever_its_rules_under_stop_were(train):
    run = train(PLAIN)
    stored = yaml.safe_load((run.out / "job.yaml").read_text())
    stored["stop"]["metric"] = "personal.loss"  # an earlier release let a resumed run have this
    (run.out / "job.yaml").write_text(yaml.safe_dump(stored))
    with torch_settings_restored():
        saved = SavedRun(run.out)
    assert torch.equal(saved.model.module[0].weight, run.model[0].weight)


def test_a_worker_checks_its_own_keys_against_the_masters():
    own = load_program(merged(PLAIN, SHARDED))
    masters = load_program(PLAIN, {"client.compile": True})
    with torch_settings_restored(), pytest.raises(fedloom.InputError, match=r"work with client\.compile"):
        Workload(own, json.dumps(masters.job.plain()), 0)


def test_a_part_is_covered_by_what_it_says_that_it_needs():
    program = load_program(PLAIN, {"server.weighting": "examples"})
    setup = setup_of(program.job, program.algorithm.build(), program.task.cls)
    assert first_refusal(setup) is None
    part = setup.plan.parts[0]
    part.key, part.needs = "a new rule", Need.EQUAL_WEIGHTS
    assert first_refusal(setup) == "with a new rule, every client counts the same. Remove server.weighting."


def test_the_manuals_page_is_current_and_short(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["combinations", "--check"])
    page = runpy.run_path(str(HERE.parents[1] / ".ci/combinations"))["page"]()
    assert len(page.split()) <= 800
