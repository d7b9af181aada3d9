import gzip
import json
from collections import Counter

import numpy as np
import pytest

from fedloom.datasets.conversations import examples_in, pairs_in
from fedloom.datasets.corpus import Corpus, draw, files_at
from fedloom.datasets.partition import Partition
from fedloom.datasets.records import read_records
from fedloom.errors import InputError


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(reader, path):
    return [example for record in read_records(path) for example in reader(record)]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Add.", "context": "1 + 1", "response": "2", "category": "sums"},
        {"instruction": "Add.", "input": "1 + 1", "output": 2},
        {"Instruction ": "Add.\n\n1 + 1", "INPUT": None, "Output": "2"},
        {"instruction": "Add.\n\n1 + 1", "input": float("nan"), "response": None, "output": "2"},
        {"prompt": "Add.\n\n1 + 1", "completion": "2"},
        {"input": "Add.\n\n1 + 1", "output": "2"},
        {"prompt": [user("Add.\n\n1 + 1")], "completion": [assistant("2")]},
        {"messages": [user("Add."), user("1 + 1"), assistant("2"), user("Thanks")]},
        {"messages": [user("Add.\n\n1 + 1"), assistant("2")], "instruction": None, "response": None},
        {"messages": [user([{"type": "text", "text": "Add.\n\n1 + 1"}]), assistant("2")]},
        {"conversations": [{"from": "Human", "value": "Add.\n\n1 + 1"}, {"from": "gpt", "value": "2"}]},
        {"chosen": "\n\nHuman: Add.\n\n1 + 1\n\nAssistant: 2", "rejected": "\n\nHuman: Add.\n\nAssistant: 3"},
        {"Definition": ["Add."], "Instances": [{"id": "x", "input": "1 + 1", "output": ["2"]}]},
    ],
)
def test_every_layout_gives_the_same_example(tmp_path, record):
    (example,) = read(examples_in, write(tmp_path / "a.jsonl", record))
    assert (example.prompt, example.answers, example.flaw) == ([user("Add.\n\n1 + 1")], ("2",), None)


HISTORY = [user("Hi"), assistant("Hello"), user("Well?")]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Well?\n\nAssistant:"
WINDOWS = TRANSCRIPT.strip().replace("\n", "\r\n")


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": f"{TRANSCRIPT} Yes", "rejected": f"{TRANSCRIPT} No"},
        {"chosen": f"{WINDOWS} Yes", "rejected": f"{WINDOWS} No"},
        {"prompt": TRANSCRIPT, "chosen": " Yes", "rejected": " No"},
        {"prompt": "Well?", "chosen": f"{TRANSCRIPT} Yes", "rejected": f"{TRANSCRIPT} No"},
        {"prompt": HISTORY, "chosen": "Yes", "rejected": "No"},
        {"prompt": HISTORY, "chosen": [assistant("Yes")], "rejected": [assistant("No")]},
        {"conversations": HISTORY, "chosen": assistant("Yes"), "rejected": assistant("No")},
        {"chosen": [*HISTORY, assistant("Yes")], "rejected": [*HISTORY, assistant("No")]},
        {"prompt": "Hi", "chosen": [*HISTORY, assistant("Yes")], "rejected": [*HISTORY, assistant("No")]},
    ],
)
def test_every_layout_gives_the_same_pair(tmp_path, record):
    (pair,) = read(pairs_in, write(tmp_path / "a.jsonl", record))
    assert (pair.prompt, pair.answers, pair.flaw) == (HISTORY, ("Yes", "No"), None)


def test_an_answer_that_is_a_dialogue_stays_an_answer(tmp_path):
    record = {"system": "Be brief.", "instruction": "Write a play.", "output": "Human: Hi\n\nAssistant: Bye"}
    (example,) = read(examples_in, write(tmp_path / "a.jsonl", record))
    assert example.prompt == [{"role": "system", "content": "Be brief."}, user("Write a play.")]
    assert example.answers == (record["output"],)


def test_half_an_emoji_is_replaced(tmp_path):
    (example,) = read(examples_in, write(tmp_path / "a.jsonl", {"prompt": "Hi", "completion": "Hey \ud83d"}))
    assert example.answers == ("Hey \ufffd",)


