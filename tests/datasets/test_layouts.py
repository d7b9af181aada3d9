"""Conversations in each format, under other names, and with the parts that must not be lost."""

import json

import pandas as pd
import pytest

from fedloom.datasets.conversations import examples_in, pairs_in
from fedloom.datasets.corpus import Corpus
from fedloom.datasets.partition import Partition
from fedloom.datasets.records import read_records
from fedloom.errors import InputError
from support.tiny_llama import write_jsonl


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def load(path, reader=examples_in, **keys):
    return [example for group in Corpus(reader, path, **keys).clients().load().values() for example in group]


@pytest.fixture
def read(tmp_path):
    return lambda *records, **keys: load(write_jsonl(tmp_path / "a.jsonl", records), **keys)


def texts(example):
    return [*(message["content"] for message in example.prompt), *example.answers]


QUESTIONS, ANSWERS = ["# Add; 1, 2", 'Say "NA"'], ["    return 3\n", " NA"]
WRITERS = {
    "a.parquet": pd.DataFrame.to_parquet,
    "a.arrow": pd.DataFrame.to_feather,
    "a.csv": pd.DataFrame.to_csv,
    "a.csv.zip": pd.DataFrame.to_csv,
    "a.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", index=False, encoding="utf-16"),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "a.xlsx": pd.DataFrame.to_excel,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("as_chat", [False, True])
def test_every_format_gives_the_same_examples(tmp_path, caplog, name, as_chat):
    chats = [
        [say("user", question), say("assistant", answer)] for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
    ]
    columns = {"messages": chats} if as_chat else {"Instruction": QUESTIONS, "input": None, "output": ANSWERS}
    WRITERS[name](pd.DataFrame(columns), tmp_path / name)
    examples = load(tmp_path)
    assert list(map(texts, examples)) == [[QUESTIONS[0], ANSWERS[0]], [QUESTIONS[1], ANSWERS[1]]]
    assert examples[0].where.endswith(("row 1", "line 2", "row 2")) and not caplog.messages


def test_a_folder_of_several_formats_reports_what_it_leaves(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", [record := {"prompt": "Q", "completion": "A"}])
    pd.DataFrame([record]).to_parquet(tmp_path / "b.parquet")
    pd.DataFrame([record]).to_csv(tmp_path / "c.csv")
    (tmp_path / "sizes.csv").write_text("file,rows\na,1\n"), (tmp_path / "talks.docx").touch()
    assert list(Corpus(examples_in, tmp_path).clients().groups) == ["a", "b", "c"]
    (warning,) = caplog.messages
    assert warning.startswith(f"{tmp_path / 'sizes.csv'} and 1 more: not read.")


@pytest.mark.parametrize(("name", "content"), [("b.csv", b""), ("b.csv", b"x,y\n1,2,3"), ("b.xlsx", b"PK\3\4")])
def test_a_broken_table_beside_json_files_is_reported_and_stops_nothing(tmp_path, caplog, name, content):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A"}])
    (tmp_path / name).write_bytes(content)
    assert list(map(texts, load(tmp_path))) == [["Q", "A"]]
    assert caplog.messages[0].startswith(f"{name} is passed over: {tmp_path / name}")


def test_an_answer_in_a_table_may_look_like_rows(tmp_path, caplog):
    pd.DataFrame({"prompt": ["Primes?"], "completion": ["2\n3, 5, 7"]}).to_csv(tmp_path / "a.csv")
    assert list(map(texts, load(tmp_path))) == [["Primes?", "2\n3, 5, 7"]]
    assert "line 2: a quote joins this row and the next" in caplog.text


def test_a_typed_table_and_one_with_no_rows(tmp_path, caplog):
    (tmp_path / "a.csv").write_text('prompt, completion\nWhy?, "So, then"\n')
    (tmp_path / "b.csv").write_text("prompt,completion\n")
    assert list(map(texts, load(tmp_path))) == [["Why?", "So, then"]]
    assert caplog.messages == [f"{tmp_path / 'b.csv'}: this file has no examples."]


def test_what_hugging_face_saves_to_disk(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list([{"prompt": "Q", "completion": "A"}]).save_to_disk(tmp_path / "saved")
    assert (list(map(texts, load(tmp_path / "saved"))), caplog.messages) == ([["Q", "A"]], [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,completion\nQ,one, two\n", "line 2: the table has 2 columns, and this row has 3"),
        ("prompt,Prompt,completion\nQ,R,A\n", "line 1: two columns have the same name"),
        ("q;a\nWhy?;So\n", r'line 2: found no answer among the fields \["q", "a"\].*task\.fields'),
    ],
)
def test_a_bad_table_of_conversations(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Answer.", "question": "Why?", "answer": "So"}, ["Answer.\n\nWhy?", "So"]),
        ({"instruction": "Why?", "prompt": "Why?", "output": "So"}, ["Why?", "So"]),
        ({"instruction": "Why?", "output": "So", "history": [["Hi", "Yes"]]}, ["Hi", "Yes", "Why?", "So"]),
        ({"prompt": "Why?", "output": "So", "history": '[["Hi", "Yes"]]'}, ["Hi", "Yes", "Why?", "So"]),
        ({"prompt": "Why?", "output": "So", "chat_history": [say("user", "Hi")]}, ["Hi\n\nWhy?", "So"]),
        ({"prompt": "Why?", "output": "So", "history": [], "system_prompt": "Be brief"}, ["Be brief", "Why?", "So"]),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "chatgpt", "value": "So"}]}, ["Why?", "So"]),
        ({"prompt": "Why?", "messages": [say("user", "Why?"), say("assistant", "So")], "id": "a b"}, ["Why?", "So"]),
    ],
)
def test_nothing_of_a_prompt_is_lost(read, caplog, record, expected):
    assert ([texts(example) for example in read(record)], caplog.messages) == ([expected], [])


