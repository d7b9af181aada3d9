import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.datasets import jsonfile, text
from fedloom.errors import InputError


def read(tmp_path, content):
    (tmp_path / "data.json").write_text(content, encoding="utf-8")
    return list(jsonfile.read_json(tmp_path / "data.json"))


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ('{"a": 1}\n\n{"a": 2}', (1, 3)),
        ('[{"a": 1}, {"a": 2}]', (1, 1)),
        ('[\n {\n "a": 1\n },\n {"a": 2},\n]\n', (2, 5)),
        ('{"a": 1}\n\ufeff{"a": 2}\n', (1, 2)),
        ('// "ours\n{"a": 1} # one\n/* two\nlines */ {"a": /**/ 2}\n// end', (2, 4)),
        ('{"a": 1}\n{"a": 2, // last\n}', (1, 2)),
        ('[{"a": 1,} /* , */, {"a": 2}, // done\n]', (1, 1)),
        ('```json\n[{"a": 1},\n{"a": 2}]\n```\n', (2, 3)),
    ],
)
@pytest.mark.parametrize("block", [2, 7, 24, text.BLOCK])
def test_records_know_their_line(tmp_path, monkeypatch, content, lines, block):
    monkeypatch.setattr(text, "BLOCK", block)
    monkeypatch.setattr(jsonfile, "BLOCK", block)
    assert read(tmp_path, content) == [(lines[0], {"a": 1}), (lines[1], {"a": 2})]


@pytest.mark.parametrize("join", [lambda lines: "\n".join(lines), lambda lines: f"[{','.join(lines)}]"])
def test_only_plain_json_may_be_longer_than_what_is_held_at_once(tmp_path, monkeypatch, join):
    for module, name, size in [(text, "BLOCK", 64), (jsonfile, "BLOCK", 64), (jsonfile, "MAX_TEXT", 256)]:
        monkeypatch.setattr(module, name, size)
    lines = [json.dumps({"a": row}) for row in range(200)]
    assert [fields["a"] for _, fields in read(tmp_path, join(lines))] == list(range(200))
    with pytest.raises(InputError, match="has over 256 characters, and a long or faulty record"):
        read(tmp_path, join(['{"a": 1,}', *lines]))


@given(st.lists(st.text('/*#`,]}"\\ \na', max_size=8), min_size=1))
def test_what_looks_like_a_comment_or_a_last_comma_inside_text_stays(tmp_path_factory, texts):
    content = f'// a comment\n{{"a": {json.dumps(texts)[:-1]},],}}'
    assert read(tmp_path_factory.getbasetemp(), content) == [(2, {"a": texts})]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: this record is not valid JSON"),
        ('{"a": 1}\n{"a": "b', "line 2: .* cut off"),
        ('{"a": [0.5, 1.', "line 1: .* cut off"),
        ('[{"a": 1},\n{"a": 2}', "line 2: .* cut off"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: .* ',' is missing"),
        ('{"a": 1}\n/* never closed\n{"a": 2}', "line 2: this record is not valid JSON"),
        ('/* a\nb */ {"a": [1,, 2]}', "line 2: .* at line 2, column 15"),
        ("// nothing else", "is empty"),
        ('{"a": 1}\n"text"', "line 2: a record must be a JSON object"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"a": ' + "9" * 5000 + "}", "thousands of digits"),
    ],
    ids=lambda value: value[:24],
)
def test_a_broken_record_names_file_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"data\.json.*{message}"):
        read(tmp_path, content)
