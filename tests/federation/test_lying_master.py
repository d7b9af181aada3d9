"""A site's worker in this process, and the test as a master that asks for what it likes."""

import os
import socket
from pathlib import Path

import pytest
import torch

from fedloom.errors import FedloomError
from fedloom.federation.egress import EgressFilter
from fedloom.federation.jobs import SiteJob
from fedloom.federation.offer import Offer
from fedloom.federation.policy import PolicyRefusal
from fedloom.launch.site import own_cluster
from fedloom.launch.site_job import load_approved
from fedloom.protos import control_pb2 as pb
from fedloom.worker.trainers.lockstep.trainer import LockstepTrainer
from fedloom.worker.trainers.serial import Trainer
from support.federation import TABLE, audit, configure, offered, write_table
from support.jobs import merged
from support.site_master import Heard, Master

ONE_HOT = """
import torch
from torch.utils.data import TensorDataset
import fedloom

class OneHot(fedloom.Task):
    '''Each example moves a weight of its own, so an upload shows which went into it.'''
    def __init__(self, rows=33, repeats=False, fails=False):
        self.rows, self.fails = rows, fails
        if repeats:
            self.sampled = [0, 1, 2] * 11

    def model(self):
        return torch.nn.Linear(self.rows, 1, bias=False)

    def clients(self):
        return {"all": TensorDataset(torch.eye(self.rows), torch.ones(self.rows, 1))}

    def make_sampler(self, data):
        return getattr(self, "sampled", None)

    def loss(self, output, target):
        if self.fails:
            raise KeyError("Jane Doe\\nOSError_MRN7734: in /srv/heart.csv")
        return output.sum()

class Hasty(fedloom.Algorithm):
    def train(self, client):
        self.step(client, next(client.batches()))
"""


@pytest.fixture
def site(consortium):
    return consortium.site("va")


@pytest.fixture
def one_hot(tmp_path):
    (tmp_path / "one_hot.py").write_text(ONE_HOT)
    return {"task": {"name": f"{tmp_path}/one_hot.py:OneHot"}, "rounds": 12}


@pytest.mark.parametrize(
    ("welcome", "key"),
    [
        ({"client": {"epochs": None, "steps": 1, "batch_size": 1}}, "client.epochs"),
        ({"client": {"state_at": "master"}}, "client.state_at"),
        ({"eval": {"per_client": True}}, "eval.per_client"),
        ({"algorithm": {"mu": 10.0}}, "algorithm.mu"),
        ({"algorithm": {"name": "scaffold"}}, "algorithm.name"),
        ({"task": {"target": "mrn"}}, "task.target"),
        ({"cluster": {"transport": "rpc"}}, "cluster.transport"),
        ({"rounds": 4}, "rounds"),
    ],
)
def test_other_settings_than_the_approved_ones_are_refused(site, welcome, key):
    job = offered(site, TABLE, algorithm="fedprox")
    with Master(job, welcome) as master, pytest.raises(Heard, match=f"approval: the master's {key} is not"):
        master.admit()
    assert [message.WhichOneof("kind") for message in master.said] == ["hello", "failure"]


@pytest.mark.parametrize(
    "work",
    [
        {"round": 4},
        {"round": 0},
        {"clients": ["heart"]},
        {"clients": ["va/heart"]},
        {"clients": ["va/0", "va/0"]},
        {"kind": pb.Work.VALIDATION},
        {"kind": pb.Work.TEST},
    ],
)
def test_work_outside_the_job_is_refused(site, work):
    with Master(offered(site, TABLE, eval={"every": 0})) as master, pytest.raises(Heard, match="approval: the master"):
        master.admit().ask(**work)
    assert audit(site.folder, "upload") == []


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_last_batch_of_one_row_waits_for_a_person_if_it_would_be_the_whole_upload(site, on_error):
    configure(site, approve="builtin")
    client = {"batch_size": 59, "optimizer": {"lr": 1.0, "weight_decay": 1.0}}
    job, settings = offered(site, TABLE, client=client, round={"on_error": on_error}), site.settings()
    with Master(job, approve=False) as master, pytest.raises(Heard, match=r"yet to approve .*weight_decay"):
        master.admit()
    assert [message.WhichOneof("kind") for message in master.said] == ["hello", "failure"]
    job.record_refusal(master.egress.refusal, settings)
    assert job.status(settings) == ("pending", str(master.egress.refusal))
    with Master(job) as master:
        assert master.admit().ask()[1]
    with Master(offered(site, TABLE, client={"batch_size": 59}), approve=False) as master:
        assert master.admit().ask()[1]


