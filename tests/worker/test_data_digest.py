"""Telling replicas from workers that only share ids and sizes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch
from torch.utils.data import Dataset, TensorDataset

from fedloom.errors import InputError
from fedloom.launch.load import load_program
from fedloom.master.membership import Roster
from fedloom.worker.data_digest import data_digest
from fedloom.worker.job import Workload
from support.federation import TABLE, write_table
from support.jobs import PLAIN, merged, write_job
from support.processes import free_address
from support.tasks import Augmented, make_data

PRIVATE = {"privacy": {"unit": "example", "clip": 1.0, "noise": 1.0, "delta": 1e-5}}
SECURE = {"server": {"aggregate": "secure"}, "cluster": {"workers": 3}}


def digest(clients, run="run", **changes):
    program = load_program(merged(PLAIN, changes))
    named = {"task": program.task.portable(), "algorithm": program.algorithm.portable()}
    served = Workload(program, json.dumps(program.job.plain() | named), 0)
    served._clients, served.ids = clients, sorted(clients)
    return data_digest(program, served, run, 0)


def are_replicas(*digests):
    roster = Roster(Path(os.devnull))
    try:
        return len({roster.announce(["train"], [1], data=one) for one in digests}) == 1
    except InputError as error:
        assert "other examples" in str(error)
        return False


def match(one, other):
    return are_replicas(digest({"train": one}), digest({"train": other}))


INPUTS, LABELS = make_data(0, 5000)


def changed(tensor, row, value):
    copy = tensor.clone()
    copy.view(len(copy), -1)[row, 0] = value
    return copy


WIDE = INPUTS * torch.tensor([1, 1e12, 1, 1])
OTHER_TABLES = {
    "one cell": (INPUTS, changed(INPUTS, 3123, 7.0)),
    "a gap": (INPUTS, changed(INPUTS, -1, torch.nan)),
    "the order": (INPUTS, INPUTS.flip(0)),
    "the unit": (INPUTS, INPUTS * 2),
    "tiny values": (INPUTS * 1e-9, changed(INPUTS, 7, 7.0) * 1e-9),
    "beside a huge column": (WIDE, changed(WIDE, 7, 7.0)),
    "one label": (LABELS, changed(LABELS, 3123, 9)),
}


@pytest.mark.parametrize("difference", OTHER_TABLES)
def test_tables_that_differ(difference):
    one, other = (TensorDataset(tensor, LABELS) for tensor in OTHER_TABLES[difference])
    assert match(one, one) and not match(one, other)


def test_last_bits_do_not_count():
    for seed in range(30):
        inputs, labels = make_data(seed, 500)
        towards = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(seed)) * torch.inf
        assert match(TensorDataset(inputs, labels), TensorDataset(inputs.nextafter(towards), labels))


class Unseeded(Augmented):
    def __getitem__(self, index):
        return self.inputs[index] + os.urandom(1)[0], self.labels[index]


@pytest.mark.parametrize("kind", [Augmented, Unseeded])
def test_random_augmentation(kind):
    assert match(kind(0, 500), kind(0, 500)) and not match(kind(0, 500), kind(1, 500))


def test_texts_count_but_not_where_a_host_keeps_its_files(tmp_path):
    assert not match([{"text": "a cough", "label": 1}], [{"text": "a fever", "label": 1}])
    assert match([(INPUTS[0], 1, str(tmp_path))], [(INPUTS[0], 1, __file__)])


class Counted(Mapping, Dataset):
    """A million clients of a million examples."""

    made = read = 0

    def __iter__(self):
        return (f"{number:07}" for number in range(len(self)))

    def __len__(self):
        return 1_000_000

    def __getitem__(self, key):
        if isinstance(key, str):
            self.made += 1
            return self
        self.read += 1
        return torch.zeros(4), 0


def test_little_is_read_of_lazy_clients(monkeypatch):
    monkeypatch.setattr("fedloom.worker.data_digest.call_in_child", lambda read, seconds: read())
    digest(clients := Counted())
    assert clients.made == 32 and clients.read == 2 * 64


class OpensLate(Augmented):
    def __getitem__(self, index):
        self.opened = True
        return super().__getitem__(index)


def test_with_loader_processes_a_data_set_is_read_in_those_alone():
    data = OpensLate(0, 9)
    assert digest({"train": data}, cluster={"loader_workers": 2}) == digest({"train": OpensLate(0, 9)})
    assert not hasattr(data, "opened")


def test_a_replica_that_cannot_read_a_client_is_still_one():
    broken = Augmented(1, 9)
    broken.inputs = None
    whole, partly = ({"a": Augmented(0, 9), "b": other} for other in (Augmented(1, 9), broken))
    assert are_replicas(digest(whole), digest(partly), [])


@pytest.mark.parametrize("changes", [PRIVATE, SECURE], ids=["private", "secure"])
def test_a_master_can_test_no_guess_where_the_job_hides_the_data(tmp_path, changes):
    def at(folder, client, **more):
        return digest(
            {"train": Augmented(client, 9)}, **merged(changes, {"cluster": {"site_dir": str(folder)}}), **more
        )

    site = at(tmp_path / "site", 0)
    assert are_replicas(site, at(tmp_path / "site", 0)) and not are_replicas(site, at(tmp_path / "site", 1))
    for guess in (at(tmp_path / "master", 0), digest({"train": Augmented(0, 9)}), at(tmp_path / "site", 0, run="next")):
        assert set(site).isdisjoint(guess)


def test_namesakes_are_refused_and_mended_data_resumes(cli, train, tmp_path):
    for number in range(2):
        (tmp_path / str(number)).mkdir()
        write_table(tmp_path / str(number) / "train.csv", 100, number)
    task = {"data": f"{tmp_path}/{{worker}}/train.csv"}
    with pytest.raises(InputError, match="other examples"):
        train(TABLE, task=task)

    job = write_job(tmp_path, TABLE, task=task)
    for number in range(2):
        address = free_address()
        master = cli.start("master", job, "--listen", address, "cluster.workers=1", f"rounds={number + 1}")
        cli("worker", job, "--master", address, "--index", number)
        output = master.wait(0)
    assert "after round 1" in output
