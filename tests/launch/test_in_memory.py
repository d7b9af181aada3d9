import pytest
import torch

import fedloom
from support.jobs import PLAIN, TASKS, bits
from support.tasks import Plain

JOB = {key: value for key, value in PLAIN.items() if key not in ("task", "cluster")}


def made_in_a_notebook():
    class Mine(Plain):
        pass

    return Mine


def test_a_class_or_an_instance_gives_the_bits_of_the_same_task_in_a_file(train):
    mine = made_in_a_notebook()
    expected = bits(train(JOB, task={"name": f"{TASKS}:Plain", "hidden": 3}, cluster={"workers": 0}).out)
    for task in ({"name": mine, "hidden": 3}, mine(hidden=3)):
        result = train(JOB, task=task)
        assert bits(result.out) == expected
    inputs, labels = mine().test_data().tensors
    loss = torch.nn.functional.cross_entropy(result.model(inputs), labels).item()
    assert loss == pytest.approx(result.history[-1]["test"]["loss"])
    assert "finished after 2 rounds" in repr(result)


def test_an_algorithm_may_be_a_class_too(train):
    class Still(fedloom.Algorithm):
        def update(self, server, updates):
            pass

    history = train(JOB, task=Plain, algorithm=Still).history
    assert history[0]["test"] == history[-1]["test"]


def test_a_class_from_a_module_reaches_workers(train):
    history = train(JOB, task=Plain, cluster={"workers": 1}).history
    assert history[-1]["test"]["loss"] < history[0]["test"]["loss"]


def test_asking_for_workers_says_to_move_it_to_a_file(tmp_path):
    job = JOB | {"task": made_in_a_notebook(), "out": tmp_path / "run"}
    for arguments in ([job | {"cluster": {"workers": 2}}], [job, ["cluster.workers=1"]]):
        with pytest.raises(fedloom.InputError, match=r"Move the class to a file.*my_task\.py:Mine"):
            fedloom.run(*arguments)
    assert not job["out"].exists()


def test_its_run_folder_does_not_pretend_to_run_again(train):
    out = train(JOB, task=made_in_a_notebook()(hidden=3)).out
    with pytest.raises(fedloom.InputError, match="Move the class to a file"):
        fedloom.run(out / "job.yaml")


def test_running_a_cell_again_warns_that_the_old_run_is_kept(tmp_path, caplog):
    job = JOB | {"task": made_in_a_notebook(), "out": tmp_path}
    fedloom.run(job)
    fedloom.run(job, overwrite=True)
    assert "overwrite=True" not in caplog.text
    assert len(fedloom.run(job, {"rounds": 3}).history) == 4
    assert "overwrite=True" in caplog.text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"task": torch.nn.Linear(1, 1)}, "not a name or a subclass of fedloom.Task"),
        ({"task": {"name": Plain(), "hidden": 3}}, "an instance takes no keys"),
        ({"task": {"name": made_in_a_notebook(), "hiden": 3}}, "Did you mean 'hidden'"),
        ({"task": {"name": Plain, "sizes": torch.ones(2)}}, "cannot hold a Tensor. Pass an instance"),
        ({"task": Plain, "algorithm": fedloom.Algorithm()}, "the class itself"),
    ],
)
def test_a_mistake_is_named(train, changes, said):
    with pytest.raises(fedloom.InputError, match=said):
        train(JOB, **changes)