def test_no_other_link_is_opened(site):
    with Master(offered(site, TABLE)) as master, pytest.raises(Heard):
        master.admit("gloo")
    assert [message.WhichOneof("kind") for message in master.said][-2:] == ["ready", "failure"]


@pytest.mark.parametrize(
    ("changes", "what"),
    [
        ({"task": {"partition": {"name": "iid", "clients": 7}}}, "a client's upload"),
        ({"task": {"partition": {"name": "column", "column": "mrn"}}}, "a client's upload"),
        ({"task": {"validation": 0.9}}, "a client's upload"),
        ({"task": {"validation": 0.1}}, "a client's validation figures"),
        ({"task": {"validation": 0.1}, "round": {"on_error": "skip"}}, "a client's validation figures"),
        (
            {
                "task": {"validation": 0.1},
                "eval": {"every": 0},
                "server": {"weighting": {"name": "softmax", "metric": "loss"}},
            },
            "a client's validation figures",
        ),
        ({"task": {"test": "site:few"}}, "the test figures"),
        ({"task": {"test": ["site:few", "site:heart"]}, "eval": {"per_client": True}}, "the test figures"),
    ],
)
def test_a_job_that_would_tell_of_a_few_examples_is_refused_before_any_id_leaves(site, changes, what):
    write_table(site.folder / "few.csv", 9)
    configure(site, {"heart": "heart.csv", "few": "few.csv"})
    words = f"policy.min_examples: {what} would come from fewer than 10"
    with Master(offered(site, TABLE, **changes)) as master, pytest.raises(Heard, match=words):
        master.admit()
    assert [message.WhichOneof("kind") for message in master.said] == ["hello", "failure"]


@pytest.mark.parametrize(
    "client",
    [{"steps": 1, "batch_size": 16}, {"steps": 10, "batch_size": 1}, {"steps": 1, "batch_size": 4, "accumulate": 3}],
)
def test_each_upload_has_enough_different_examples_also_at_the_end_of_a_pass(site, one_hot, client):
    with Master(offered(site, one_hot, client=client)) as master:
        master.admit()
        moved = torch.stack([master.ask(round=round)[1]["parameters"] != 0 for round in range(1, 13)])
    assert moved.sum(1).min() >= 10 and moved.any(0).all()


@pytest.mark.parametrize(("values", "shown"), [(2, 0), (9, 0), (10, 30)])
def test_the_few_values_of_a_sparse_column_stay_at_the_site(site, values, shown, caplog):
    rows = [f"{40 + row},{200 + row if row < values else ''},{row % 2}" for row in range(30)]
    (site.folder / "heart.csv").write_text("\n".join(["age,chol,ill", *rows]))
    with Master(offered(site, TABLE, client={"epochs": 3})) as master:
        upload = master.admit().ask()[1]
    counts, weights = upload["buffers"].view(3, 2)[0], upload["parameters"][:4].view(2, 2)
    assert counts.tolist() == [90, shown] and weights.any(0).tolist() == [True, bool(shown)]
    assert ("without the rare values of the column 'chol'" in caplog.text) == (not shown)


@pytest.mark.parametrize("private", [False, True])
def test_under_dp_sgd_no_column_is_blanked(site, monkeypatch, caplog, private):
    """Else one row, by making a column rare or not, would change the gradients of the other rows."""
    rows = [f"{40 + row},{200 + row if row < 9 else ''},{row % 2}" for row in range(30)]
    (site.folder / "heart.csv").write_text("\n".join(["age,chol,ill", *rows]))
    filled = []
    train_client = Trainer.train_client

    def watched(self, client, *arguments):
        inputs = (client._data if private else client.data).tensors[0]
        filled.append(inputs.isfinite().sum(0).tolist())
        return train_client(self, client, *arguments)

    monkeypatch.setattr(Trainer, "train_client", watched)
    privacy = {"privacy": {"unit": "example", "clip": 1, "noise": 1, "delta": 1e-5}} if private else {}
    with Master(offered(site, TABLE, task={"standardize": False}, **privacy)) as master:
        master.admit().ask()
    assert filled == [[30, 9 if private else 0]]
    assert ("without the rare values of the column 'chol'" in caplog.text) == (not private)


def test_a_sampler_or_an_algorithm_that_uses_too_few_examples_is_caught(site, one_hot):
    hasty = {"algorithm": one_hot["task"]["name"].replace("OneHot", "Hasty"), "client": {"batch_size": 4}}
    for changes in ({"task": {"repeats": True}}, hasty):
        with Master(offered(site, one_hot, **changes)) as master:
            master.admit()
            with pytest.raises(Heard, match=r"policy\.min_examples: a client's upload"):
                master.ask()
    assert audit(site.folder, "upload") == []