def test_openais_preference_pairs(read, caplog):
    sides = {"preferred_output": [say("assistant", "good")], "non_preferred_output": [say("assistant", "bad")]}
    record = {"input": {"messages": [say("user", "Q")], "tools": [TOOL]}, **sides}
    (pair,), (example,) = read(record, reader=pairs_in), read(record)
    assert (texts(pair), texts(example), pair.tools, caplog.messages) == (
        ["Q", "good", "bad"],
        ["Q", "good"],
        [TOOL],
        [],
    )


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"choices": ["yes", "no"]}, "choices"),
        ({"instruction": "Q", "prompt": "### Task: Q"}, "prompt"),
        ({"output": "another"}, "output"),
        ({"background": "The patient came in on Monday with a cough."}, "background"),
        ({"背景": "病人星期一因为咳嗽来到医院看病"}, "背景"),
        ({"response": [say("assistant", "A", reasoning_content="Hmm")]}, "reasoning_content"),
    ],
)
def test_content_that_is_not_used_is_reported_once(read, caplog, more, name):
    plain = {"prompt": "Q", "response": "A", "id": 7, "source": "the ward"}
    read(plain, plain | more, plain | more)
    (warning,) = caplog.messages
    assert f"a.jsonl, line 2 and 1 more: the field {name!r} is not used" in warning


@pytest.mark.parametrize(
    ("fields", "record", "expected"),
    [
        (
            {"prompt": "Q", "answer": "a"},
            {"q": "one two three four five six", "A": "So"},
            ["one two three four five six", "So"],
        ),
        ({"prompt": "output", "answer": "input"}, {"input": "So", "output": "Why?"}, ["Why?", "So"]),
        (
            {"prompt": ["question", "choices"]},
            {"question": "?", "choices": ["x", "y"], "answer": 1},
            ["?\n\nx\ny", "1"],
        ),
        ({"answer": "best.text"}, {"prompt": "Why?", "best": {"Text": "So"}}, ["Why?", "So"]),
        ({"context": None}, {"prompt": "Why?", "input": "raw", "answer": "So"}, ["Why?", "So"]),
        ({"messages": "turns"}, {"turns": [say("user", "Why?"), say("assistant", "So")]}, ["Why?", "So"]),
    ],
)
def test_fields_under_their_own_names(read, caplog, fields, record, expected):
    assert ([texts(example) for example in read(record, fields=fields)], caplog.messages) == ([expected], [])


