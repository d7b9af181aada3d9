import pytest

from fedloom.errors import FedloomError, InputError
from fedloom.launch.check import check_job
from fedloom.model.devices import torch_settings_restored
from fedloom.report.wording import byte_size
from support.jobs import FRAGILE, PLAIN, TASKS, write_job

ODD_METRIC = """
class Odd:
    def stats(self, output, target):
        return torch.ones(1)

    def compute(self, total):
        return 1 / 0
"""


def check(folder, **changes):
    with torch_settings_restored():
        return "\n".join(check_job(write_job(folder, PLAIN, **changes), []))


def test_it_prints_the_sizes_and_writes_nothing(cli, tmp_path):
    said = cli("run", write_job(tmp_path, PLAIN), "--check", "cluster.workers=3")
    assert "4, with 3 to 12 examples, median 5: 'c00', 'c01', 'c02', 'c03'" in said
    assert "51 trainable and 0 frozen parameters, 204 B" in said
    assert "50 examples" in said
    assert "4 clients, 816 B up and 612 B down" in said
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster": {"group_size": 3}},
        {"compression": "int8", "clients_per_round": 3},
        {"algorithm": "scaffold", "task": {"sizes": [3, 3], "hidden": 2}},
        {"compression": {"name": "topk", "fraction": 0.2, "error_feedback": True, "download": True}},
        {"compression": {"name": "int8", "error_feedback": True}, "client": {"state_at": "master"}},
        {"client": {"local": "2.*"}},
        {"client": {"steps": 2}},
        {"client": {"state": "average", "optimizer": "adam"}},
    ],
)
def test_its_bytes_are_those_of_a_real_round(tmp_path, train, changes):
    line = train(PLAIN, **changes).history[2]
    assert f"{byte_size(line['bytes_up'])} up and {byte_size(line['bytes_down'])} down" in check(tmp_path, **changes)


def test_its_step_starts_from_init(tmp_path, train):
    task = {"sizes": [9]}
    first = train(PLAIN, task=task, rounds=3)
    loss = train(PLAIN, task=task, init=str(first.out)).history[1]["train"]["loss"]
    assert f"loss {loss:.4g} " in check(tmp_path, task=task, init=str(first.out))
    assert f"loss {loss:.4g} " not in check(tmp_path, task=task)


@pytest.mark.parametrize(
    ("body", "error", "said"),
    [
        ("def loss(self, output, target): return 1 / 0", FedloomError, "ZeroDivisionError"),
        ("def loss(self, output, target): return output.sum() / 0", FedloomError, "not finite"),
        ("def test_data(self): return open('absent.csv')", InputError, "absent.csv does not exist"),
        ("def clients(self): return {'a': []}", InputError, "no client has an example"),
        ("def test_data(self): return [(torch.ones(7), 0)]", FedloomError, "testing round 0 failed"),
        ("def validation_data(self, client): return {'c00': None}[client]", FedloomError, "KeyError: 'c01'"),
        ("def validation_data(self, client): return [(torch.ones(4), 9)]", FedloomError, "9 is out of bounds"),
        ("def metrics(self): return {'odd': Odd()}", FedloomError, "ZeroDivisionError"),
    ],
)
def test_a_fault_of_the_task_is_found(tmp_path, body, error, said):
    (tmp_path / "broken.py").write_text(f"{TASKS.read_text()}{ODD_METRIC}\nclass Broken(Plain):\n    {body}\n")
    with pytest.raises(error, match=said):
        check(tmp_path, task={"name": "broken.py:Broken"}, round={"on_error": "skip"})


def test_its_scores_are_those_of_round_0(tmp_path, train):
    changes = FRAGILE | {"eval": {"finetune": {"steps": 2}}, "rounds": 0}
    line, said = train(PLAIN, **changes).history[0], check(tmp_path, **changes)
    for section in ("test", "validation", "personal"):
        assert f"{section} loss {line[section]['loss']:.4g} before training" in said
    assert "scores" not in check(tmp_path, eval={"every": 0})


def test_a_rule_that_has_no_figure_to_watch_is_found(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean 'test\.accuracy'"):
        check(tmp_path, stop={"metric": "test.acuracy"})
    with pytest.raises(InputError, match=r"With client\.local only validation data is scored"):
        check(tmp_path, stop={"patience": 2}, client={"local": ["2.*"]})
    private = {"privacy": {"clip": 1, "noise": 1, "delta": 1e-5}, "task": FRAGILE["task"]}
    with pytest.raises(InputError, match=r"with client\.local that model is not scored"):
        check(tmp_path, stop={"patience": 2}, client={"local": ["1.*"]}, **private)


def test_a_long_evaluation_is_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr("fedloom.launch.check_scoring.SECONDS", 0)
    assert "'test', and the rest was not tried" in check(tmp_path, eval={"batch_size": 1}, stop={"patience": 2})