@pytest.mark.parametrize(
    ("record", "flaw"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": " Yes\n"}, "equal answers"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": " "}, "an empty answer"),
        ({"prompt": "Hi", "chosen": None, "rejected": "No"}, "an empty answer"),
        ({"prompt": TRANSCRIPT, "chosen": [], "rejected": "No"}, "an empty answer"),
        ({"chosen": f"{TRANSCRIPT} Yes", "rejected": TRANSCRIPT}, "an empty answer"),
        ({"chosen": f"{TRANSCRIPT} Yes", "rejected": ""}, "an empty answer"),
        ({"prompt": "", "chosen": "Yes", "rejected": "No"}, "an empty prompt"),
        ({"chosen": f"{TRANSCRIPT} Yes", "rejected": "Human: Hi\n\nAssistant: No"}, "two different prompts"),
    ],
)
def test_a_useless_pair_is_marked(tmp_path, record, flaw):
    assert [pair.flaw for pair in read(pairs_in, write(tmp_path / "a.jsonl", record))] == [flaw]


@pytest.mark.parametrize(
    ("reader", "record", "message"),
    [
        (examples_in, {"text": "Hi"}, r'no answer among the fields \["text"\]'),
        (examples_in, {"response": "Hi"}, "no prompt"),
        (examples_in, {"prompt": "Hi", "context": {"a": 1}, "response": "Yes"}, "'context' must be text"),
        (examples_in, {"messages": ["Hi"]}, "each with a 'role' and a 'content'"),
        (examples_in, {"messages": [{"role": "asistant", "content": ""}]}, "Did you mean 'assistant'"),
        (examples_in, {"messages": [user([{"type": "image"}])]}, "'content' must be text"),
        (examples_in, {"Definition": "Add.", "Instances": [{"input": "1"}]}, "instance 1: found no 'output'"),
        (examples_in, {"Instances": []}, "needs a 'Definition'"),
        (pairs_in, {"prompt": "Hi", "chosen": "Yes"}, "no 'rejected'"),
        (pairs_in, {"chosen": "Yes", "rejected": "No"}, "no prompt"),
    ],
)
def test_a_broken_record_names_its_file_and_line(tmp_path, reader, record, message):
    path = write(tmp_path / "site.jsonl", {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, record)
    with pytest.raises(InputError, match=rf"site\.jsonl, line 2.*{message}"):
        read(reader, path)


def rows(*categories):
    return [{"prompt": f"q{at}", "response": "a", "Category": name} for at, name in enumerate(categories)]


def prompts(selection):
    groups = selection.load()
    return {name: [example.prompt[0]["content"] for example in group] for name, group in groups.items()}


def test_each_file_is_a_client_but_the_test_file(tmp_path):
    write(tmp_path / "north.JSONL", *rows("x", "y"))
    (tmp_path / "south.json.gz").write_bytes(gzip.compress(json.dumps(rows("x"), indent=1).encode()))
    (tmp_path / "._north.jsonl").write_bytes(b"\0\5")
    (tmp_path / "README.md").write_text("Ours.")
    corpus = Corpus(examples_in, tmp_path, test=write(tmp_path / "test.jsonl", *rows("x", "x", "x")))
    assert prompts(corpus.clients()) == {"north": ["q0", "q1"], "south": ["q0"]}
    assert prompts(corpus.tests()) == {"test": ["q0", "q1", "q2"]}


def test_listed_test_tasks_are_no_clients(tmp_path):
    for name in "abc":
        write(tmp_path / "tasks" / f"{name}.json", *rows(name))
    (tmp_path / "test_tasks.txt").write_text("a\nc\n")
    assert list(Corpus(examples_in, tmp_path / "tasks", tmp_path / "test_tasks.txt").clients().groups) == ["b"]
    assert len(Corpus(examples_in, tmp_path / "tasks", tmp_path / "on the master").clients().groups) == 3


def test_a_held_out_category_reaches_no_client(tmp_path):
    path = write(tmp_path / "a.jsonl", *rows("x", "y", 7, "x", "y"))
    corpus = Corpus(examples_in, path, partition=Partition(name="column"), holdout="y")
    assert prompts(corpus.clients()) == {"7": ["q2"], "x": ["q0", "q3"]}
    assert prompts(corpus.tests()) == {"y": ["q1", "q4"]}
    assert prompts(Corpus(examples_in, path, holdout=[7, "x"]).clients()) == {"a": ["q1", "q4"]}


def test_a_partitioner_deals_by_the_named_column(tmp_path):
    records = [record | {"site": record.pop("Category")} for record in rows(*"xyxyxy")]
    partition = Partition(name="shards", clients=2, shards_per_client=1, column="Site")
    clients = Corpus(examples_in, write(tmp_path / "a.jsonl", *records), partition=partition).clients()
    assert sorted(prompts(clients).values()) == [["q0", "q2", "q4"], ["q1", "q3", "q5"]]


def test_mistakes_in_the_split_are_named(tmp_path):
    path = write(tmp_path / "a.jsonl", *rows("open_qa", "open_qa"))
    with pytest.raises(InputError, match="Did you mean 'open_qa'"):
        Corpus(examples_in, path, holdout="open-qa").tests()
    with pytest.raises(InputError, match="nothing but the test set"):
        Corpus(examples_in, path, holdout="open_qa").clients()
    with pytest.raises(InputError, match="line 1: this record has no 'site'"):
        Corpus(examples_in, path, partition=Partition(name="column", column="site")).clients()
    with pytest.raises(InputError, match="Remove one"):
        Corpus(examples_in, path, test=path, holdout="open_qa")


def test_mistakes_in_the_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"no \.json, \.jsonl, .* file"):
        files_at(tmp_path)
    write(tmp_path / "a.json", {}), write(tmp_path / "a.jsonl", {})
    with pytest.raises(InputError, match="would both be 'a'"):
        files_at(tmp_path)
    (tmp_path / "list.txt").write_text("a\n\nb\n")
    with pytest.raises(InputError, match="line 3: the task 'b'"):
        files_at(tmp_path / "list.txt")