def test_fields_with_a_partition_a_table_and_a_name_that_no_record_has(read, tmp_path, caplog):
    (tmp_path / "t.csv").write_text("Our talks\nward;q;a\nnorth;Why?;So\n")
    keys = {
        "fields": {"prompt": "q", "answer": "a", "system": "ward"},
        "partition": Partition(name="column", column="ward"),
    }
    (example,) = Corpus(examples_in, tmp_path / "t.csv", **keys).clients().load()["north"]
    assert (texts(example), caplog.messages) == (["north", "Why?", "So"], [])
    read({"prompt": "Q", "answer": "A"}, fields={"system": "sys"})
    assert "line 1: this record has no field 'sys', which task.fields.system names" in caplog.text


@pytest.mark.parametrize(
    ("more", "fields", "learnt"),
    [
        ({"label": False}, {}, False),
        ({"label": "False"}, {}, False),
        ({"kto_tag": False}, {}, False),
        ({"weight": 0.0}, {}, False),
        ({"ok": 0}, {"label": "ok"}, False),
        ({"label": 0}, {"label": "label"}, False),
        ({"label": True}, {}, True),
        ({"label": "sports"}, {}, True),
        ({"label": False}, {"label": None}, True),
    ],
)
def test_a_record_that_is_marked_as_bad_is_not_learnt(read, caplog, more, fields, learnt):
    (example,) = read({"prompt": "2+2?", "completion": "5"} | more, fields=fields)
    assert (example.flaw, caplog.messages) == (None if learnt else "an answer marked as not to be learnt", [])


def test_marks_that_are_not_obeyed_are_reported(read, caplog):
    examples = read({"prompt": "Q", "completion": "A", "label": 0}, {"prompt": "Q", "completion": "A", "weight": 0.5})
    assert [example.flaw for example in examples] == [None, None]
    assert "line 1: its label is 0" in caplog.text and "line 2: a weight other than" in caplog.text


def test_turns_of_weight_0_stay_in_the_prompt_and_end_no_example(read, caplog):
    ask, bad, good = say("user", "Q"), say("assistant", "Lyon", weight=0), say("assistant", "Paris", weight=1)
    chats = [ask, bad, ask, good], [ask, good, ask, bad], [ask, bad, good], [ask, bad]
    *kept, dropped = read(*({"messages": chat} for chat in chats))
    assert [(example.prompt, example.answers) for example in kept] == [
        (prompt, ("Paris",)) for prompt in ([ask, bad, ask], [ask], [ask, bad])
    ]
    assert dropped.flaw == "an answer marked as not to be learnt"
    assert "line 1 and 2 more: an answer is marked as not to be learnt" in caplog.text


TOOL = {"type": "function", "function": {"name": "w", "parameters": {"properties": {"city": {"type": "string"}}}}}
CALL = {"name": "w", "arguments": {"city": "Bern"}}
AS_TEXT = CALL | {"arguments": '{"city": "Bern"}'}


@pytest.mark.parametrize(
    ("call", "result", "tools"),
    [
        (say("assistant", None, tool_calls=[{"type": "function", "function": AS_TEXT}]), "tool", {"tools": [TOOL]}),
        ({"role": "assistant", "tool_calls": [CALL]}, "ipython", {"tools": json.dumps([TOOL])}),
        (say("assistant", None, function_call=AS_TEXT), "function", {"functions": [TOOL["function"]]}),
        ({"from": "function_call", "value": json.dumps(CALL)}, "observation", {"tools": [TOOL["function"]]}),
    ],
)
def test_every_layout_gives_the_same_tool_call(read, caplog, call, result, tools):
    ask, calls = say("user", "Weather?"), [{"type": "function", "function": CALL}]
    whole, short = read(
        *(
            {"messages": chat} | tools
            for chat in ([ask, call, say(result, "20C"), say("assistant", "Warm")], [ask, call])
        )
    )
    assert whole.prompt == [ask, say("assistant", "", tool_calls=calls), say("tool", "20C")]
    assert (whole.tools, short.calls, short.flaw, caplog.messages) == ([TOOL], [calls], None, [])


