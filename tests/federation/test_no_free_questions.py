"""Under a budget, a master cannot make a client's size or a job's failure tell of an example, in any built-in task."""

import pytest
import torch
from PIL import Image

from fedloom import tasks
from fedloom.protos import control_pb2 as pb
from support.federation import TABLE, configure, offered
from support.site_master import Heard, Master
from support.tiny_llama import instructions, preferences, save_tiny_llama, write_jsonl

TERMS = {"unit": "example", "clip": 1.0, "noise": 5.0, "delta": 1e-5}
JOB = {"rounds": 1, "privacy": TERMS, "client": {"optimizer": {"name": "sgd", "lr": 1}, "batch_size": 100}}
LANGUAGE = {"model": "site:lm", "data": "site:heart"}
PLAIN = dict.fromkeys(tasks.BUILT_IN, {"data": "site:heart"}) | dict.fromkeys(("sft", "dpo", "text"), LANGUAGE)  # noqa: RUF024
PLAIN |= {"csv": TABLE["task"], "digits": {}, "image-folder": {"data": "site:heart", "classes": ["cat", "dog"]}}
BY_COLUMN = {"partition": {"name": "iid", "clients": 1, "column": "mrn"}}
BY_LABEL = {"partition": {"name": "dirichlet"}}
OF_RECORDS = [BY_COLUMN, BY_LABEL, {"encoding": "ascii"}]
OF_CONVERSATIONS = [*OF_RECORDS, {"holdout": ["hiv"]}, {"holdout": 0}, {"fields": {"answer": "diagnosis"}}]
OF_PICTURES = [BY_LABEL, {"holdout": ["0"]}]
QUESTIONS = dict.fromkeys(tasks.BUILT_IN, OF_PICTURES) | {
    "csv": OF_RECORDS,
    "sft": OF_CONVERSATIONS,
    "dpo": OF_CONVERSATIONS,
    "text": [
        BY_LABEL,
        {"encoding": "ascii"},
        {"fields": {"text": "mrn"}},
        {"model": None, "config": {"vocab_size": 9}},
    ],
    "femnist": [{"only_digits": True}, {"holdout": ["f0001"]}, {"holdout": 0.5}],
    "shakespeare": [{"holdout": ["HAMLET"]}],
}


@pytest.fixture
def site(consortium):
    site = consortium.site("va")
    use(site, "heart.csv")
    return site


def use(site, data, limit=1e30):
    configure(site, {"heart": data, "lm": "lm"}, approve="builtin", max_epsilon=limit)


def heard(site, task, **changes):
    """All that a round tells the master beside its upload, and that upload."""
    with Master(offered(site, JOB | {"task": task}, **changes)) as master:
        result, upload, _ = master.admit().ask()
    (report,) = result.clients
    assert report.outcome == pb.ClientReport.DONE
    return (report.examples, report.steps), upload["parameters"]


@pytest.mark.parametrize("name", tasks.BUILT_IN)
def test_a_key_that_asks_about_examples_is_refused_before_any_is_read(site, name):
    def status(keys):
        return offered(site, JOB | {"task": PLAIN[name] | {"name": name} | keys}).status(site.settings())

    (site.folder / "lm").mkdir()
    assert status({}).state == "approved"
    for keys in QUESTIONS[name]:
        assert status(keys).state == "refused" and status(keys).reason.startswith("policy.max_epsilon: ")


@pytest.mark.parametrize("row", ["50,200,1,", "50,200,1,hiv", "50", "Total,,,", "# a,,,b", "50,1.234,1,\n5,1;2,0,"])
def test_the_number_of_a_tables_columns_asks_nothing(site, row):
    (site.folder / "heart.csv").write_text("60,200,0,\n" * 20 + row + "\n")
    names = ["age", "chol", "ill", "note", "more"]
    assert len({heard(site, TABLE["task"] | {"columns": names[:width]})[0] for width in (3, 4, 5)}) == 1


@pytest.mark.parametrize("age", ["63", "64"])
def test_the_first_patient_is_not_taken_for_a_header(site, age):
    (site.folder / "heart.csv").write_text("63,male,1\n" + "50,female,0\n" * 20)
    with pytest.raises(Heard, match="at the site"):
        heard(site, TABLE["task"] | {"features": [age], "target": "male"})


@pytest.mark.parametrize(("name", "records"), [("sft", instructions), ("dpo", preferences)])
def test_a_conversation_that_is_of_no_use_counts_and_teaches_nothing(site, caplog, name, records):
    save_tiny_llama(site.folder / "lm")
    use(site, "notes.jsonl")
    task = LANGUAGE | {"name": name}
    bad = [{"mrn": 7}, dict.fromkeys(records(1)[0], "")]
    alike = {"prompt": "a", "chosen": "one two three four five six", "rejected": "one two three four five seven"}
    write_jsonl(site.folder / "notes.jsonl", [*records(9), *bad, alike])
    assert [heard(site, task | {"max_length": length})[0] for length in (4, 64)] == [(12, 1), (12, 1)]
    assert "line 10: this teaches the job nothing" in caplog.text
    write_jsonl(site.folder / "notes.jsonl", bad * 6)
    assert heard(site, task, privacy={"noise": 1e-9})[1].abs().max() < 1e-7


def test_a_class_that_is_not_listed_and_a_broken_picture_count_and_teach_nothing(site):
    for number, label in enumerate(["cat", "dog"] * 5 + ["rare"]):
        (site.folder / "scans/train/a" / label).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (number, 0, 0)).save(site.folder / "scans/train/a" / label / f"{number}.png")
    (site.folder / "scans/train/a/cat/broken.png").write_text("no picture")
    use(site, "scans")
    task = PLAIN["image-folder"] | {"name": "image-folder", "model": "mlp", "size": 16}
    assert heard(site, task)[0] == heard(site, task | {"classes": ["cat", "dog", "rare"]})[0] == (12, 1)
    _, upload = heard(site, task | {"classes": ["emu", "fox"]}, privacy={"noise": 1e-9})
    assert torch.allclose(upload, torch.zeros(()), atol=1e-7)
