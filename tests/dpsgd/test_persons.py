"""A person as the unit: what is sampled, clipped and counted, and that nobody is in two places."""

import logging
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedloom
from fedloom.datasets.partition import Partition
from fedloom.datasets.persons import person_ids
from fedloom.dpsgd.accountant import Steps, epsilon
from fedloom.tasks.llm.quiet import QuietSft
from fedloom.tasks.llm.sft import Sft
from fedloom.tasks.llm.text import Text
from fedloom.tasks.tabular import Csv
from support.jobs import merged
from support.reference import flat, seeded
from support.tiny_llama import WORDS, instructions, save_tiny_llama, write_jsonl

TERMS = {"unit": "person", "clip": 0.5, "noise": 1e-9, "delta": 1e-5}
ONE_STEP = {"rounds": 1, "eval": {"every": 0}, "cluster": {"workers": 0}, "privacy": TERMS}
ONE_STEP |= {"client": {"optimizer": {"name": "sgd", "lr": 1}, "steps": 1, "batch_size": 8}}
#: The fourth person has more examples than one pass takes.
OWNERS = torch.tensor([5, 3, 5, 9, 3, 7, 5, 1, 7] + [8] * 20)


class Visits(fedloom.Task):
    """An example is inputs, a label and a person."""

    def __init__(self, clients=None, held=None, **methods):
        self.owners, self.held = clients or {"a": OWNERS}, held
        vars(self).update(methods)

    def model(self):
        return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3))

    def visits(self, owners):
        draw = torch.Generator().manual_seed(1)
        inputs = torch.randn(len(owners), 4, generator=draw)
        return TensorDataset(inputs, inputs[:, :3].argmin(1), torch.as_tensor(owners))

    def clients(self):
        return {client: self.visits(owners) for client, owners in self.owners.items()}

    def validation_data(self, client):
        return self.held and self.visits(self.held)

    def person(self, example):
        return example[2]

    def forward(self, model, batch):
        return model(batch[0]), batch[1]


WAYS = {
    "batched": {},
    "stacked": {"collate": lambda items: torch.utils.data.default_collate(items)},
    "one by one": {"loss": lambda *pair: nn.functional.cross_entropy(*pair) if pair[1].sum() >= 0 else None},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_step_is_the_mean_of_each_persons_clipped_mean_gradient(train, caplog, way):
    task = Visits(**WAYS[way])
    model, (inputs, labels, _), gradients = seeded(task.model), task.visits(OWNERS).tensors, []
    for person in OWNERS.unique():
        loss = nn.functional.cross_entropy(model(inputs[person == OWNERS]), labels[person == OWNERS])
        gradients.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())]))
    norms = torch.stack(gradients).norm(dim=1)
    clip = float(norms.mean())
    with caplog.at_level(logging.INFO):
        run = train(ONE_STEP, task=task, privacy={"clip": clip})
    step = (clip / norms).clamp(max=1) @ torch.stack(gradients) / 6
    torch.testing.assert_close(flat(run.model), flat(model) - step, rtol=0, atol=1e-6)
    assert ("one at a time" in caplog.text) == (way == "one by one")


class Marked(Visits):
    """Each example's gradient is a unit vector of its own. Person p has the examples p, p + 100 and p + 200."""

    def model(self):
        model = nn.Linear(300, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def clients(self):
        return {"all": TensorDataset(torch.eye(300), torch.zeros(300), torch.arange(300) % 100)}

    def loss(self, output, target):
        return output.mean()


def test_whole_persons_are_sampled_and_their_number_gives_the_rate(train):
    job = merged(ONE_STEP, {"task": Marked(), "client": {"steps": 20, "batch_size": 25}})
    times = flat(train(job).model).view(3, 100) / (-0.5 / 3**0.5 / 25)
    assert (times - times[0].round()).abs().max() < 1e-3
    assert times.mean() == pytest.approx(5, abs=1.2)  # six deviations
    assert times.var() > 1
    line = train(job, privacy={"noise": 2}, client={"steps": None, "epochs": 1}).history[-1]
    assert (line["epsilon"], line["examples"]) == (epsilon([Steps(0.25, 2, 4)], 1e-5), 100)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (Visits({"a": [1, 2], "b": [3, 2]}), "in the clients 'a' and 'b', and would spend a budget in each"),
        (Visits({"a": [1, 2]}, held=[2.0]), "both the training and the validation data of the client 'a'"),
        (Visits(person=lambda example: None), "gave None, which names nobody"),
        (Visits({"a": [1, torch.nan]}), "gave nan, which names nobody"),
        (Visits(person=lambda example: object()), "Give a number or a string"),
        (Visits(person="Doe"), r"set task.person to the column.*define person\(example\)"),
    ],
)
def test_a_task_that_does_not_keep_each_person_in_one_place_is_refused(train, task, message):
    with pytest.raises(fedloom.InputError, match=message):
        train(ONE_STEP, task=task)