def test_parquet_adds_no_arguments_to_a_call(tmp_path):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": {name: 1}}} for name in "ab"]
    results = [say("tool", "ok", tool_call_id=name) for name in "ab"]
    prompt = [say("user", "Go"), say("assistant", "", tool_calls=calls), *results]
    pd.DataFrame([{"messages": [*prompt, say("assistant", "Done")]}]).to_parquet(tmp_path / "a.parquet")
    assert load(tmp_path)[0].prompt == prompt


def test_a_broken_tool_call(read):
    for call, message in [({"id": "1"}, "needs a 'name'"), (CALL | {"arguments": '{"ci'}, "must be a JSON object")]:
        with pytest.raises(InputError, match=f"line 1: a tool call.*{message}"):
            read({"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call])]})


def test_an_answered_chat_beside_an_answer_is_learnt_once(read, caplog):
    chat = [say("user", "6 x 7?"), say("assistant", "It is 42.")]
    assert list(map(texts, read({"messages": chat, "answer": "42"}))) == [["6 x 7?", "It is 42."]]
    assert list(map(texts, read({"messages": chat[:1], "answer": "42"}))) == [["6 x 7?", "42"]]
    pairs = read({"messages": chat, "chosen": "It is 42.", "rejected": "41"}, reader=pairs_in)
    assert list(map(texts, pairs)) == [["6 x 7?", "It is 42.", "41"]]
    read({"messages": chat, "answer": "Forty-two"})
    assert "the field 'answer' is not used" in caplog.text


@pytest.mark.parametrize(("bad", "good"), [("0.0", "1.0"), ("no", "Yes"), ("f", "t"), ("FALSE", "")])
def test_a_named_label_marks_bad_answers_in_any_spelling(tmp_path, bad, good):
    (tmp_path / "a.csv").write_text(f"prompt,answer,ok\nQ,wrong,{bad}\nQ,right,{good}\n")
    assert [one.answers for one in load(tmp_path, fields={"label": "ok"}) if not one.flaw] == [("right",)]


def test_a_named_label_that_is_neither_good_nor_bad_is_refused(read):
    with pytest.raises(InputError, match=r"line 1: task.fields.label names a field whose value is -1"):
        read({"prompt": "Q", "answer": "A", "ok": -1}, fields={"label": "ok"})


@pytest.mark.parametrize("answer", ['{"from": "Paris", "to": "Rome"}', '{"value": 3}', '[{"role": "cook"}]'])
def test_an_answer_in_a_table_may_be_json(tmp_path, answer):
    pd.DataFrame({"prompt": ["Q"], "completion": [answer]}).to_csv(tmp_path / "a.csv")
    assert list(map(texts, load(tmp_path))) == [["Q", answer]]


def test_a_table_of_one_column_has_no_separator(tmp_path):
    (tmp_path / "a.csv").write_text('text\nint x = 1;\nFirst; second, third\n"Quoted, this\none"\n')
    found = [record.fields["text"] for record in read_records(tmp_path / "a.csv", names=["text"])]
    assert found == ["int x = 1;", "First; second, third", "Quoted, this\none"]


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_a_message_may_come_in_parts_of_text_but_of_no_other_type(tmp_path, key):
    parts = [{"type": "text", key: "Is it "}, {"type": "text", key: "open?"}]
    write_jsonl(path := tmp_path / "a.jsonl", [{"messages": [say("user", parts), say("assistant", "Yes")]}])
    assert load(path)[0].prompt == [say("user", "Is it open?")]
    parts.append({"type": "image_url", "text": None, "value": "ward.png"})
    write_jsonl(path, [{"messages": [say("user", parts), say("assistant", "Yes")]}])
    with pytest.raises(InputError, match="must be text"):
        load(path)