def test_no_shard_of_the_test_data_and_no_step_has_figures_of_its_own(site):
    changes = {"task": {"test": "site:other"}, "eval": {"batch_size": 1, "per_client": True}}
    configure(site, {"heart": "heart.csv", "other": "other.csv"})
    write_table(site.folder / "other.csv", 20)
    with Master(offered(site, TABLE, **changes), {"log": {"every": 1}}) as master:
        master.admit()
        answers = [master.ask(pb.Work.TEST, shard=shard) for shard in range(16)]
        master.ask()
    assert [totals.count for *_, totals in answers] == [20] + 15 * [0]
    assert [report.client for report in answers[0][0].clients] == ["va/0"]
    assert not any(message.HasField("progress") for message in master.said)


def test_lockstep_at_a_site_uploads_the_same_and_says_no_more(site):
    task, uploads = {"partition": {"name": "iid", "clients": 3}}, []
    for lockstep in (False, True):
        job = offered(site, TABLE, task=task, client={"lockstep": lockstep, "batch_size": 10})
        with Master(job, {"log": {"every": 1}}) as master:
            uploads.append(master.admit().ask()[1])
        assert isinstance(master._worker._executor.trainer, LockstepTrainer) == lockstep
        assert not any(message.HasField("progress") for message in master.said)
    torch.testing.assert_close(*uploads)


def test_no_cell_host_or_path_is_in_what_a_site_says_of_itself(site):
    with Master(offered(site, TABLE, task={"partition": {"name": "column", "column": "ward"}})) as master:
        assert master.admit().ids == ["va/0", "va/1"]
        master.ask()
    said = "".join(map(str, master.said))
    assert master.said[0].hello.pid == 0 and "examples: 30" in said
    assert not [
        word for word in ("ology", "heart", str(site.folder), f"{socket.gethostname()}:{os.getpid()}") if word in said
    ]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_an_error_stays_home(site, one_hot, on_error, caplog):
    job = offered(site, one_hot, task={"fails": True}, round={"on_error": on_error})
    with Master(job) as master, pytest.raises(Heard) as heard:
        raise Heard(master.admit().ask()[0].clients[0].error)
    [entry] = audit(site.folder, "error")
    assert str(heard.value) == f"KeyError at the site va. Its site.log has it under the reference {entry['reference']}."
    assert f"{entry['reference']}: " in caplog.text and "Jane Doe" in caplog.text
    assert "Jane" not in "".join(map(str, master.said))


def test_a_path_that_only_the_class_shows_is_refused(site, tmp_path):
    source = "from pathlib import Path\n" + ONE_HOT.replace("rows=33,", "rows=33, extra: Path | None = None,")
    (tmp_path / "reads.py").write_text(source)
    own = offered(site, {"task": f"{tmp_path}/reads.py:OneHot", "rounds": 1}).offer()
    relative = Offer(merged(own.settings, {"task": {"extra": "secret.csv"}}), own.files)
    downloads = Offer(own.settings | {"task": {"name": "mnist"}}, {})
    for offer, key in ((relative, "extra"), (downloads, "data")):
        with pytest.raises(PolicyRefusal, match=rf"task\.{key} must be site:NAME"):
            Master(SiteJob.receive(site, offer.content))


def test_no_code_is_written_out_for_a_job_that_is_not_approved(site, one_hot):
    job = offered(site, one_hot)
    with pytest.raises(FedloomError, match="is pending"):
        load_approved(EgressFilter(job), site.settings(), own_cluster(site, []))
    assert not list(Path(site.folder).rglob("*.py"))


def test_the_egress_filter_knows_every_field_that_a_worker_can_send():
    """Before a field is added here, see in `egress.py` what it would tell of a site."""
    known = {
        pb.Hello: "protocol name pid offer",
        pb.ClientIds: "ids",
        pb.Ready: "fingerprint sizes platform gpu validates started task sharded code data_digest tests_own_models",
        pb.Started: "holds group_width contact",
        pb.Begin: "client",
        pb.ClientState: "client tensors kept more none",
        pb.Result: "clients totals counts tensors peak_allocated peak_reserved more enclosed answer "
        "figures epsilon budget_spent",
        pb.ClientReport: "client outcome examples steps score metrics error model",
        pb.Totals: "count sums stats counts",
        pb.Failure: "text bad_input",
    }
    assert {kind: " ".join(field.name for field in kind.DESCRIPTOR.fields) for kind in known} == known