def test_a_draw_splits_without_loss():
    some, rest = map(list, draw(np.arange(20), 5))
    assert len(some) == 5 and some != [0, 1, 2, 3, 4]
    assert sorted(some + rest) == list(range(20))
    assert list(map(list, draw(np.array([1, 2]), 5))) == [[1, 2], []]


def test_dolly(real_data):
    corpus = Corpus(examples_in, real_data / "dolly", partition=Partition(name="column"), holdout="closed_qa")
    clients = corpus.clients().groups
    assert (len(clients), len(clients["open_qa"]), sum(map(len, clients.values()))) == (7, 3742, 15011 - 1773)


def test_natural_instructions_has_a_client_for_each_listed_task(real_data):
    splits = real_data / "natural-instructions/splits/default"
    corpus = Corpus(examples_in, splits / "train_tasks.txt", splits / "test_tasks.txt")
    clients, tests = corpus.clients().load(), corpus.tests().load()
    assert (len(clients), sum(map(len, clients.values()))) == (8, 1429)
    assert (len(tests), sum(map(len, tests.values()))) == (4, 962)
    assert sum(len(test.answers) > 1 for test in tests["task121_zest_text_modification"]) == 5
    assert clients["task1146_country_capital"][0].fields["category"] == "Misc."


def test_the_published_transcripts(real_data):
    pairs = read(pairs_in, real_data / "preferences/hh-as-published/helpful-base/test.jsonl.gz")
    flaws = Counter(pair.flaw for pair in pairs)
    assert (len(pairs), flaws["equal answers"]) == (2354, 2)
    assert flaws[None] >= 2354 - 9 - 2 - 4
    for pair in pairs:
        roles = [message["role"] for message in pair.prompt]
        assert pair.flaw or roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]


def test_the_same_real_pairs_in_four_layouts(real_data):
    layouts = [
        [(pair.prompt, pair.answers, pair.flaw) for pair in read(pairs_in, path)]
        for path in (real_data / "preferences/layouts").iterdir()
    ]
    assert len(layouts) == 4 and len(layouts[0]) == 100
    assert all(layout == layouts[0] for layout in layouts)