def test_other_persons_behind_the_same_examples_get_other_noise(train, tmp_path):
    job = merged(ONE_STEP, {"privacy": {"noise": 1, "clip": 1}, "cluster": {"site_dir": str(tmp_path / "site")}})

    def model(divisor):
        task = Marked(person=lambda example: int(example[2]) // divisor % 50, loss=lambda output, _: 0 * output.sum())
        return flat(train(job, task=task).model)

    assert model(1).equal(model(1))
    assert not model(1).equal(model(2))


def test_a_folders_budget_keeps_its_unit(train, tmp_path):
    job = merged(
        ONE_STEP,
        {"task": Visits(), "privacy": {"noise": 9, "epsilon": 9}, "cluster": {"site_dir": str(tmp_path / "site")}},
    )
    train(job, privacy={"unit": "example"})
    with pytest.raises(fedloom.InputError, match="those were for each example"):
        train(job)


def write_visits(path, rows=120, persons=30):
    """The feature `who` repeats the id, which is spelt in several ways."""
    draw, lines = random.Random(0), ["Patient ID,ward,who,ill"]
    for row in range(rows):
        who = row if row < persons else draw.randrange(persons)
        lines.append(f"{draw.choice([who, f'00{who}', f'{who}.0'])},{draw.choice('abc')},{who},{draw.randrange(2)}")
    path.write_text("\n".join(lines))
    return {"data": path, "target": "ill", "features": ["who"], "classes": [0, 1], "person": "patient_id"}


def test_a_table_is_not_tested_on_a_person_whom_it_trains_on(train, tmp_path):
    test = tmp_path / "test.csv"
    keys = write_visits(tmp_path / "visits.csv") | {"test": test}
    job = merged(ONE_STEP, {"task": {"name": "csv", **keys}, "eval": {"every": 1}})
    for rows in ("patient_id,who,ill\n30,1,0\n,2,1\n31,3,1\n", "who,ill\n1,0\n2,1\n"):
        test.write_text(rows)
        assert "test" in train(job).history[-1]
    test.write_text("patient_id,who,ill\n30,1,0\n,2,1\n007,3,1\n")
    with pytest.raises(fedloom.InputError, match=r"has rows of a person whom task\.data trains on"):
        train(job)


def parts_of(task):
    return [part for client, data in task.clients().items() for part in (data, task.validation_data(client))]


PARTITIONS = [None, *({"name": name, "clients": 3} for name in ("iid", "dirichlet", "shards", "quantity"))]


@pytest.mark.parametrize(
    ("partition", "rows"),
    [*((one, 120) for one in PARTITIONS), *(({"name": "column", "column": "ward"}, rows) for rows in (120, 30_000))],
    ids=str,
)
def test_a_table_is_dealt_out_and_held_out_by_person(tmp_path, partition, rows):
    keys = write_visits(tmp_path / "visits.csv", rows)
    task = Csv(**keys, partition=partition and Partition(**partition, seed=1), validation=0.3)
    parts = [part for part in parts_of(task) if part]
    persons = [set(part.tensors[0][:, 0].tolist()) for part in parts]
    assert len(parts) > len(task.clients()) and sum(map(len, parts)) == rows
    assert sum(map(len, persons)) == len(set.union(*persons))
    assert [len(set(person_ids(part))) for part in parts] == list(map(len, persons))


def test_a_data_set_of_your_own_is_dealt_out_by_person():
    parts = Partition(clients=3, seed=0).split(Visits().visits(OWNERS), persons=OWNERS)
    assert sorted(len(part.tensors[2].unique()) for part in parts.values()) == [2, 2, 2]
    with pytest.raises(fedloom.InputError, match="6 persons cannot fill 7 clients"):
        Partition(clients=7).split(Visits().visits(OWNERS), persons=OWNERS)


def test_the_persons_column_is_never_a_feature(tmp_path):
    keys = write_visits(tmp_path / "visits.csv")
    for changes in ({"features": ["who", "Patient-ID"]}, {"target": "patient id"}):
        with pytest.raises(fedloom.InputError, match="would learn the persons' ids"):
            Csv(**keys | changes)
    task = Csv(**keys | {"features": None}, columns=["patient_id", "who", "ill"])
    assert task.description["features"] == ["who"]
    with pytest.raises(fedloom.InputError, match="the model learns from the field 'prompt'"):
        Sft("model", tmp_path, person="Prompt")


def test_a_table_trains_by_person_unless_one_is_missing_or_in_two_files(train, tmp_path):
    keys = write_visits(tmp_path / "a.csv") | {"name": "csv", "standardize": False}
    assert train(ONE_STEP, task=keys).history[-1]["examples"] == 30
    write_visits(tmp_path / "b.csv", 9)
    both = keys | {"data": [tmp_path / "a.csv", tmp_path / "b.csv"]}
    with pytest.raises(fedloom.InputError, match="in the clients 'a' and 'b'"):
        train(ONE_STEP, task=both)
    assert train(ONE_STEP, task=both | {"partition": {"clients": 2}}).history[-1]["examples"] == 30
    (tmp_path / "a.csv").write_text("patient_id,who,ill\n1,1,0\nNA,2,1\n")
    with pytest.raises(fedloom.InputError, match="line 3, column 'patient_id': the person is missing"):
        train(ONE_STEP, task=keys)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def test_a_record_of_nobody_is_an_error_but_at_a_site(tmp_path, llama):
    path = write_jsonl(
        tmp_path / "sft.jsonl", [one | {"mrn": who} for one, who in zip(instructions(3), (1, None, 2), strict=True)]
    )
    with pytest.raises(fedloom.InputError, match="line 2: this record has no 'mrn'"):
        Sft(llama, path, person="mrn").clients()
    assert len(QuietSft(llama, path, person="mrn").clients()["sft"]) == 2


@pytest.mark.parametrize("partition", [Partition(clients=2, seed=0), Partition(name="dirichlet", clients=2, seed=0)])
def test_records_are_dealt_out_and_held_out_by_person(tmp_path, llama, partition):
    """Each person says one word alone."""
    persons = [row % 11 for row in range(33)]
    records = [one | {"mrn": who, "response": WORDS[who]} for one, who in zip(instructions(33), persons, strict=True)]
    records[0]["category"] = "held"
    keys = {"partition": partition, "validation": 0.3, "person": "MRN"}
    sft = Sft(llama, write_jsonl(tmp_path / "sft.jsonl", records), holdout="held", **keys)
    words = [{tokens.ids[tokens.counted][0] for (tokens,) in part.items} for part in (*parts_of(sft), sft.test_data())]
    assert (sum(map(len, words)), len(set.union(*words)), len(sft.test_data())) == (11, 11, 3)

    documents = [{"mrn": who, "text": f" {WORDS[who]}" * 3, "category": who % 2} for who in persons]
    text = Text(write_jsonl(tmp_path / "text.jsonl", documents), llama, max_length=5, **keys)
    end, found = text.tokenizer.eos_token_id, []
    for part in parts_of(text):
        sequences = [set(part[index].tolist()) - {end} for index in range(len(part))]
        assert all(len(one) == 1 for one in sequences)
        assert len(np.unique(person_ids(part))) == len(set.union(*sequences))
        found += set.union(*sequences)
    assert len(found) == len(set(found)) == 11
