"""New records and pictures wait at a site, as a table's rows do."""

import pytest
import torch
from PIL import Image

from fedloom.federation.disclosure import describe
from support.federation import configure, offered
from support.site_master import Heard, Master
from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl

JOB = {"rounds": 1, "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 100}}
PERSONS = {"unit": "person", "clip": 1, "noise": 5, "delta": 1e-5}


def notes(count):
    return [{"text": f"{one['instruction']} {one['response']} red green blue"} for one in instructions(count)]


RECORDS = {"sft": instructions, "dpo": preferences, "text": notes}


@pytest.fixture
def site(consortium):
    site = consortium.site("va")
    save_tiny_llama(site.folder / "lm")
    configure(site, {"data": "data", "lm": "lm"})
    return site


def language(name, **keys):
    return {"name": name, "model": "site:lm", "data": "site:data", "max_length": 8 if name == "text" else 64} | keys


def sizes(site, task, **changes):
    with Master(offered(site, JOB | {"task": task}, **changes)) as master:
        return list(master.admit().said[2].ready.sizes)


def update(site, task, **changes):
    with Master(offered(site, JOB | {"task": task}, **changes)) as master:
        return master.admit().ask()[1]["parameters"]


@pytest.mark.parametrize("name", RECORDS)
def test_a_new_record_changes_nothing_until_there_are_ten(site, name):
    records, task, file = RECORDS[name](32), language(name), site.folder / "data" / "notes.jsonl"
    write_jsonl(file, records[10:])
    january, [size] = update(site, task), sizes(site, task)
    write_jsonl(file, [record | {"exported": "february"} for record in records[1:]])
    assert torch.equal(update(site, task), january)
    assert sizes(site, task, seed=1) == [size]
    assert "22 rows are in use, and 9 new" in describe(offered(site, JOB | {"task": task}), site.settings())
    write_jsonl(file, records)
    assert sizes(site, task)[0] >= size + 10


@pytest.mark.parametrize("name", ["sft", "text"])
def test_a_new_file_of_a_few_records_waits_whole(site, name):
    records, task = RECORDS[name](24), language(name, partition={"name": "iid", "clients": 1})
    write_jsonl(site.folder / "data" / "old.jsonl", records[:22])
    before = sizes(site, task)
    write_jsonl(site.folder / "data" / "new.jsonl", records[22:])
    assert sizes(site, task) == before


def test_plain_text_beside_records_holds_the_job(site):
    write_jsonl(site.folder / "data" / "notes.jsonl", notes(22))
    letters, task = site.folder / "data" / "letters.txt", language("text")
    letters.write_text("red green blue " * 50)
    sizes(site, task)
    letters.write_text("red green blue " * 55)
    with pytest.raises(Heard, match="has yet to approve"):
        sizes(site, task, seed=1)


@pytest.mark.parametrize("name", RECORDS)
def test_a_record_of_nobody_is_left_out_and_persons_are_counted(site, name, caplog):
    configure(site, {"data": "data", "lm": "lm"}, person="mrn")
    task, file = language(name, person="mrn"), site.folder / "data" / "notes.jsonl"
    records = [record | {"mrn": min(number, 11)} for number, record in enumerate(RECORDS[name](24))]
    nobodys = [records[0] | {"mrn": ""}, RECORDS[name](1)[0]]
    write_jsonl(file, [*records[:11], *nobodys])
    assert sizes(site, task, privacy=PERSONS) == [11]
    assert "is left out" in caplog.text
    write_jsonl(file, [*records, *nobodys])  # thirteen more, of one person
    assert sizes(site, task, privacy=PERSONS) == [11]


def test_new_pictures_wait_in_each_client_and_in_the_test_set(site):
    def add(folder, numbers):
        for number in numbers:
            place = site.folder / "data" / folder / ("cat", "dog")[number % 2]
            place.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (16, 16), (number, 0, 0)).save(place / f"{number}.png")

    task = {"name": "image-folder", "data": "site:data", "classes": ["cat", "dog"], "model": "mlp", "size": 16}

    def tested():
        with Master(offered(site, JOB | {"task": task})) as master:
            return len(master.admit()._worker._executor.evaluator.test_data)

    for folder, first in (("train/a", 0), ("train/b", 50), ("test", 100)):
        add(folder, range(first, first + 12))
    assert sizes(site, task) == [12, 12]
    add("train/a", [12])
    add("train/b", range(62, 72))
    add("test", [112])
    for picture in list((site.folder / "data").rglob("*.png")):
        picture.rename(picture.with_name(f"renamed-{picture.name}"))
    assert sizes(site, task) == sizes(site, task | {"size": 20}) == [12, 22]
    assert tested() == 12
    add("train/a", range(13, 22))
    add("test", range(113, 122))
    assert (sizes(site, task), tested()) == ([22, 22], 22)
